#include "supervisor/observe/agents/profiler.h"

#include "supervisor/observe/agents/tally_message.h"

namespace rankrun {

namespace {

constexpr Duration kProfileLease = 3s;

// As agent/profiling.py sends them.
std::vector<Glance> GlancesIn(const AgentMessage& message) {
  const std::vector<Frame> places = StackIn(message, 4096);
  std::vector<Glance> glances;
  for (const AgentMessage& sample : message.Items("samples", 64)) {
    const auto time = [&](const char* key) -> Duration {
      return std::min<std::chrono::microseconds>(1us * sample.Large(key), 1h);
    };
    Glance glance{{},           message.Is("on_gpu"), sample.Is("is_held_up"), sample.Is("had_gil"),
                  time("time"), time("ran"),          time("queued")};
    for (const int place : Decoded<std::vector<int>>(sample.facts["stack"])) {
      if (place >= 0 && place < std::ssize(places) && glance.frames.size() < 256)
        glance.frames.push_back(places[place]);
    }
    if (!glance.frames.empty()) glances.push_back(std::move(glance));
  }
  return glances;
}

}  // namespace

void Profiler::Ask(int64_t python, int64_t rank) {
  rank_of_[python] = rank;
  agents_.Ask(python, fmt::format("profile {} {:d}", kProfileLease / 1ms, python != rank));
}

void Profiler::Take(const PythonProcess& process, const AgentMessage& message) {
  if (!IsOn()) return;
  if (message.kind == "loader") {
    for (auto& [rank, profile] : profiles_) {
      if (std::ranges::count(LoadersOf(node_.pythons, rank), process.number) == 0) continue;
      ++profile.new_workers;
      Ask(process.number, rank);
    }
    return;
  }
  const auto rank = rank_of_.find(process.number);
  if (rank == rank_of_.end()) return;
  RankProfile& profile = profiles_[rank->second];
  if (!process.loader_index)
    profile.NoteSteps(
        {message.Large("steps"), 1ms * (message.Large("stepped_at") % (int64_t{1} << 40))});
  const bool with_stacks = Clock::now() < stacks_end_at_;
  for (const Glance& glance : GlancesIn(message))
    process.loader_index ? profile.AddOfWorker(glance, with_stacks)
                         : profile.AddOwn(glance, with_stacks);
}

Cores Profiler::MeasureCores() {
  const CpuSet cpus = node_.CpusOfRanks();
  const CpuTicks before = std::exchange(ticks_, ReadCpuTicks(cpus));
  Cores cores{node_.cores(), node_.cores_used()};
  cores.idle = std::max(cores.allowed - cores.used, 0.0);
  if (ticks_.all > before.all)
    cores.idle =
        std::min(cores.idle, static_cast<double>(std::ssize(cpus) * (ticks_.idle - before.idle)) /
                                 static_cast<double>(ticks_.all - before.all));
  return cores;
}

std::vector<RankProfile> Profiler::Collect(bool with_stacks) {
  if (!IsOn()) profiles_.clear();
  std::map<int64_t, RankProfile> collected = std::exchange(profiles_, {});
  rank_of_.clear();
  ends_at_ = Clock::now() + kProfileLease;
  if (with_stacks) stacks_end_at_ = ends_at_;
  const Cores cores = MeasureCores();
  std::vector<RankProfile> profiles;
  for (const Rank& rank : node_.ranks()) {
    if (!rank.is_running) continue;
    RankProfile& profile = profiles.emplace_back(std::move(collected[rank.python]));
    profile.id = rank.id;
    profile.cores = cores;
    if (node_.Python(rank.python) == nullptr) continue;
    if (const TallyLog* log = node_.TalliesOf(rank); log != nullptr && !log->timings().empty())
      profile.in_collectives = log->timings().front();
    profiles_[rank.python];
    Ask(rank.python, rank.python);
    for (const int64_t worker : LoadersOf(node_.pythons, rank.python)) {
      ++profile.workers;
      Ask(worker, rank.python);
    }
  }
  return profiles;
}

}  // namespace rankrun
