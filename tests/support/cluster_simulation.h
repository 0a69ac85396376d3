#pragma once

// A whole job on a fake clock: the real NodePolicy on every node and the real Coordinator, with
// made-up ranks and a network that delays, cuts and loses, within what the backends promise.

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <set>

#include "supervisor/policy/coordinator.h"
#include "supervisor/policy/node_policy.h"
#include "tests/support/samples.h"

namespace rankrun {

class ClusterSimulation {
 public:
  struct Node {
    explicit Node(NodePolicy job) : job(std::move(job)) {}

    NodePolicy job;
    NodeId id;
    int64_t joined = 0;  // the order of its stay; 0 while it is out
    bool alive = true;
    bool was_killed = false;
    bool cut_off = false;
    bool heard_verdict = false;
    std::set<int> running;  // local ranks
    int attempt = -1;
    event::CleanupFinished cleanup;  // what it will have found by the end of this attempt
    Instant up_free_at;              // each direction keeps its order
    Instant down_free_at;
    std::optional<Instant> timer;
  };

  // With `chair_moves`, the oldest node is the coordinator, as in etcd. Otherwise the first stays
  // it.
  ClusterSimulation(uint64_t seed, Rules rules, Quorum quorum, bool coordinator_moves)
      : random_(seed),
        rules_(std::move(rules)),
        quorum_(quorum),
        coordinator_moves_(coordinator_moves) {}

  int Pick(int below) { return static_cast<int>(random_() % below); }
  void In(Duration delay, std::function<void()> task) { At(now + delay, std::move(task)); }

  void Run(Duration until = 24h) {
    while (!agenda_.empty() && agenda_.begin()->first < Instant() + until) {
      auto next = agenda_.extract(agenda_.begin());
      now = next.key();
      next.mapped()();
    }
    now = Instant() + until;
  }

  // Since its first attempt, if it has a hub that a rival could meet.
  std::optional<Duration> Age() const {
    return began_at_ && coordinating_node_ != nullptr && coordinating_node_->alive && !over_
               ? std::optional(now - *began_at_)
               : std::nullopt;
  }

  // As the built-in transport does for an older job with the same id.
  void Yield() {
    coordinator_.reset();
    over_ = true;
    for (Node& node : nodes) {
      if (node.joined == 0 || node.cut_off) continue;
      At(std::max(node.down_free_at, now + Delay()), [&] {
        Send(node, event::RendezvousFailed{kYieldedToOlderJob});
        Sever(node, {kYieldedToOlderJob});
      });
    }
  }

  void Launch(NodeInfo info) {
    info.min_nodes = quorum_.min;
    info.max_nodes = quorum_.max;
    Join(nodes.emplace_back(NodePolicy(rules_, quorum_, std::move(info))));
  }

  void Send(Node& node, const Event& event) {
    if (!node.alive) return;
    for (const Action& action : node.job.Step(event, now)) {
      std::visit([&](const auto& one) { Do(node, one); }, action);
    }
    if (const auto deadline = node.job.deadline(); deadline && deadline != node.timer) {
      At(*(node.timer = deadline), [&] { Send(node, event::DeadlineReached{}); });
    }
  }

  void EndRank(Node& node, int rank, ExitStatus status, const std::string& traceback = "") {
    if (node.running.erase(rank) == 0) return;
    Send(node, ExitOf(node.job.attempt()->ranks()[rank].id, status, now, {traceback}));
    Send(node, event::TreeEmptied{rank});
    if (!status.ok()) FailPeersOf(node.attempt);
  }

  void Kill(Node& node) {
    if (!std::exchange(node.alive, false)) return;
    node.was_killed = true;
    if (!std::exchange(node.running, {}).empty()) FailPeersOf(node.attempt);
    if (!node.cut_off) Depart(node, coordinator_moves_ ? quorum_.silence : Delay());
  }

