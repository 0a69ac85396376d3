#pragma once

#include <functional>
#include <string>

#include "base/background.h"
#include "supervisor/inspect/stack_dumper.h"
#include "supervisor/inspect/traffic_meter.h"
#include "supervisor/nodes/survey.h"
#include "supervisor/policy/hang.h"

namespace rankrun {

// Takes the whole job's pulse when this node's ranks have gone quiet, and reports a hang. It also
// tells of ranks that run on long after their peers.
class HangWatch {
 public:
  struct Handlers {
    std::function<std::string(int local_rank)> heartbeat_file_of;
    std::function<void(const Cause&, const std::string& stacks)> hung;
    std::function<void(const std::string&)> say;
  };

  HangWatch(EventLoop& loop, const JobSpec& spec, const Job& job, const KeeperPool& keepers,
            const Monitor& monitor, StackDumper& dumper, Survey& survey, Handlers handlers);

  void BeginAttempt();
  // After a pause, too.
  void StartAfresh();
  // Call after each sample.
  void LookForStragglers();

 private:
  struct Heartbeat {
    std::pair<time_t, long> stamp;
    Instant seen_at;
  };

  void Look();
  void ReadHeartbeats(std::function<void()> then);
  void AskIfStill();
  bool HasReasonToAsk();
  std::optional<Duration> SinceHeartbeat(int local_rank) const;
  std::vector<Pulse> PulsesOf(const std::vector<RankStack>& stacks);
  void Judge(const Survey::Answers& answers);
  bool IsRunning() const;

  const JobSpec& spec_;
  const Job& job_;
  const KeeperPool& keepers_;
  const Monitor& monitor_;
  StackDumper& dumper_;
  Survey& survey_;
  Handlers handlers_;
  HangJudge judge_;
  Timer look_;
  Background background_;
  bool is_reading_ = false;
  Instant fresh_at_;
  std::map<int, Heartbeat> heartbeats_;
  std::map<int, TrafficMeter> traffic_;
  bool asking_ = false;
  Instant asked_by_other_at_;
  std::optional<Instant> look_for_stragglers_at_;
};

}  // namespace rankrun
