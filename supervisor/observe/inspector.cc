#include "supervisor/observe/inspector.h"

#include <sys/stat.h>

#include "host/kernel_features.h"
#include "host/net/net.h"

namespace rankrun {

namespace {

constexpr Duration kTimeToTellStack = 1s;

constexpr Duration kTimeToListProcesses = 30s;

}  // namespace

template <typename T>
void Inspector::Run(Duration patience, std::function<T()> work,
                    std::function<void(std::optional<T>&)> take) {
  background_.Run<T>(
      patience, std::move(work),
      [this, round = parts_.node.attempt.round, take = std::move(take)](std::optional<T>& result) {
        if (round == parts_.node.attempt.round) take(result);
      });
}

// One part after the other, so that traffic is as fresh as the stacks.
void Inspector::Inspect(const Inspection& what, const Then& then) {
  Inspection rest = what;
  const auto go_on = [&] { return [this, rest, then] { Inspect(rest, then); }; };
  if (std::exchange(rest.stacks, Inspection::Stacks::kNone) != Inspection::Stacks::kNone)
    return AskForStacks(what, go_on());
  if (std::exchange(rest.heartbeats, false)) return ReadHeartbeats(go_on());
  if (std::exchange(rest.dumps, false)) return FindDumps(go_on());
  if (std::exchange(rest.lookups, 0s) > 0s) return LookUpAddresses(what.lookups, go_on());
  if (std::exchange(rest.processes, false)) return ListProcesses(go_on());
  then();
}

// It waits for as long as their disk does.
void Inspector::ReadHeartbeats(const Then& then) {
  using Stamps = std::map<int, Stamp>;
  std::vector<std::string> files;
  for (const Rank& tree : parts_.node.trees()) files.push_back(parts_.heartbeat_file(tree.id.slot));
  const auto read = [files] {
    Stamps stamps;
    for (int slot = 0; slot < std::ssize(files); ++slot) {
      if (struct stat file{}; stat(files[slot].c_str(), &file) == 0 && file.st_mtim.tv_sec != 0)
        stamps[slot] = {file.st_mtim.tv_sec, file.st_mtim.tv_nsec};
    }
    return stamps;
  };
  Run<Stamps>(24h * 365, read, [this, then](std::optional<Stamps>& read_now) {
    const Stamps before = std::exchange(heartbeats_, read_now.value_or(Stamps()));
    for (int slot = 0; slot < parts_.node.slots; ++slot) {
      std::optional<Instant>& seen_at = parts_.node.rows[slot].heartbeat_at;
      // Only that the time has changed counts, so a step of the wall clock does no harm.
      if (!heartbeats_.contains(slot)) {
        seen_at.reset();
      } else if (!seen_at || !before.contains(slot) || before.at(slot) != heartbeats_.at(slot)) {
        seen_at = Clock::now();
      }
    }
    then();
  });
}

void Inspector::FindDumps(const Then& then) {
  using Files = std::map<int, std::string>;  // by row
  std::vector<std::tuple<int, std::string, double>> candidates;
  for (const Rank& rank : parts_.node.ranks()) {
    const TallyLog* log = parts_.node.TalliesOf(rank);
    const auto may_time_out = [&](const GroupCount& count) {
      return count.on_gpu() && Clock::now() - log->moved_at() > count.timeout / 2;
    };
    if (log == nullptr || std::ranges::none_of(log->latest().counts, may_time_out)) continue;
    // One from an earlier wait is older than half of this one, even by a file server's clock.
    const double since = UnixTime() - ToSeconds(Clock::now() - log->moved_at()) / 2;
    for (const std::string& path : log->dumps()) candidates.emplace_back(rank.id.row, path, since);
  }
  if (candidates.empty()) return then();
  const auto find = [candidates] {
    Files files;
    for (const auto& [row, path, since] : candidates) {
      // A second after its last write, it is taken to be whole.
      if (struct stat file{}; stat(path.c_str(), &file) == 0 && file.st_size > 0 &&
                              static_cast<double>(file.st_mtime) > since &&
                              std::abs(UnixTime() - static_cast<double>(file.st_mtime) - 1) > 1)
        files[row] = path;
    }
    return files;
  };
  Run<Files>(1s, find, [this, then](const std::optional<Files>& files) {
    for (Rank& rank : parts_.node.rows)
      rank.dump = files && files->contains(rank.id.row) ? files->at(rank.id.row) : "";
    then();
  });
}

void Inspector::LookUpAddresses(Duration patience, const Then& then) {
  using Groups = std::map<std::string, GroupState>;
  Groups groups;
  for (const auto& [number, python] : parts_.node.pythons) {
    if (python.group.is_forming() && python.group.port != 0) groups[python.group.address];
  }
  const auto look_up = [groups]() mutable {
    for (auto& [name, group] : groups) {
      const std::vector<Address> addresses = LookUpHost(name, 0).value_or({});
      group.address_is_known = !addresses.empty();
      group.address_is_own = std::ranges::any_of(addresses, BelongsToThisMachine);
      group.address_is_loopback =
          !addresses.empty() && std::ranges::all_of(addresses, &Address::is_loopback);
    }
    return groups;
  };
  Run<Groups>(patience, look_up, [this, then](const std::optional<Groups>& found) {
    for (auto& [number, python] : parts_.node.pythons) {
      GroupState& group = python.group;
      if (!found || !found->contains(group.address)) continue;
      group.is_looked_up = true;
      group.address_is_known = found->at(group.address).address_is_known;
      group.address_is_own = found->at(group.address).address_is_own;
      group.address_is_loopback = found->at(group.address).address_is_loopback;
    }
    then();
  });
}

void Inspector::ListProcesses(const Then& then) {
  // Reading a command line can wait for a stuck process, so only helpers that linger get a name.
  const auto list = [trees = parts_.trees(), describes = parts_.node.attempt.is_lingering] {
    const std::map<uint64_t, TcpConnection> connections = ListTcpConnections();
    SeenTrees seen(trees.keepers.size());
    for (int slot = 0; slot < std::ssize(seen); ++slot) {
      for (const Process& process : trees.ProcessesOf(slot)) {
        const Transfers io = TransfersOf(process.id.pid);
        SeenProcess& one = seen[slot].emplace_back(
            SeenProcess{{process.id.pid, describes ? DescribeProcess(process) : "", process.state,
                         io.read, io.written + io.from_disk},
                        {},
                        process.hidden()});
        for (const uint64_t inode : SocketsOf(process.id.pid)) {
          if (const auto found = connections.find(inode); found != connections.end())
            one.connections.insert(*found);
        }
      }
    }
    return seen;
  };
  Run<SeenTrees>(kTimeToListProcesses, list, [this, then](const std::optional<SeenTrees>& seen) {
    if (seen) NoteProcesses(*seen);
    then();
  });
}

// /proc/PID/io does not count send and recv, so each connection is followed from list to list.
void Inspector::NoteProcesses(const SeenTrees& trees) {
  NodeSnapshot& node = parts_.node;
  const Instant now = Clock::now();
  const Duration gap = now - std::exchange(listed_at_, now);
  // After longer than this, it only starts afresh.
  const Duration timeout = parts_.spec.hang_timeout;
  const bool is_continuous = gap <= (node.attempt.is_lingering ? 1min
                                     : timeout > 0s            ? timeout / 2 + 2s
                                                               : 5s);
  std::map<uint64_t, Bytes> before = std::exchange(transferred_, {});
  for (Rank& rank : node.rows) {
    rank.processes.clear();
    rank.may_be_at_store = !KernelCountsTcpTraffic();
    std::map<uint64_t, Bytes> moved;

    for (const auto& [sample, connections, is_hidden] : trees.at(rank.id.slot)) {
      const auto is_that_peer = [&, pid = sample.pid](const Rank& one) {
        return one.id.pid == pid && &one != &rank;
      };
      if (!rank.id.is_tree() && std::ranges::any_of(node.started_by_command(), is_that_peer))
        continue;
      rank.processes.push_back(sample);
      rank.may_be_at_store |= is_hidden;
      for (const auto& [inode, connection] : connections) {
        transferred_[inode] = connection.transferred;
        const bool is_store = connection.remote_port == node.attempt.store_port;
        rank.may_be_at_store |= is_store;
        if (is_store || !is_continuous || connection.transferred == before[inode]) continue;
        rank.processes.back().sent += moved[inode] = connection.transferred - before[inode];
      }
    }

    Bytes total = 0;
    for (const auto& [inode, bytes] : moved) total += bytes;
    rank.activity.NoteTraffic(total, gap, now);
  }
}

void Inspector::AskForStacks(const Inspection& what, const Then& then) {
  const NodeSnapshot& node = parts_.node;
  const bool asks_all = what.stacks == Inspection::Stacks::kAll;
  std::vector<int64_t> ranks;
  std::vector<int64_t> asked;
  for (const Rank& rank : node.ranks()) {
    if (!rank.is_running || node.Python(rank.python) == nullptr) continue;
    ranks.push_back(rank.python);
    if (!asks_all && !node.IsSilent(rank, Clock::now())) continue;
    parts_.node.pythons.at(rank.python).stack_asked_at.reset();
    parts_.agents.ContactOf(rank.python)
        ? parts_.agents.AskForStack(asked.emplace_back(rank.python))
        : parts_.agents.NoteStack(rank.python, {}, StackProblem::kNoAgent);
  }
  // With the loader workers that those wait for, which are asked when that is known.
  const auto involved = [this, ranks, asked, asks_all] {
    std::vector<int64_t> all = asked;
    for (const auto& [number, python] : parts_.node.pythons) {
      const PythonProcess* rank = std::ranges::count(ranks, python.awaited_by) > 0
                                      ? parts_.node.Python(python.awaited_by)
                                      : nullptr;
      if (rank != nullptr && rank->awaited_loaders.contains(number) &&
          (asks_all || python.stack_asked_at || python.stack.frames.empty()))
        all.push_back(number);
    }
    return all;
  };
  const auto have_had_their_time = [this, involved] {
    return std::ranges::none_of(involved(), [&](int64_t number) {
      const PythonProcess* python = parts_.node.Python(number);
      return python != nullptr && python->stack_asked_at > Clock::now() - kTimeToTellStack;
    });
  };
  const auto awaiter = awaiters_.emplace(awaiters_.end(), loop_);
  awaiter->Await(have_had_their_time, [=, this, round = node.attempt.round] {
    awaiters_.erase(awaiter);
    if (round == parts_.node.attempt.round) ExamineForStacks(involved(), what.is_ending, then);
  });
}

void Inspector::ExamineForStacks(const std::vector<int64_t>& pythons, bool is_ending,
                                 const Then& then) {
  using Requests = std::vector<StackRequest>;
  AgentServer& agents = parts_.agents;
  Requests requests;
  for (const int64_t number : pythons) {
    const PythonProcess* python = parts_.node.Python(number);
    const std::optional<AgentServer::Contact> contact = agents.ContactOf(number);
    if (python == nullptr) continue;
    // Another inspection may have given up on it meanwhile.
    const bool has_answered =
        !python->stack_asked_at &&
        (python->stack.problem == StackProblem::kNoFrames || !python->stack.frames.empty());
    requests.push_back({number, contact.value_or(AgentServer::Contact()),
                        parts_.keepers.KeeperOf(python->slot), has_answered,
                        !has_answered && is_ending, StackProblem::kNoAnswer,
                        has_answered ? python->stack.frames : std::vector<Frame>()});
    if (requests.back().is_signalled) agents.TakeDump(number);  // of someone else's signal
  }
  if (requests.empty()) return then();
  const auto finish = [&agents, then](const Requests& done) {
    for (const StackRequest& one : done) agents.NoteStack(one.process, one.frames, one.problem);
    then();
  };
  Run<Requests>(
      2 * kTimeToDumpStacks, [requests] { return FindStackProblems(requests); },
      [=, this, &agents](const std::optional<Requests>& examined) {
        agents.Drain();
        Requests dumped = examined.value_or(requests);
        if (std::ranges::none_of(dumped, &StackRequest::is_signalled)) return finish(dumped);
        for (StackRequest& one : dumped) {
          if (one.is_signalled) one.frames = ParseFrames(agents.TakeDump(one.process));
        }
        const auto add_sources = [dumped]() mutable {
          for (StackRequest& one : dumped) {
            if (one.is_signalled) AddSource(one.frames, one.contact.id.pid);
          }
          return dumped;
        };
        Run<Requests>(1s, add_sources, [=](const std::optional<Requests>& whole) {
          finish(whole.value_or(dumped));
        });
      });
}

}  // namespace rankrun
