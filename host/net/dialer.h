#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/awaiter.h"
#include "base/background.h"
#include "host/net/net.h"

namespace rankrun {

// Looks up names and makes connections while the loop goes on. One thing at a time: a new call,
// or the dialer's end, drops the earlier one. A callback may destroy the dialer.
class Dialer {
 public:
  using Lookup = Result<std::vector<Address>>;

  explicit Dialer(EventLoop& loop) : loop_(loop), overdue_(loop, [this] { Next(); }) {}

  void Resolve(const std::string& host, uint16_t port, std::function<void(const Lookup&)> then);
  // Tries the addresses in turn. Error::number is that of the last one.
  void Connect(const std::vector<Address>& addresses, std::function<void(Result<Fd>)> then);
  void Dial(const std::string& host, uint16_t port, std::function<void(Result<Fd>)> then);
  void Cancel();

 private:
  void Next();
  void OnSettled();

  EventLoop& loop_;
  std::optional<Awaiter> parsed_;
  Background lookup_{loop_};
  Timer overdue_;
  std::vector<Address> untried_;  // the next one is last
  Fd socket_;
  std::optional<FdWatcher> watch_;
  Error error_;
  std::function<void(Result<Fd>)> then_;
};

}  // namespace rankrun
