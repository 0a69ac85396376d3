#include "host/net/dialer.h"

#include "base/background.h"

namespace rankrun {
namespace {

// Lets a SYN be lost twice.
constexpr Duration kConnectPatience = 4s;
constexpr Duration kLookupPatience = 1min;

}  // namespace

void Dialer::Resolve(const std::string& host, uint16_t port,
                     std::function<void(const Lookup&)> then) {
  Cancel();
  if (const std::optional<Address> address = Address::Parse(host, port)) {
    return parsed_.emplace(loop_).Await(
        [] { return true; }, [address, then = std::move(then)] { then(std::vector{*address}); });
  }
  lookup_.Run<Lookup>(
      kLookupPatience, [host, port] { return LookUpHost(host, port); },
      [then = std::move(then)](const std::optional<Lookup>& found) {
        static const Lookup kNoAnswer = Error{"the name service does not answer"};
        then(found ? *found : kNoAnswer);
      });
}

void Dialer::Connect(const std::vector<Address>& addresses, std::function<void(Result<Fd>)> then) {
  Cancel();
  untried_.assign(addresses.rbegin(), addresses.rend());
  then_ = std::move(then);
  error_ = {"it has no address"};
  overdue_.SetAfter(0s);
}

void Dialer::Dial(const std::string& host, uint16_t port, std::function<void(Result<Fd>)> then) {
  Resolve(host, port, [this, then = std::move(then)](const Lookup& addresses) {
    Connect(addresses.value_or({}), then);
    if (!addresses) error_ = addresses.error();
  });
}

void Dialer::Cancel() {
  parsed_.reset();
  lookup_.Cancel();
  overdue_.Cancel();
  watch_.reset();
  socket_.Reset();
}

void Dialer::Next() {
  Cancel();
  while (!untried_.empty()) {
    Result<Fd> socket = BeginConnecting(untried_.back());
    untried_.pop_back();
    if (!socket) {
      error_ = socket.error();
      continue;
    }
    error_ = {"it does not answer", ETIMEDOUT};
    socket_ = std::move(*socket);
    watch_.emplace(loop_, socket_.get(), nullptr, [this] { OnSettled(); });
    watch_->WantInput(false);
    watch_->WantOutput(true);
    return overdue_.SetAfter(kConnectPatience);
  }
  std::exchange(then_, {})(error_);
}

void Dialer::OnSettled() {
  if (const Status connected = FinishConnecting(socket_.get()); !connected) {
    error_ = connected.error();
    return Next();
  }
  overdue_.Cancel();
  watch_.reset();
  std::exchange(then_, {})(std::move(socket_));
}

}  // namespace rankrun
