#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "base/result.h"

namespace rankrun {

// Owns a file descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int number) : number_(number) {}
  Fd(Fd&& other) noexcept : number_(other.Release()) {}
  Fd& operator=(Fd&& other) noexcept {
    Reset(other.Release());
    return *this;
  }
  ~Fd() { Reset(); }

  explicit operator bool() const { return number_ >= 0; }
  int get() const { return number_; }
  int Release() { return std::exchange(number_, -1); }
  void Reset(int number = -1);

 private:
  int number_ = -1;
};

struct Pipe {
  Fd read;
  Fd write;
};

// Descriptors made here are close-on-exec.
Result<Fd> Open(const std::string& path, int flags, mode_t mode = 0666);
Result<Pipe> MakePipe();
Result<std::pair<Fd, Fd>> MakeSocketPair(int type);

int64_t OpenFileLimit();
// Raises it to the hard limit, and returns what it was, which is what children are to get.
int64_t RaiseOpenFileLimit();

void SetNonBlocking(int fd);
// If `fd` is non-blocking and takes nothing for `patience_ms`, this fails.
Status WriteAll(int fd, std::string_view data, int patience_ms = -1);
// Reads up to the end of the file, or the first `limit` bytes of a longer one.
Result<std::string> ReadAll(int fd, size_t limit);

}  // namespace rankrun
