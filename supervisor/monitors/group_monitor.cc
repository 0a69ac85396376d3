#include "supervisor/monitors/group_monitor.h"

#include <algorithm>

#include "base/json_fields.h"
#include "base/text.h"
#include "supervisor/report/closing_block.h"
#include "supervisor/report/group_diagnosis.h"

namespace rankrun {

constexpr auto CodesOf(GroupState::Stage /*unused*/) {
  using enum GroupState::Stage;
  return std::to_array<std::pair<GroupState::Stage, int>>(
      {{kNotBegun, 0}, {kDialling, 1}, {kConnecting, 2}, {kJoined, 3}, {kLeft, 4}});
}

RANKRUN_FIELDS(GroupSample, rank, local_rank, host, has_agent, has_ended, stage, waited, joins,
               claimed_rank, world_size, address, port, expects_server, address_is_known,
               address_is_own, address_is_loopback)

namespace {

// The script may be about to serve that port by itself.
constexpr Duration kBeforeServingOwnPort = 1s;
constexpr Duration kBeforeDiagnosing = 5s;
// When a group times out, all nodes fail at once, and each would ask all the others.
constexpr int kMostNodesThatAllAsk = 64;

std::vector<GroupSample> WithAddresses(std::vector<GroupSample> samples) {
  std::map<std::string, std::vector<Address>> known;
  for (GroupSample& sample : samples) {
    if (sample.port == 0 || !sample.is_forming()) continue;
    if (!known.contains(sample.address))
      known[sample.address] = LookUpHost(sample.address, 0).value_or({});
    const std::vector<Address>& addresses = known[sample.address];
    sample.address_is_known = !addresses.empty();
    sample.address_is_own = std::ranges::any_of(addresses, BelongsToThisMachine);
    sample.address_is_loopback =
        sample.address_is_known && std::ranges::all_of(addresses, &Address::is_loopback);
  }
  return samples;
}

}  // namespace

GroupMonitor::GroupMonitor(EventLoop& loop, const JobSpec& spec, const AgentServer& agents,
                           ActivityMonitor& activity, RankStore& store, ClusterQuery& query,
                           Console& console)
    : has_ranks_(spec.has_ranks),
      patience_(spec.arrival_warning),
      agents_(agents),
      activity_(activity),
      store_(store),
      query_(query),
      console_(console),
      background_(loop) {
  query.Offer("group", [this](const ClusterQuery::Reply& reply) {
    SampleHere([reply](const GroupSamples& samples) { reply(Encode(samples)); });
  });
}

void GroupMonitor::BeginAttempt(const Attempt& attempt, const action::StartAttempt& start) {
  attempt_ = &attempt;
  start_ = start;
  ports_tried_.clear();
  diagnose_at_ = {};
}

void GroupMonitor::SampleHere(const std::function<void(GroupSamples)>& then) {
  GroupSamples samples;
  for (const ActivityMonitor::Rank& rank : activity_.Ranks()) {
    const auto process = agents_.processes().find(rank.process);
    const bool has_agent = process != agents_.processes().end();
    const GroupState group = has_agent ? process->second.group : GroupState();
    const bool ended_well = rank.exit_code == 0 && !rank.is_running;
    samples.push_back({rank.rank, rank.local_rank, HostName(), has_agent || ended_well,
                       !rank.is_running, group.stage, Clock::now() - group.since, group.joins,
                       group.rank, group.world_size, group.address, group.port,
                       group.expects_server});
  }
  background_.Run<GroupSamples>(
      1s, [samples] { return WithAddresses(samples); },
      [samples, then](const std::optional<GroupSamples>& looked_up) {
        then(looked_up.value_or(samples));
      });
}

void GroupMonitor::SampleAll(
    const std::function<void(const GroupSamples&, const GroupSetting&)>& then) {
  GroupSetting setting{.served_port = start_.master_port};
  if (start_.placement.node_rank != 0 && start_.placement.nodes > kMostNodesThatAllAsk)
    return SampleHere([=](const GroupSamples& samples) { then(samples, setting); });
  query_.Ask("group", 2s, [this, setting, then](const ClusterQuery::Answers& answers) mutable {
    setting.has_all_ranks =
        has_ranks_ && agents_.inner_ranks().empty() && query_.CountSilent(answers) == 0;
    then(Joined<GroupSample>(answers), setting);
  });
}

void GroupMonitor::Look() {
  if (!attempt_->is_undisturbed()) return;
  const Instant now = Clock::now();
  Duration longest{};
  for (const auto& [number, process] : agents_.processes()) {
    if (!process.group.is_forming() || process.ended_at || process.failure) continue;
    longest = std::max(longest, now - process.group.since);
    if (now - process.group.since >= kBeforeServingOwnPort) ServeOwnPort(process);
  }
  if (start_.placement.node_rank != 0 || patience_ == 0s || longest < kBeforeDiagnosing ||
      now < diagnose_at_)
    return;
  diagnose_at_ = now + longest / 2;
  SampleAll([this, longest, round = start_.round](const GroupSamples& samples,
                                                  const GroupSetting& setting) {
    using enum GroupProblem::Kind;
    const std::optional<GroupProblem> problem = DiagnoseGroup(samples, setting);
    if (!problem || round != start_.round || !attempt_->is_undisturbed()) return;
    // Ranks that are merely late are for MissingRanksCheck, and may be late for good reason.
    const bool may_be_late = problem->kind == kAbsentRanks || problem->kind == kUnexplained ||
                             problem->kind == kMadeAgain || problem->kind == kStoreUnreachable;
    if (may_be_late || (!problem->is_certain() && longest < patience_)) return;
    diagnose_at_ = Instant::max();
    const std::string message =
        ClosingBlock("training has not started, as the process group does not form",
                     {.details = Describe(*problem, samples, setting.served_port)}, {});
    console_.Say(message);
    query_.SayOnOtherNodes(message);
  });
}

// The ranks were told that a launcher serves the store, and so rank 0 will not.
void GroupMonitor::ServeOwnPort(const PythonProcess& process) {
  const GroupState& group = process.group;
  if (!has_ranks_ || group.stage != GroupState::Stage::kDialling || group.rank != 0 ||
      !group.expects_server || group.port == 0 || group.port > UINT16_MAX ||
      group.port == start_.master_port || !ports_tried_.insert(group.port).second)
    return;
  const GroupSample sample{.stage = group.stage, .address = group.address, .port = group.port};
  background_.Run<GroupSamples>(
      5s, [sample] { return WithAddresses({sample}); },
      [this, round = start_.round](const std::optional<GroupSamples>& found) {
        if (!found || !found->at(0).address_is_own || round != start_.round) return;
        if (store_.AlsoServe(found->at(0).address, found->at(0).port))
          console_.Say(DescribeOwnPort(found->at(0).port, start_.master_port));
      });
}

void GroupMonitor::Explain(event::RankExited exited, std::function<void(event::RankExited)> then) {
  Evidence& evidence = exited.evidence;
  const auto process = agents_.processes().find(evidence.process);
  const std::optional<UnreachablePeer> peer = FindUnreachablePeer(evidence.traceback);
  const bool is_forming = process != agents_.processes().end() &&
                          process->second.group.is_forming() &&
                          Contains(evidence.traceback, "in init_process_group");
  if (!is_forming || !evidence.details.empty()) {
    // NCCL connects only in the first collective.
    if (peer && peer->by_nccl && evidence.details.empty() && start_.placement.nodes > 1)
      evidence.details = Describe(*peer);
    return then(std::move(exited));
  }
  SampleAll([peer, exited = std::move(exited), then = std::move(then)](
                const GroupSamples& samples, const GroupSetting& setting) mutable {
    const std::optional<GroupProblem> problem = DiagnoseGroup(samples, setting);
    const bool failed_to_meet = IsFailureToMeet(exited.evidence.traceback);
    std::vector<Detail>& details = exited.evidence.details;
    if (problem && (problem->is_certain() || failed_to_meet))
      details = Describe(*problem, samples, setting.served_port);
    const bool has_many_hosts = std::ranges::any_of(
        samples, [&](const GroupSample& one) { return one.host != samples[0].host; });
    if (peer && has_many_hosts && problem && problem->kind == GroupProblem::Kind::kUnexplained) {
      details.resize(1);
      std::ranges::copy(Describe(*peer), std::back_inserter(details));
    }
    // Its own error, if another rank has one, says more.
    exited.evidence.waited_for_peers = failed_to_meet;
    then(std::move(exited));
  });
}

}  // namespace rankrun
