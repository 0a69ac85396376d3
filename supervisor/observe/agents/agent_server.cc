#include "supervisor/observe/agents/agent_server.h"

#include <sys/socket.h>
#include <unistd.h>
#include <cerrno>

#include "host/net/local_socket.h"
#include "supervisor/model/traceback.h"
#include "supervisor/observe/agents/tally_message.h"

namespace rankrun {

namespace {

// Of those that are neither ranks nor still connected.
constexpr size_t kMostRemembered = 64;
constexpr int kDeepestWrapper = 16;

}  // namespace

Status AgentServer::Listen(const std::string& path) {
  RANKRUN_ASSIGN(listener_, ListenLocally(path));
  accepting_.emplace(loop_, listener_.get(), [this] { AcceptAll(); });
  return kOk;
}

void AgentServer::BeginAttempt(std::function<RankVariables(int)> variables_of) {
  variables_of_ = std::move(variables_of);
  while (listener_ && Fd(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC))) {
  }
  connections_.clear();
  connected_pids_.clear();
  processes_.clear();
  inner_ranks_.clear();
  startups_.clear();
}

void AgentServer::AcceptAll() {
  // A few at a time, so that a storm of them cannot keep the loop from its signals.
  for (int count = 0; count < 256; ++count) {
    Fd socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!socket && errno != EAGAIN) {
      accepting_->WantInput(false);
      accept_again_.SetAfter(1s);
    }
    if (!socket) return;
    // Stopping and cleaning up need the descriptors more.
    const bool has_room = socket.get() <= OpenFileLimit() / 2;
    if (!has_room) handlers_.out_of_descriptors();
    if (!has_room || !variables_of_) continue;
    const int64_t number = ++last_number_;
    Connection& connection = connections_[number];
    connection.watcher = std::make_unique<FdWatcher>(loop_, socket.get(), [this, number] {
      Read(number);
      FindRanks();
    });
    connection.socket = std::move(socket);
    Read(number);  // now, so that parents are known before their children
    FindRanks();
  }
}

void AgentServer::Drain() {
  if (listener_) AcceptAll();
  for (auto next = connections_.begin(); next != connections_.end();) {
    const int64_t number = (next++)->first;
    for (int reads = 0; reads < 8 && Read(number);) ++reads;
  }
  FindRanks();
}

bool AgentServer::Read(int64_t number) {
  Connection& connection = connections_.at(number);
  char chunk[64 * kKiB];
  const ssize_t got = recv(connection.socket.get(), chunk, sizeof chunk, 0);
  if (got == 0 || (got < 0 && errno != EAGAIN)) Close(number);
  if (got <= 0) return false;
  for (const AgentMessage& message : connection.stream.Take({chunk, static_cast<size_t>(got)})) {
    if (message.kind == "hello" && !processes_.contains(number)) Greet(number, message);
    if (!processes_.contains(number)) continue;
    PythonProcess& process = processes_.at(number);
    Apply(message, Clock::now(), process);
    Apply(message, Clock::now(), startups_[process.slot]);
    Dispatch(process, message);
  }
  const std::string& dumps = connection.stream.dumps();
  if (const size_t crash = dumps.rfind(kCrashMark);
      crash != std::string::npos && processes_.contains(number))
    processes_.at(number).crash = ShortTraceback(std::string_view(dumps).substr(crash));
  return true;
}

void AgentServer::Dispatch(PythonProcess& process, const AgentMessage& message) {
  const std::string& kind = message.kind;
  if (kind == "tally") {
    if (process.cpus.empty()) process.cpus = AllowedCpus(process.pid);
    process.pace.Add(TallyIn(message, Clock::now()));
    if (!process.tallies) return;
  }
  if (kind == "profile" || kind == "loader") handlers_.for_profiler(process, message);
  if (kind == "profile") return;
  if (process.tallies && Apply(message, Clock::now(), *process.tallies)) {
    if (kind == "tally") FollowLoaders(process, process.tallies->latest().stack);
    if (kind != "unfinished") return;
    std::string records;
    for (const Collective& call : process.tallies->StateAt(Clock::now()).calls) {
      if (call.is_recorded && IsOfNccl(call.group) && call.origin.empty())
        records += fmt::format(" {}", call.record);
    }
    if (!records.empty()) Ask(process.number, "origins" + records);
    return;
  }
  if (kind == "stack") {
    NoteStack(process.number, StackIn(message), StackProblem::kNone);
    return FollowLoaders(process, process.stack.frames);
  }
  if (kind == "renewed" || kind == "not_renewed" || kind == "left_alone") {
    return handlers_.renewal({process.number, process.parent, process.slot, kind == "renewed",
                              message.Large("growth"), message.Text("dataset").substr(0, 200),
                              message.Text("why").substr(0, 200)});
  }
  if (kind == "may_debug" || kind == "debugged") handlers_.for_debugging(process.number, message);
  if (kind == "imports") handlers_.imports_noted();
  // The agent of a rank with peers follows its collectives and its GPU by itself. Only that tells
  // a GPU's hang from work.
  const bool trains = kind == "backward" && message.Is("on_gpu") && watches_lone_ranks_;
  if (!process.tallies && (trains || (kind == "joined" && process.group.world_size > 1))) {
    process.tallies.emplace();
    if (trains) Ask(process.number, "watch");
  }
  ranks_may_differ_ |= kind != "census";
}

