#pragma once

// The one way into diagnosis: all that is known of this node, and what is new about it.

#include <span>

#include "supervisor/model/activity.h"
#include "supervisor/model/events.h"
#include "supervisor/model/profile.h"

namespace rankrun {

// A row of the table of ranks.
struct Rank {
  RankId id;
  int64_t python = 0;  // its Python's number, if it has one
  bool is_running = false;
  bool is_gone = false;  // with all its processes
  std::optional<int> exit_code;
  Startup startup;
  RankSample sample;
  Outlook ram;
  ActivityTracker activity;
  // As of the last inspection.
  std::vector<ProcessSample> processes;

  bool may_be_at_store = true;
  std::optional<Instant> heartbeat_at;  // when its file was last seen to change
  std::string dump;                     // the file that PyTorch has written in its present wait
};

struct AttemptState {
  int round = 0;
  Placement placement;
  std::string host;
  std::string store_host;
  int store_port = 0;
  Instant started_at;
  bool is_preflight = false;
  bool is_steady = false;       // no rank has failed, some run, and nothing is ending them
  bool is_undisturbed = false;  // neither stopped nor recycled
  bool is_lingering = false;    // all ranks have exited 0
  bool is_stopping = false;
  bool is_stop_held = false;  // its signals wait for a save
  bool is_over = true;
  bool succeeded = false;
  bool has_failed = false;   // on any node
  bool is_debugged = false;  // the ranks are held for a post-mortem, on any node

  bool trains() const { return is_undisturbed && !is_preflight; }
};

// What costs too much, or waits too long, to be in each sample.
struct Inspection {
  enum class Stacks { kNone, kOfSilentRanks, kAll };

  Stacks stacks = Stacks::kNone;
  // A signal makes a Python show its stack without the GIL. But it breaks some system calls and can
  // crash the process, so only one that does not answer and is about to be ended gets it.
  bool is_ending = false;
  bool processes = false;  // with their traffic
  bool heartbeats = false;
  bool dumps = false;
  Duration lookups{};  // how long to wait for the addresses of the stores that ranks dial
};

// A question to all nodes about their ranks, and what they answer.
struct Survey {
  enum class Topic {
    kPulse,
    kWaits,
    kStacks,
    kPace,
    kGroup,
    kArrivals,
    kRunning,
    kFigures,
    kProfile
  };

  Topic topic = Topic::kPulse;
  bool is_ending = false;
  std::vector<HangSample> waits;
  std::vector<PaceSample> paces;
  std::vector<GroupSample> groups;
  std::vector<Json> figures;
  std::vector<RankProfile> profiles;
  bool with_stacks = false;  // in those of the node that asks
  int silent_nodes = 0;

  std::vector<RankStack> Stacks() const;
};
RANKRUN_FIELDS(Survey, topic, is_ending, waits, paces, groups, figures, profiles)

// Something to tell the user in a block, that changes nothing.
struct Notice {
  Cause cause;
};
RANKRUN_FIELDS(Notice, cause)

// It has opened, or has been left.
struct PostMortem {
  RankId rank;
  bool is_open = false;
};
RANKRUN_FIELDS(PostMortem, rank, is_open)

// What one node has found, and all are to know.
using Bulletin = OneOf<Notice, event::Trouble, StandstillEnded, Delays, PostMortem>;

namespace news {
// Time has passed, or the attempt or the plan has changed.
struct Tick {};
struct AttemptBegan {};
// Every process has ended.
struct AttemptEnded {};
struct RanksSampled {};
struct GpusSampled {
  bool is_of_release = false;  // the job's processes are gone
};
struct Surveyed {
  Survey::Topic topic;
  bool is_ending = false;
};
struct Pausing {};
struct OldSavesDropped {};
// Before the failure is taken as that.
struct RankFailed {
  bool has_timed_out = false;
  bool has_error = false;  // of any kind
  int exit_code = 0;
};
}  // namespace news

// An Inspection, a Survey and Writers answer requests. The findings about RAM are those of the
// sampler's thread, which holds ranks to their budgets without waiting for the loop.
using News =
    OneOf<news::Tick, news::AttemptBegan, news::AttemptEnded, news::RanksSampled, news::GpusSampled,
          news::Surveyed, news::RankFailed, news::Pausing, news::OldSavesDropped,
          event::StopRequested, event::Resumed, Inspection, Survey, Writers, RenewalAnswer,
          VramUnenforced, BudgetCrossed, LeakFound, Shortage, RenewalDue, HiddenProcess,
          StateDeleted, Notice, event::Trouble, StandstillEnded, Delays, PostMortem>;

struct NodeSnapshot {
  // The table of ranks: first a row for each keeper's tree, and then, if a lone command has started
  // ranks by itself, as Lightning, accelerate and mp.spawn do, a row for each of those.
  std::vector<Rank> rows;
  int slots = 0;
  bool counts_trees = true;  // whether the trees are what users call ranks
  PythonProcesses pythons;
  AttemptState attempt;
  Plan plan;
  DriverSample gpus;
  std::string visible_gpus;                   // the ranks' CUDA_VISIBLE_DEVICES
  std::optional<DriverSample> gpus_at_start;  // without the job's own processes
  std::optional<double> cpu_quota;            // of its cgroups, in cores
  std::optional<int64_t> store_arrivals;      // if this launcher serves the store
  bool has_clients_waiting_at_store = false;
  SaveNews saves;
  bool gets_further = true;  // this attempt goes on from the last save
  News news;

  std::span<const Rank> trees() const { return std::span(rows).first(slots); }
  std::span<const Rank> started_by_command() const { return std::span(rows).subspan(slots); }
  std::span<const Rank> ranks() const { return counts_trees ? trees() : started_by_command(); }
  const PythonProcess* Python(int64_t number) const;
  // Null until its agent has sent one.
  const TallyLog* TalliesOf(const Rank& rank) const;
  // Whether it has stopped sending them, as when native code keeps the GIL.
  bool IsSilent(const Rank& rank, Instant now) const;
  bool counts_collectives() const;
  // As it was last asked for.
  RankStack StackOf(const Rank& rank) const;
  std::vector<RankStack> StacksOfRunningRanks() const;

  // Null until its agent has sent a tally.
  const PaceLog* PaceOf(const Rank& rank) const;
  // Of all its ranks together, by one of PaceLog's measures.
  Pace PaceBy(Pace (PaceLog::*measure)() const) const;
  std::set<int> CpusOfRanks() const;
  // Of the Pythons at and below the ranks that a command has started.
  std::map<pid_t, int> InnerRanksByPid() const;
  // That its ranks may use between them, and that they have used in the last second.
  double cores() const;
  double cores_used() const;

  bool uses_torch() const;
  // The latest among the trees.
  std::optional<Instant> first_backward_at() const;

  template <typename T>
  const T* NewsOf() const {
    return news.Get<T>();
  }
  const Survey* SurveyOf(Survey::Topic topic) const;
  Inspection Inspected() const {
    return NewsOf<Inspection>() ? *NewsOf<Inspection>() : Inspection();
  }
};

}  // namespace rankrun