  // The node's lease ends before the others give it up.
  void Cut(Node& node, Duration lasting) {
    if (!node.alive || node.joined == 0 || node.cut_off ||
        (&node == coordinating_node_ && !coordinator_moves_))
      return;
    node.cut_off = true;
    In(quorum_.silence + lasting, [&] { node.cut_off = false; });
    In(quorum_.silence - Delay(), [&] { Sever(node, {"silence"}); });
    Depart(node, quorum_.silence + 1s);
  }

  // Plays the job in place of ranks that finish after 40 s.
  std::function<void(Node&, const action::StartAttempt&)> job;
  Instant now;
  std::deque<Node> nodes;
  std::vector<std::string> violations;
  std::map<int, std::vector<std::pair<Placement, int>>>
      starts;  // by attempt, with the node's ranks

 private:
  void At(Instant when, std::function<void()> task) { agenda_.emplace(when, std::move(task)); }
  Duration Delay() { return std::chrono::milliseconds(Pick(8) == 0 ? Pick(900) : Pick(20)); }

  void Join(Node& node) {
    if (!node.alive) return;
    if (node.cut_off) return In(1s, [&] { Join(node); });
    if (over_ || (!coordinator_moves_ && stays_ > 0 && coordinating_node_ == nullptr)) {
      return Send(node, event::RendezvousFailed{"nobody is there"});
    }
    node.id = std::to_string(node.joined = ++stays_);
    Send(node, event::Joined{{.hosts = !coordinator_moves_ && stays_ == 1}});
    if (coordinating_node_ == nullptr) ElectCoordinator();
  }

  void ElectCoordinator() {
    for (Node& node : nodes) {
      if (node.joined != 0 &&
          (coordinating_node_ == nullptr || node.joined < coordinating_node_->joined))
        coordinating_node_ = &node;
    }
    if (coordinating_node_ == nullptr) return;
    coordinator_.emplace(rules_, quorum_, now, plan_, statuses_);
    for (const auto& [id, state] : states_) coordinator_->NoteState(id, state, now);
    Decide();
  }

  void Depart(Node& node, Duration noticed_after) {
    if (node.joined == 0) return;
    At(std::max(now + noticed_after, node.up_free_at), [this, &node, id = node.id, left_at = now] {
      if (node.id == id) node.joined = 0;
      states_.erase(id);
      if (&node != coordinating_node_) {
        if (coordinator_) coordinator_->Lose(id, "gone", left_at, now);
        return Decide();
      }
      const bool has_successor = coordinator_ && !coordinator_->Successors().empty();
      coordinating_node_ = nullptr;
      coordinator_.reset();
      if (over_) return;
      if (coordinator_moves_ || (has_successor && node.job.verdict().cause))
        return ElectCoordinator();
      for (Node& other : nodes) {
        if (other.joined == 0 || other.cut_off) continue;
        Send(other, plan_ && plan_->counters.rounds > 0
                        ? Event(event::Disconnected{"closed", "chair"})
                        : Event(event::RendezvousFailed{"nobody is there"}));
      }
    });
  }

  void Sever(Node& node, const event::Disconnected& disconnected) {
    node.down_free_at = now;
    node.id += " (severed)";
    node.joined = 0;
    Send(node, disconnected);
  }

  void Decide() {
    if (!coordinator_ || !coordinating_node_->alive || coordinating_node_->cut_off) return;
    coordinator_->Decide(now);
    if (const auto deadline = coordinator_->deadline(); deadline && deadline != decide_at_) {
      At(*(decide_at_ = deadline), [this] { Decide(); });
    }
    if (coordinator_->plan() == plan_ && coordinator_->statuses() == statuses_) return;
    plan_ = coordinator_->plan();
    statuses_ = coordinator_->statuses();
    over_ = plan_->phase == Plan::Phase::kOver;
    for (Node& node : nodes) {
      if (node.joined == 0 || (!statuses_.contains(node.id) && !over_)) continue;
      const event::PlanUpdated update{
          *plan_, statuses_.contains(node.id) ? statuses_[node.id] : NodeStatus()};
      node.down_free_at =
          std::max(node.down_free_at, now + (&node == coordinating_node_ ? 0s : Delay()));
      At(node.down_free_at, [this, &node, id = node.id, update] {
        if (!node.cut_off && node.id == id) Send(node, update);
      });
    }
  }

