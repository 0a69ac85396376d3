#include "supervisor/debugging.h"

#include "supervisor/diagnose/failure/recognise.h"

namespace rankrun {

namespace {

// A debugger at its prompt has let go of the GIL, and answers at once.
constexpr Duration kTimeToFindPrompt = 500ms;

// The others stay held while the debugged rank exits, or their own errors and timeouts would come
// first. But it may need them, to destroy its group.
constexpr Duration kTimeToExitFirst = 5s;

}  // namespace

void Debugging::BeginAttempt() {
  own_.reset();
  has_had_one_ = false;
  open_on_.clear();
}

void Debugging::Take(int64_t python, const AgentMessage& message) {
  loop_.Post([this, python, is_over = message.kind == "debugged", error = message.Text("error")] {
    if (!is_over) return Consider(python, error);
    if (python == python_) left_at_ = Clock::now();
  });
}

void Debugging::Consider(int64_t python, const std::string& error) {
  const NodeSnapshot& node = parts_.observer.Snapshot();
  const auto rank = std::ranges::find(node.ranks(), python, &Rank::python);
  const bool is_rank = rank != node.ranks().end() && node.Python(python) != nullptr;
  if (is_rank && !open_on_.empty()) return;  // it is being held
  // One that has only lost a peer has nothing to show.
  if (!is_rank || has_had_one_ || !node.attempt.is_steady || node.attempt.has_failed ||
      Recognise(error).is_victim())
    return parts_.observer.agents().Ask(python, "debug pass");
  python_ = python;
  left_at_.reset();
  (own_ = rank->id)->pid = node.Python(python)->pid;
  parts_.surveyor.Broadcast(PostMortem{*own_, true});
  console_drained_.Await(
      [this, give_up_at = Clock::now() + 1s] {
        return parts_.console.Drained() || Clock::now() > give_up_at;
      },
      [this, python] { parts_.observer.agents().Ask(python, "debug open"); });
  debugger_gone_.Await(
      [this, python] {
        return !own_ || !parts_.observer.agents().ContactOf(python) ||
               (left_at_ && Clock::now() > *left_at_ + kTimeToExitFirst);
      },
      [this] { Close(); });
}

void Debugging::Close() {
  if (own_) parts_.surveyor.Broadcast(PostMortem{*std::exchange(own_, std::nullopt), false});
}

void Debugging::Take(const PostMortem& news) {
  NodeSnapshot& node = parts_.observer.Snapshot();
  has_had_one_ = true;
  news.is_open ? (void)open_on_.insert(news.rank.node) : (void)open_on_.erase(news.rank.node);
  node.attempt.is_debugged = !open_on_.empty();
  std::vector<RankId> others;
  for (const Rank& rank : own_ ? node.ranks() : node.trees()) {
    if (node.attempt.is_debugged && !rank.is_gone && (!own_ || rank.id.row != own_->row))
      others.push_back(rank.id);
  }
  parts_.ranks.Hold(node.attempt.is_debugged ? std::optional(others) : std::nullopt);
  if (!news.is_open) return parts_.observer.NoteResumed();
  const bool is_alone = others.empty() && node.attempt.placement.nodes == 1;
  parts_.console.PrintMessage(fmt::format(
      "rank {} ({}, pid {}) has raised, and opens a debugger{}{}; q there ends the attempt",
      news.rank.rank, news.rank.host, news.rank.pid, news.rank == own_ ? "" : " on its node",
      is_alone ? "" : " while the other ranks are held"));
}

void Debugging::Interrupt(const std::function<void()>& stop) {
  const NodeSnapshot& node = parts_.observer.Snapshot();
  if (own_ && !left_at_) return parts_.ranks.SignalMember(own_->slot, own_->pid, SIGINT);
  std::vector<int64_t> asked;
  for (const auto& [number, python] : node.pythons) {
    if (python.has_debugger && node.attempt.is_steady && parts_.observer.agents().ContactOf(number))
      parts_.observer.agents().AskForStack(asked.emplace_back(number));
  }
  if (asked.empty()) return stop();
  const Instant asked_at = Clock::now();
  const auto has_told = [&node, asked_at](int64_t number) {
    return node.Python(number) != nullptr && node.Python(number)->stack_at >= asked_at;
  };
  stacks_told_.Await(
      [=] {
        return std::ranges::all_of(asked, has_told) || Clock::now() > asked_at + kTimeToFindPrompt;
      },
      [this, &node, asked, has_told, stop] {
        bool is_taken = false;
        for (const int64_t number : asked) {
          if (!has_told(number) || !IsAtPdbPrompt(node.Python(number)->stack.frames)) continue;
          parts_.ranks.SignalMember(node.Python(number)->slot, node.Python(number)->pid, SIGINT);
          is_taken = true;
        }
        if (!is_taken) stop();
      });
}

}  // namespace rankrun
