#include "supervisor/diagnose/log/log_cause.h"

#include <csignal>

#include <csignal>

#include "base/exit_codes.h"
#include "base/text.h"
#include "supervisor/diagnose/failure/cuda_oom.h"
#include "supervisor/diagnose/failure/explain.h"
#include "supervisor/diagnose/failure/fellows.h"
#include "supervisor/diagnose/failure/recognise.h"
#include "supervisor/diagnose/log/log_failures.h"

namespace rankrun {

namespace {

using Gap = LogGap::Kind;

enum class Suspicion { kCulprit, kUnclear, kVictim };

Suspicion SuspicionOf(const LogFailure& failure) {
  const Recognition known = Recognise(failure.facts);
  if (known.is_victim()) return Suspicion::kVictim;
  // These are also what a rank gets when its peer dies, or when it is being stopped.
  const bool may_follow = known.Is("nccl_failure") || known.Is("worker_gone") ||
                          failure.facts.traceback.ends_with(kCutOff) ||
                          (failure.facts.error_text().empty() &&
                           failure.facts.status.value_or(ExitStatus()).signal == SIGTERM);
  return may_follow ? Suspicion::kUnclear : Suspicion::kCulprit;
}

// Nothing orders the lines of different files.
bool Precedes(const LogQuote& one, const LogQuote& other) {
  return one.file == other.file && one.line < other.line;
}

// 0 if the log may lack some of the ranks.
int WorldSizeOf(const LogRun& run) {
  int size = std::max(run.world_size, run.processes);
  for (const Speaker& speaker : run.speakers) size = std::max(size, speaker.rank + 1);
  for (const LoggedExit& exit : run.exits) size = std::max(size, exit.of.rank + 1);
  std::set<int> heard;
  for (const Speaker& speaker : run.speakers) heard.insert(speaker.rank);
  return run.processes >= size || (run.world_size == size && std::ssize(heard) == size) ? size : 0;
}

// "ALLREDUCE #98 of 1,024 elements".
std::string CallIn(std::string_view line) {
  const size_t at = line.find("OpType=");
  if (at == std::string_view::npos) return "a collective";
  const std::string_view rest = line.substr(at + 7, 40);
  const std::optional<int> elements = NumberIn(line, "NumelIn=");
  return fmt::format("{} #{}{}", rest.substr(0, rest.find(',')),
                     NumberIn(line, "SeqNum=").value_or(0),
                     elements > 0 ? fmt::format(" of {} elements", WithCommas(*elements)) : "");
}

LogTimeouts WaitsIn(const LogRun& run, const std::vector<LogFailure>& failures) {
  LogTimeouts waits;
  std::set<int> waiters = run.dumped_in_wait;
  std::set<int> numbers;
  bool has_nameless = false;
  for (const LogFailure& failure : failures) {
    const Recognition known = Recognise(failure.facts);
    if (!known.is_victim() || failure.is_of_launcher) continue;
    const int rank = failure.facts.id.rank;
    if (rank >= 0) waiters.insert(rank);
    has_nameless |= rank < 0 && failure.facts.has_exception();
    if (!known.is_timeout() || (rank < 0 && !waits.ranks_by_call.empty())) continue;
    std::set<int>& ranks = waits.ranks_by_call[CallIn(known.line)];
    if (rank >= 0) ranks.insert(rank);
    numbers.insert(NumberIn(known.line, "SeqNum=").value_or(-1));
  }
  const int size = has_nameless || waiters.empty() ? 0 : WorldSizeOf(run);
  for (int rank = 0; rank < size; ++rank) {
    if (!waiters.contains(rank)) waits.absent.insert(rank);
  }
  waits.have_all_waited = size > 0 && waits.absent.empty();
  // The line of a timeout does not name its group, and other groups count by themselves.
  const bool has_one_group = std::ranges::none_of(run.errors, [](const LoggedError& error) {
    return NumberIn(error.text, "[PG ID ") > 0 || NumberIn(error.text, "[PG ") > 0;
  });
  waits.calls_differ = waits.have_all_waited && has_one_group && numbers.size() == 1 &&
                       waits.ranks_by_call.size() > 1;
  return waits;
}

void AddQuotes(std::vector<LogQuote> quotes, Cause& cause) {
  std::ranges::stable_sort(quotes, {},
                           [](const LogQuote& one) { return std::tie(one.file, one.line); });
  for (LogQuote& quote : quotes) {
    quote.text = GistOf(quote.text);
    cause.facts.emplace_back(std::move(quote));
  }
}

Cause CauseOfStop(const LoggedStop& stop) {
  using enum LogStop::Kind;
  const LogStop::Kind kind = stop.stop.kind;
  Cause cause{.kind = kind == kOutOfMemory   ? CauseKind::kOom
                      : kind == kNodeFailure ? CauseKind::kNodeLost
                                             : CauseKind::kInterrupted,
              .exit_code = ExitCodeForSignal(kind == kOutOfMemory ? SIGKILL
                                             : kind == kSignal    ? stop.stop.signal
                                                                  : SIGTERM),
              .facts = {stop.stop}};
  AddQuotes({stop.place.quote}, cause);
  return cause;
}

Cause CauseOfHang(const LogTimeouts& waits, const LogFailure& first) {
  Cause cause{
      .kind = CauseKind::kHang, .exit_code = std::max(first.facts.shell_code, 1), .facts = {waits}};
  if (waits.absent.size() == 1) cause.rank = {.rank = *waits.absent.begin(), .local_rank = -1};
  AddQuotes({first.quotes[0]}, cause);
  return cause;
}

// Another line may have the same error with its rank. Or else it is the only rank that did not
// wait.
void FindRank(LogFailure& first, const std::vector<LogFailure>& failures,
              const LogTimeouts& waits) {
  if (first.facts.id.rank >= 0 || first.is_of_launcher) return;
  const std::string error = ErrorWithoutNumbers(first.facts);
  const auto named = std::ranges::find_if(failures, [&](const LogFailure& one) {
    return !error.empty() && one.facts.id.rank >= 0 && ErrorWithoutNumbers(one.facts) == error;
  });
  if (named != failures.end()) first = *named;
  if (named == failures.end() && waits.absent.size() == 1)
    first.facts.id.rank = *waits.absent.begin();
}

Cause CauseOfFailure(LogFailure first, const LogRun& run, const std::vector<LogFailure>& failures) {
  FailureFacts& facts = first.facts;
  const Recognition known = Recognise(facts);
  if (const auto message = known.Is("cuda_oom") ? ParseCudaOom(facts.error_text()) : std::nullopt)
    facts.gpu = CudaOomScene{.message = *message, .has_history = false};
  facts.shell_code = std::max(facts.shell_code, 1);
  facts.world_size = WorldSizeOf(run);
  facts.has_peers_on_other_nodes = std::ranges::any_of(run.exits, [](const LoggedExit& exit) {
    return exit.of.rank > exit.of.local_rank && exit.of.local_rank >= 0;
  });
  std::vector<const FailureFacts*> named;
  for (const LogFailure& one : failures) {
    if (one.facts.id.rank >= 0) named.push_back(&one.facts);
  }
  facts.fellows = FellowsOf(facts, named);
  facts.fellows->alike.erase(-1);
  // Without tags, there may still be as many tracebacks as ranks.
  const auto is_alike = [&](const LogFailure& one) {
    return one.facts.has_exception() && ErrorWithoutNumbers(one.facts) == facts.fellows->error;
  };
  const bool is_on_all =
      facts.world_size > 1 && std::ranges::count_if(failures, is_alike) == facts.world_size;
  for (int rank = 0; is_on_all && rank < facts.world_size; ++rank)
    facts.fellows->alike.insert(rank);
  Cause cause = Explain(facts);
  cause.host = facts.id.host;
  const auto add_gap = [&](bool is_gap, Gap kind) {
    if (is_gap) cause.facts.emplace_back(LogGap{kind});
  };
  if (facts.id.rank < 0) cause.rank.reset();
  add_gap(facts.id.rank < 0 && !first.is_of_launcher && !is_on_all &&
              (run.processes > 1 || !run.speakers.empty() || failures.size() > 1),
          Gap::kRank);
  add_gap(first.has_only_local_rank, Gap::kLocalRank);
  add_gap(facts.error_text().empty() && facts.status.value_or(ExitStatus()).signal != SIGKILL,
          Gap::kReason);
  add_gap(known.is_victim() && !first.is_of_launcher, Gap::kCulprit);
  add_gap(known.is_gpu_fault() && ClassOf(cause) == FailureClass::kNode, Gap::kGpu);
  add_gap(first.is_interleaved, Gap::kInterleaved);
  add_gap(run.exits.empty() && run.stops.empty() && first.may_be_caught, Gap::kEnd);

  AddQuotes(std::move(first.quotes), cause);
  return cause;
}

}  // namespace

std::optional<Cause> ExplainLog(const LogRun& run) {
  using enum LogStop::Kind;
  std::vector<LogFailure> failures = FailuresIn(run);
  const auto stop =
      std::ranges::max_element(run.stops, {}, [](const LoggedStop& one) { return one.stop.kind; });
  const bool is_stopped = stop != run.stops.end();
  // The report of the OOM killer comes last, and a kill is its work wherever it stands.
  const bool is_oom = is_stopped && stop->stop.kind == kOutOfMemory;
  const auto first_stop = std::ranges::find_if(
      run.stops, [](const LoggedStop& one) { return one.stop.kind != kOutOfMemory; });
  if (first_stop != run.stops.end())
    std::erase_if(failures, [&](const LogFailure& one) {
      return Precedes(first_stop->place.quote, one.quotes[0]);
    });
  if (failures.empty()) return is_stopped ? std::optional(CauseOfStop(*stop)) : std::nullopt;

  std::vector<std::pair<Suspicion, size_t>> order;
  for (size_t at = 0; at < failures.size(); ++at) order.emplace_back(SuspicionOf(failures[at]), at);
  const auto [suspicion, at] = std::ranges::min(order);
  LogFailure first = failures[at];
  if (is_oom && SigkillIn(first.facts) != Sigkill::kNone &&
      (first.facts.status || first.facts.has_exception())) {
    Cause cause = CauseOfStop(*stop);
    if (first.facts.id.rank >= 0) cause.rank = first.facts.id;
    AddQuotes({first.quotes[0]}, cause);
    return cause;
  }
  // A time limit may come hours after the job has failed.
  if (is_stopped && suspicion != Suspicion::kCulprit &&
      (!Precedes(first.quotes[0], stop->place.quote) ||
       (stop->stop.kind > kCancelled && stop->stop.kind != kTimeLimit) ||
       first.facts.error_text().empty()))
    return CauseOfStop(*stop);
  const LogTimeouts waits = WaitsIn(run, failures);
  if (suspicion == Suspicion::kVictim && !waits.ranks_by_call.empty())
    return CauseOfHang(waits, *std::ranges::find_if(failures, [](const LogFailure& one) {
                         return Recognise(one.facts).is_timeout();
                       }));
  FindRank(first, failures, waits);
  return CauseOfFailure(std::move(first), run, failures);
}

}  // namespace rankrun