  void FailPeersOf(int attempt) {
    for (Node& node : nodes) {
      for (const int rank : node.running) {
        if (Pick(2) == 0) continue;  // it hangs in a collective
        In(Delay(), [this, &node, rank, attempt] {
          if (node.attempt == attempt)
            EndRank(node, rank, {.code = 1}, "RuntimeError: Connection closed by peer");
        });
      }
    }
  }

  void Do(Node& node, const action::Post& post) {
    if (node.joined == 0 || node.cut_off) return;
    node.up_free_at = std::max(node.up_free_at, now + (&node == coordinating_node_ ? 0s : Delay()));
    At(node.up_free_at, [this, id = node.id, state = post.state] {
      states_[id] = state;
      if (coordinator_) coordinator_->NoteState(id, state, now);
      Decide();
    });
  }

  void Do(Node& node, const action::StartAttempt& start) {
    for (const Node& other : nodes) {
      if (!other.running.empty() && other.attempt != start.number) {
        violations.push_back(
            fmt::format("attempts {} and {} run at once", other.attempt, start.number));
      }
    }
    if (start.number <= node.attempt)
      violations.emplace_back("an attempt's logs would be overwritten");
    if (!began_at_) began_at_ = now;
    const int ranks = node.job.state().info.ranks;
    starts[node.attempt = start.number].emplace_back(start.placement, ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      node.running.insert(rank);
      if (!job) EndRankIn(40s + Delay(), node, rank, {});
    }
    if (job) job(node, start);
  }

  void EndRankIn(Duration delay, Node& node, int rank, ExitStatus status) {
    In(delay, [this, &node, rank, status, attempt = node.attempt] {
      if (node.attempt == attempt) EndRank(node, rank, status);
    });
  }

  void Do(Node& node, const action::Signal& signal) {
    if (Pick(10) == 0) return;  // it ignores the signal
    EndRankIn(Delay(), node, signal.rank, {.signal = signal.signal == SIGUSR1 ? 0 : signal.signal});
  }
  void Do(Node& node, const action::Kill& kill) {
    EndRankIn(1ms, node, kill.rank, {.signal = SIGKILL});
  }
  void Do(Node& node, const action::CleanUp& /*unused*/) {
    In(Delay(), [&] {
      node.cleanup.obstacle = Pick(200) == 0 && !job ? "stuck" : "";
      Send(node, node.cleanup);
    });
  }
  void Do(Node& node, const action::PrepareStore& /*unused*/) {
    In(1ms, [&] { Send(node, event::StoreReady{1234}); });
  }
  void Do(Node& node, const action::AwaitClearance& /*unused*/) {
    if (Pick(2) == 0) In(Delay(), [&] { Send(node, event::BlockageCleared{}); });
  }
  void Do(Node& node, const action::Rejoin& /*unused*/) {
    In(2s, [&] { Join(node); });
  }
  void Do(Node& node, const action::Exit& /*unused*/) {
    if (!node.running.empty()) violations.emplace_back("a node exited before its ranks");
    node.heard_verdict =
        node.job.plan().phase == Plan::Phase::kOver &&
        node.job.verdict().error.find("refused") == std::string::npos &&
        !(node.job.state().leaving && node.job.verdict() != node.job.plan().verdict);
    In(1ms, [&] {
      node.alive = false;
      if (!node.cut_off) Depart(node, Delay());
    });
  }
  void Do(Node& /*node*/, const auto& /*of_no_consequence*/) {}

  std::mt19937_64 random_;
  Rules rules_;
  Quorum quorum_;
  bool coordinator_moves_;
  std::multimap<Instant, std::function<void()>> agenda_;
  int64_t stays_ = 0;
  Node* coordinating_node_ = nullptr;
  std::optional<Coordinator> coordinator_;
  std::optional<Instant> decide_at_;
  std::map<NodeId, NodeState> states_;
  std::optional<Plan> plan_;
  NodeStatuses statuses_;
  std::optional<Instant> began_at_;
  bool over_ = false;
};

}  // namespace rankrun
