#include "rendezvous/builtin/link.h"

#include <sys/socket.h>

namespace rankrun {
namespace {

constexpr size_t kLongestBacklog = 2 * kLongestFrame;

}  // namespace

Link::Link(EventLoop& loop, Fd socket, std::function<void(const Json&)> on_message,
           std::function<void(const Error&)> on_end)
    : socket_(std::move(socket)),
      watch_(
          loop, socket_.get(), [this] { Receive(); }, [this] { Flush(); }),
      overflow_(loop, [this] { End(Fail("it does not read its messages")); }),
      on_message_(std::move(on_message)),
      on_end_(std::move(on_end)) {}

void Link::SendText(std::string_view json) {
  if (output_.size() > kLongestBacklog) return overflow_.SetAfter(0s);
  output_ += codec_.Encode(json);
  Flush();
}

void Link::Flush() {
  const ssize_t sent = send(fd(), output_.data(), output_.size(), MSG_NOSIGNAL);
  // send() takes the socket's error, and the end of input that follows would look like a close.
  if (sent < 0 && errno != EAGAIN) broken_ = true;
  output_.erase(0, broken_ ? output_.size() : std::max<ssize_t>(sent, 0));
  watch_.WantOutput(!output_.empty());
}

void Link::Receive() {
  char chunk[64 * kKiB];
  const ssize_t got = recv(fd(), chunk, sizeof chunk, 0);
  if (got < 0 && errno == EAGAIN) return;
  if (got == 0 && !broken_) return End({"it closed the connection", ESHUTDOWN});
  if (got <= 0) return End({"the connection broke", ECONNRESET});
  codec_.Feed({chunk, static_cast<size_t>(got)});
  const auto on_message = on_message_;
  for (const std::shared_ptr<bool> alive = alive_; *alive;) {
    const Result<std::optional<Json>> message = codec_.Next();
    if (!message) return End(message.error());
    if (!*message) return;
    on_message(**message);
  }
}

void Link::End(const Error& error) {
  watch_.WantInput(false);
  overflow_.Cancel();
  if (on_end_) std::exchange(on_end_, {})(error);
}

}  // namespace rankrun
