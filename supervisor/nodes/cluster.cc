#include "supervisor/nodes/cluster.h"

#include "base/text.h"
#include "host/net.h"
#include "supervisor/nodes/plan_json.h"

namespace rankrun {
namespace {

constexpr const char* kOnlyNode = "only";

}  // namespace

NodeInfo DescribeThisNode(const JobSpec& spec) {
  return {.host = HostName(),
          .role = spec.role,
          .ranks = spec.ranks,
          .node_rank = spec.meeting.node_rank,
          .min_nodes = spec.meeting.quorum.min,
          .max_nodes = spec.meeting.quorum.max,
          .given_address = spec.meeting.local_address,
          .preflight = spec.meeting.quorum.preflight};
}

Cluster::Cluster(EventLoop& loop, const JobSpec& spec, Console& console, Handlers handlers)
    : loop_(loop),
      spec_(spec),
      console_(console),
      handlers_(std::move(handlers)),
      decide_(loop, [this] { Decide(); }) {}

void Cluster::Start() {
  if (!spec_.is_alone()) {
    meeting_ = Meeting::Open(loop_, spec_.meeting, *this);
    return;
  }
  coordinator_.emplace(spec_.rules, spec_.meeting.quorum, Clock::now());
  handlers_.event(event::Joined{});
}

void Cluster::Post(const NodeState& state) {
  if (meeting_) return meeting_->Post(Encode(state));
  if (!coordinator_) return;  // it is told to stop before the start
  coordinator_->Hear(kOnlyNode, state, Clock::now());
  Decide();
}

void Cluster::Mail(const std::optional<NodeId>& to, const Json& body) {
  if (meeting_) meeting_->Mail(to, body);
}

void Cluster::LendPort(bool lent) {
  if (meeting_) meeting_->LendPort(lent);
}

void Cluster::Close(std::function<void()> then) {
  if (!meeting_) return then();
  // Through the loop, so that this node's last state is heard first.
  loop_.Post([this, then = std::move(then)] {
    Decide();
    closing_ = true;
    meeting_->Close(coordinator_ ? coordinator_->Successors() : std::vector<NodeId>(), then);
  });
}

void Cluster::OnJoined(const Location& location) {
  Location whole = location;
  if (const auto addresses = OutwardAddresses(); !addresses.empty()) whole.outward = addresses[0];
  handlers_.event(event::Joined{whole});
}

void Cluster::OnWord(const Json& plan, const Json& standing) {
  const event::WordArrived word{Decoded<Plan>(plan), Decoded<Standing>(standing)};
  if (word.plan.ledger.rounds > 0 && word.standing.refusal.empty()) meeting_->NoteJobBegun();
  master_namer_.Take(word);
}

void Cluster::OnSevered(const Severance& severance) {
  coordinator_.reset();
  master_namer_.DropWaitingWord();
  handlers_.event(event::Severed{severance.why, severance.chair_host});
}

void Cluster::OnStartingOver() {
  coordinator_.reset();
  master_namer_.Take({});
}

void Cluster::OnFailed(const Error& error) { handlers_.event(event::MeetingFailed{error.message}); }

void Cluster::OnChair(const Minutes& minutes) {
  Standings standings;
  for (const auto& [id, standing] : minutes.standings) Decode(standing, standings[id]);
  coordinator_.emplace(spec_.rules, spec_.meeting.quorum, Clock::now(),
                       Decoded<std::optional<Plan>>(minutes.plan), standings);
  published_plan_.reset();
  published_standings_ = standings;
}

void Cluster::OnState(const NodeId& node, const Json& state) {
  if (!coordinator_) return;
  coordinator_->Hear(node, Decoded<NodeState>(state), Clock::now());
  DecideSoon();
}

void Cluster::OnAbsent(const NodeId& node, const Absence& absence) {
  if (!coordinator_) return;
  const Instant now = Clock::now();
  coordinator_->Lose(node, absence.why, now - absence.silent_for, now + absence.harmless_after);
  DecideSoon();
}

// A decision looks at every node, so one serves all the news that is waiting.
void Cluster::DecideSoon() {
  if (!std::exchange(decision_is_due_, true)) decide_.SetAt(std::max(Clock::now(), rest_until_));
}

void Cluster::Decide() {
  decision_is_due_ = false;
  if (!coordinator_ || closing_) return;
  const Instant began = Clock::now();
  coordinator_->Decide(began);
  const std::optional<Instant> deadline = coordinator_->deadline();
  deadline ? decide_.SetAt(*deadline) : decide_.Cancel();
  Standings standings = coordinator_->standings();
  rest_until_ = Clock::now() + std::min<Duration>(4 * (Clock::now() - began), 5ms);
  if (coordinator_->plan() == published_plan_ && standings == published_standings_) return;
  for (const auto& [id, standing] : standings) {
    const auto old = published_standings_.find(id);
    if (!standing.refusal.empty() &&
        (old == published_standings_.end() || old->second.refusal.empty())) {
      console_.Say(fmt::format("refused {}: {}", Printable(standing.host), standing.refusal));
    }
  }
  published_plan_ = coordinator_->plan();
  published_standings_ = std::move(standings);
  Publish(*published_plan_, published_standings_);
}

void Cluster::Publish(const Plan& plan, const Standings& standings) {
  if (!meeting_) return handlers_.event(event::WordArrived{plan, standings.at(kOnlyNode)});
  Minutes minutes{.plan = Encode(plan), .final = plan.phase == Plan::Phase::kOver};
  for (const auto& [id, standing] : standings) minutes.standings[id] = Encode(standing);
  meeting_->Publish(minutes);
}

}  // namespace rankrun
