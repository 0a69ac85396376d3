#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "base/console.h"
#include "base/fd.h"

namespace rankrun {

// One rank's stream that goes to the console and, if they are given, to files.
struct TeeSource {
  Stream stream = Stream::kStdout;
  Fd pipe;
  std::string prefix;
  std::string log_path;
  std::atomic<Bytes>* copied = nullptr;  // is added to
  int rank = 0;
};

struct DuplicateFilter {
  std::vector<std::string> substrings;
  std::string log_path;
};

// Copies one attempt's teed streams on a thread of its own, where a slow disk or reader delays
// nothing else. A file that cannot be written is reported once, and the job goes on without it.
class Tee {
 public:
  static Result<std::unique_ptr<Tee>> Start(Console& console, std::vector<TeeSource> sources,
                                            PerStream<DuplicateFilter> filters, bool merges);
  ~Tee();

  // Copies what the pipes hold now and stops. It does not wait for their end, which a process
  // that cannot be killed would put off for ever.
  void Finish();
  bool finished() const { return finished_; }

 private:
  class Copier;

  Tee() = default;

  Pipe finish_;
  std::atomic<bool> finished_ = false;
  std::thread thread_;
};

}  // namespace rankrun
