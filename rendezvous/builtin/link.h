#pragma once

#include <functional>
#include <memory>
#include <string>

#include "base/event_loop.h"
#include "base/fd.h"
#include "rendezvous/builtin/frames.h"

namespace rankrun {

// A connection to another launcher. A callback may destroy it.
class Link {
 public:
  // After `on_end`, nothing more is called. Its Error::number is ESHUTDOWN if the peer closed the
  // connection itself, which proves that it knows.
  Link(EventLoop& loop, Fd socket, std::function<void(const Json&)> on_message,
       std::function<void(const Error&)> on_end);
  ~Link() { *alive_ = false; }

  void Send(const Json& message) { SendText(message.Compact()); }
  void SendText(std::string_view json);
  FrameCodec& codec() { return codec_; }
  int fd() const { return socket_.get(); }

 private:
  void Receive();
  void Flush();
  void End(const Error& error);

  Fd socket_;
  FdWatcher watch_;
  Timer overflow_;
  FrameCodec codec_;
  std::string output_;
  bool broken_ = false;
  std::function<void(const Json&)> on_message_;
  std::function<void(const Error&)> on_end_;
  std::shared_ptr<bool> alive_ = std::make_shared<bool>(true);
};

}  // namespace rankrun
