#include "supervisor/nodes/cluster.h"

#include "base/text.h"
#include "host/net/net.h"

namespace rankrun {
namespace {

constexpr const char* kOnlyNode = "only";

}  // namespace

NodeInfo DescribeThisNode(const JobSpec& spec) {
  return {.host = HostName(),
          .role = spec.role,
          .ranks = spec.ranks,
          .node_rank = spec.rendezvous.node_rank,
          .min_nodes = spec.rendezvous.quorum.min,
          .max_nodes = spec.rendezvous.quorum.max,
          .given_address = spec.rendezvous.local_address,
          .preflight = spec.rendezvous.quorum.preflight,
          .slurm_name = Lookup(spec.environment, "SLURMD_NODENAME").value_or("")};
}

Cluster::Cluster(EventLoop& loop, const JobSpec& spec, Console& console, Handlers handlers)
    : loop_(loop),
      spec_(spec),
      console_(console),
      handlers_(std::move(handlers)),
      decide_(loop, [this] { Decide(); }) {}

void Cluster::Start() {
  if (!spec_.is_alone()) {
    transport_ = Transport::Open(loop_, spec_.rendezvous, *this);
    return;
  }
  coordinator_.emplace(spec_.rules, spec_.rendezvous.quorum, Clock::now());
  handlers_.event(event::Joined{});
}

void Cluster::Post(const NodeState& state) {
  if (transport_) return transport_->Post(Encode(state));
  if (!coordinator_) return;  // it is told to stop before the start
  coordinator_->NoteState(kOnlyNode, state, Clock::now());
  Decide();
}

void Cluster::Mail(const std::optional<NodeId>& to, const Json& body) {
  if (transport_) transport_->Mail(to, body);
}

void Cluster::LendPort(bool lent) {
  if (transport_) transport_->LendPort(lent);
}

void Cluster::Close(std::function<void()> then) {
  if (!transport_) return then();
  // Through the loop, so that this node's last state is heard first.
  loop_.Post([this, then = std::move(then)] {
    Decide();
    closing_ = true;
    transport_->Close(coordinator_ ? coordinator_->Successors() : std::vector<NodeId>(), then);
  });
}

void Cluster::OnJoined(const Location& location) {
  Location whole = location;
  if (const auto addresses = OutwardAddresses(); !addresses.empty()) whole.outward = addresses[0];
  handlers_.event(event::Joined{whole});
}

void Cluster::OnPlanUpdate(const Json& plan, const Json& status) {
  const event::PlanUpdated update{Decoded<Plan>(plan), Decoded<NodeStatus>(status)};
  if (update.plan.counters.rounds > 0 && update.status.refusal.empty()) transport_->NoteJobBegun();
  master_namer_.Take(update);
}

void Cluster::OnDisconnected(const Disconnect& disconnect) {
  coordinator_.reset();
  master_namer_.DropWaitingUpdate();
  handlers_.event(event::Disconnected{disconnect.why, disconnect.coordinator_host});
}

void Cluster::OnStartingOver() {
  coordinator_.reset();
  master_namer_.Take({});
}

void Cluster::OnFailed(const Error& error) {
  handlers_.event(event::RendezvousFailed{error.message});
}

void Cluster::OnBecameCoordinator(const PublishedPlan& published) {
  NodeStatuses statuses;
  for (const auto& [id, status] : published.statuses) Decode(status, statuses[id]);
  coordinator_.emplace(spec_.rules, spec_.rendezvous.quorum, Clock::now(),
                       Decoded<std::optional<Plan>>(published.plan), statuses);
  published_plan_.reset();
  published_statuses_ = statuses;
}

void Cluster::OnState(const NodeId& node, const Json& state) {
  if (!coordinator_) return;
  coordinator_->NoteState(node, Decoded<NodeState>(state), Clock::now());
  DecideSoon();
}

void Cluster::OnNodeLost(const NodeId& node, const NodeLoss& loss) {
  if (!coordinator_) return;
  const Instant now = Clock::now();
  coordinator_->Lose(node, loss.why, now - loss.silent_for, now + loss.harmless_after);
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
  NodeStatuses statuses = coordinator_->statuses();
  rest_until_ = Clock::now() + std::min<Duration>(4 * (Clock::now() - began), 5ms);
  if (coordinator_->plan() == published_plan_ && statuses == published_statuses_) return;
  for (const auto& [id, status] : statuses) {
    const auto old = published_statuses_.find(id);
    if (!status.refusal.empty() &&
        (old == published_statuses_.end() || old->second.refusal.empty())) {
      console_.PrintMessage(fmt::format("refused {}: {}", Printable(status.host), status.refusal));
    }
  }
  published_plan_ = coordinator_->plan();
  published_statuses_ = std::move(statuses);
  Publish(*published_plan_, published_statuses_);
}

void Cluster::Publish(const Plan& plan, const NodeStatuses& statuses) {
  if (!transport_) return handlers_.event(event::PlanUpdated{plan, statuses.at(kOnlyNode)});
  PublishedPlan published{.plan = Encode(plan), .final = plan.phase == Plan::Phase::kOver};
  for (const auto& [id, status] : statuses) published.statuses[id] = Encode(status);
  transport_->Publish(published);
}

}  // namespace rankrun