void AgentServer::FollowLoaders(PythonProcess& rank, const std::vector<Frame>& frames) {
  const std::vector<int64_t> awaited =
      WaitsForLoader(frames) ? LoadersOf(processes_, rank.number) : std::vector<int64_t>();
  std::erase_if(rank.awaited_loaders,
                [&](const auto& one) { return std::ranges::count(awaited, one.first) == 0; });
  for (const int64_t loader : awaited) {
    processes_.at(loader).awaited_by = rank.number;
    rank.awaited_loaders.try_emplace(loader);
    AskForStack(loader);
  }
}

void AgentServer::AskForStack(int64_t number) {
  std::optional<Instant>& asked_at = processes_.at(number).stack_asked_at;
  if (!asked_at) asked_at = Clock::now();
  Ask(number, "stack");
}

void AgentServer::NoteStack(int64_t number, std::vector<Frame> frames, StackProblem problem) {
  const auto found = processes_.find(number);
  if (found == processes_.end()) return;
  PythonProcess& process = found->second;
  if (frames.empty() && problem == StackProblem::kNone) problem = StackProblem::kNoFrames;
  process.stack = {process.pid, std::move(frames), problem};
  process.stack_at = Clock::now();
  process.stack_asked_at.reset();
  if (const auto rank = processes_.find(process.awaited_by);
      rank != processes_.end() && rank->second.awaited_loaders.contains(number))
    rank->second.awaited_loaders[number] = process.stack;
}

void AgentServer::Greet(int64_t number, const AgentMessage& hello) {
  Connection& connection = connections_.at(number);
  const int slot = hello.Small("slot").value_or(slots_);
  if (slot >= slots_) return;
  // The kernel's pid is right across namespaces.
  const pid_t peer = PeerOfLocal(connection.socket.get()).pid;
  const pid_t pid = peer > 0 ? peer : static_cast<pid_t>(hello.Large("pid"));
  const std::optional<Process> seen = ReadProcess(pid);
  connection.contact = {seen.value_or(Process()).id, hello.Small("fd").value_or(0),
                        static_cast<uint64_t>(hello.Large("inode"))};
  PythonProcess process{number, pid, slot, 0, hello.Small("forked") == 1, variables_of_(slot)};
  pid_t above = seen ? seen->parent : static_cast<pid_t>(hello.Large("parent"));
  for (int depth = 0; depth < kDeepestWrapper && above > 1 && above != getpid(); ++depth) {
    if (const auto parent = connected_pids_.find(above); parent != connected_pids_.end()) {
      process.parent = parent->second;
      process.inherited = processes_.at(process.parent).variables;
      break;
    }
    above = ReadProcess(above).value_or(Process()).parent;
  }
  if (process.is_forked && process.parent == 0) process.parent = -1;  // which has gone
  if (process.parent == 0) startups_[slot].top_python = pid;
  // It has started another program, and is still the process that it was.
  std::erase_if(processes_, [&](const auto& entry) {
    return entry.second.pid == pid && !entry.second.ended_at && !connections_.contains(entry.first);
  });
  ranks_may_differ_ = true;
  connected_pids_[pid] = number;
  processes_[number] = process;
}

void AgentServer::Close(int64_t number) {
  const ProcessId id = connections_.extract(number).mapped().contact.id;
  const auto found = processes_.find(number);
  if (found == processes_.end()) return;
  PythonProcess& process = found->second;
  std::erase_if(connected_pids_, [&](const auto& entry) { return entry.second == number; });
  const std::optional<Process> last = ReadProcess(process.pid);
  const bool is_there = last && last->id == id;
  if (is_there && last->wait_status != 0) process.status = ExitStatus::FromWait(last->wait_status);
  if (!is_there || last->dying || last->state == 'Z' || process.status)
    process.ended_at = Clock::now();
  ranks_may_differ_ = true;
  Forget();
}

void AgentServer::NoteExit(pid_t pid, ExitStatus status) {
  for (auto& [number, process] : processes_) {
    if (process.pid != pid) continue;
    process.status = status;
    if (!process.ended_at) process.ended_at = Clock::now();
  }
}

void AgentServer::Forget() {
  FindRanks();
  size_t kept = 0;
  for (auto at = processes_.end(); at != processes_.begin();) {
    const auto& [number, process] = *--at;
    if (connections_.contains(number) ||
        std::ranges::count(inner_ranks_, number, &InnerRank::python) > 0)
      continue;
    const bool matters = !process.crash.empty() || (process.parent == 0 && process.failure) ||
                         process.group.joins > 0 ||
                         (process.parent == 0 && !process.pace.is_empty());
    if (!matters || ++kept > kMostRemembered + static_cast<size_t>(slots_))
      at = processes_.erase(at);
  }
}

void AgentServer::FindRanks() {
  if (!std::exchange(ranks_may_differ_, false)) return;
  if (slots_ == 1) inner_ranks_ = FindInnerRanks(processes_);
  handlers_.ranks_may_differ();
}

std::optional<AgentServer::Contact> AgentServer::ContactOf(int64_t number) const {
  const auto found = connections_.find(number);
  return found == connections_.end() ? std::nullopt : std::optional(found->second.contact);
}

std::string AgentServer::TakeDump(int64_t number) {
  const auto found = connections_.find(number);
  return found == connections_.end() ? "" : std::exchange(found->second.stream.dumps(), {});
}

void AgentServer::Ask(int64_t number, const std::string& question) {
  const std::string line = question + "\n";
  if (const auto found = connections_.find(number); found != connections_.end())
    send(found->second.socket.get(), line.data(), line.size(), MSG_NOSIGNAL);
}

}  // namespace rankrun
