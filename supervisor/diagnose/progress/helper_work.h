#pragma once

#include "supervisor/model/step.h"

namespace rankrun {

// Tells which of the helpers that outlive a finished job are still copying or uploading.
class HelperWatch {
 public:
  explicit HelperWatch(Duration linger) : period_(std::clamp<Duration>(linger / 10, 50ms, 500ms)) {}

  void Next(const NodeSnapshot& node, Instant now, Step& step);

 private:
  struct Helper {
    Bytes first = 0;
    Bytes marked = 0;
    Instant marked_at;
    std::optional<Instant> worked_at;
    Bytes sent = 0;
  };

  std::vector<std::string> AtWork(const NodeSnapshot& node, Instant now);

  Duration period_;
  std::optional<Instant> inspect_at_;
  std::optional<Instant> began_at_;
  std::map<pid_t, Helper> helpers_;
};

}  // namespace rankrun
