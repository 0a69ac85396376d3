#include "host/dialer.h"

#include <future>
#include <system_error>
#include <thread>

namespace rankrun {
namespace {

// Lets a SYN be lost twice.
constexpr Duration kConnectPatience = 4s;

}  // namespace

void Dialer::Resolve(const std::string& host, uint16_t port,
                     std::function<void(const Lookup&)> then) {
  Cancel();
  const auto promise = std::make_shared<std::promise<Lookup>>();
  const std::shared_future<Lookup> result = promise->get_future();
  const auto look_up = [promise, host, port] { promise->set_value(LookUpHost(host, port)); };
  try {
    Address::Parse(host, port) ? look_up() : std::thread(look_up).detach();
  } catch (const std::system_error&) {  // out of pids
    look_up();
  }
  lookup_.emplace(loop_);
  lookup_->Await([result] { return result.wait_for(0s) == std::future_status::ready; },
                 [result, then = std::move(then)] { then(result.get()); });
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
  lookup_.reset();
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
