#pragma once

// Tells why a process group does not form.

#include "supervisor/model/step.h"

namespace rankrun {

inline constexpr Duration kTimeToSurveyGroup = 2s;

struct GroupSetting {
  bool has_all_ranks = false;  // every rank of the job is among the samples
  int served_port = 0;
};

// Nothing if no rank is forming a group.
std::optional<GroupProblem> DiagnoseGroup(const std::vector<GroupSample>& samples,
                                          const GroupSetting& setting);
std::optional<GroupProblem> DiagnoseGroup(const Survey& survey, const NodeSnapshot& node);

// Follows the ranks through init_process_group, and names those that keep the others waiting there.
class GroupWatch {
 public:
  explicit GroupWatch(Duration patience) : patience_(patience), arrival_patience_(patience) {}

  void Next(const NodeSnapshot& node, Instant now, Step& step);

 private:
  void ServeOwnPort(const GroupState& group, const NodeSnapshot& node, Step& step);
  void FollowArrivals(const NodeSnapshot& node, Instant now, Step& step);

  Duration patience_;
  Duration arrival_patience_;
  Instant diagnose_at_;
  std::map<int, bool> own_ports_;  // and whether each has been dealt with
  std::optional<Instant> first_arrival_at_;
  Instant count_arrivals_at_;
  bool follows_arrivals_ = true;
};

}  // namespace rankrun
