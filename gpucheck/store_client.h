#pragma once

#include <string>
#include <string_view>

#include "base/fd.h"

namespace rankrun {

// The two calls that gpucheck makes to the launcher's store. They wait without limit; the launcher
// keeps the time.
class StoreClient {
 public:
  static Result<StoreClient> Connect(const std::string& host, uint16_t port);

  Status Set(std::string_view key, std::string_view value);
  Result<std::string> AwaitValue(std::string_view key);

 private:
  explicit StoreClient(Fd socket) : socket_(std::move(socket)) {}
  Result<std::string> Read(size_t length);

  Fd socket_;
};

}  // namespace rankrun
