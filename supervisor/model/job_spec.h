#pragma once

#include <csignal>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/console.h"
#include "host/environment.h"
#include "host/process/numa.h"
#include "rendezvous/transport.h"
#include "supervisor/model/amount.h"
#include "supervisor/model/rules.h"

namespace rankrun {

struct LogSpec {
  std::optional<std::string> folder;  // without one, nothing outlives the run
  bool disabled = false;              // --log-dir /dev/null
  PerRank<PerStream<bool>> redirects;
  PerRank<PerStream<bool>> tee;
  std::string prefix_template;
  std::set<int> shown_ranks;  // empty: all
  PerStream<std::vector<std::string>> duplicate_filters;
  bool merges = false;  // lines that several ranks write
  bool prints_events = false;
};

struct MemorySpec {
  PerRank<Amount> max_rss;
  PerRank<Amount> max_vram;
  bool per_inner_rank = false;  // budgets are for each rank that the command starts
  bool enforces = true;
  bool uses_cgroup = true;
  double recycle_share = 0;           // 0: at none
  bool recycles_by_forecast = false;  // before a budget or the node runs out
  double renew_share = 0;             // the same
  std::optional<Amount> min_free;
  // What a scheduler has given the job on this node, whether or not it enforces that; 0 if none.
  Bytes allocation = 0;
  int allocation_sharers = 1;  // launchers
  bool guards_allocation = false;

  bool recycles() const { return recycle_share > 0 || recycles_by_forecast; }
  bool has_rss_budget() const { return max_rss.others || !max_rss.exceptions.empty(); }
  bool has_vram_budget() const { return max_vram.others || !max_vram.exceptions.empty(); }
};

struct StoreSpec {
  std::string host = "127.0.0.1";  // empty: the nodes work it out when they meet
  uint16_t port = 0;               // 0: any free one
  bool hosted_by_rank0 = false;
};

struct ListenAddress {
  std::string host;  // numeric
  uint16_t port = 0;
};

// Everything that is to be run, checked and with nothing left to look up.
struct JobSpec {
  // The command's words may hold ${local_rank}, except under `rankrun exec`.
  std::vector<std::string> command;
  std::string title;         // the script and its arguments, for people
  std::string command_line;  // rankrun's own, for a shell
  std::string folder;        // the current one
  Environment environment;

  std::string id;  // this launcher's, by which every subcommand finds the job
  int ranks = 1;

  std::string run_id;
  std::string role = "default";
  RendezvousSpec rendezvous;
  StoreSpec store;
  Duration arrival_warning = 30s;
  Duration stall_warning = 1min;
  std::vector<std::string> virtual_devices;  // --virtual-local-rank: each rank's one GPU
  std::vector<CpuSet> cpus;                  // --numa-binding: each rank's

  std::vector<std::string> preload;  // modules
  // The words of the command that are the Python's own. With none, its #! line has this one.
  int python_words = 2;
  std::string script_python;
  // Run by every rank before the job, with the same variables. Empty: there is no preflight.
  std::vector<std::string> preflight_command;
  Duration preflight_timeout = 5min;

  Rules rules;
  std::string signals_to_handle_text = "SIGTERM,SIGINT,SIGHUP,SIGQUIT";
  std::set<int> stop_signals = {SIGTERM, SIGINT, SIGHUP, SIGQUIT};

  MemorySpec memory;
  std::string checkpoint_folder;              // as it was given; empty: none
  std::string real_checkpoint_folder;         // with no link in it, and a final slash
  std::vector<std::string> resume_arguments;  // which may hold {last_save}
  bool uses_journal = true;
  std::vector<std::string> keep_patterns;
  std::vector<std::string> leave_running;
  bool isolate = false;

  Duration hang_timeout{};            // 0: none
  bool learns_hang_timeout = false;   // that above then holds until the job has shown its pace
  bool hang_needs_heartbeat = false;  // its peers cannot be seen from here
  std::optional<ListenAddress> metrics;
  std::optional<ListenAddress> health;

  LogSpec logs;
  std::string notify_command;
  bool uses_agent = true;
  bool debugs = false;  // the first rank that raises
  bool keeps_history = true;
  std::optional<std::string> report_path;

  // Not under `rankrun exec`: one command, no rank variables, no store.
  bool has_ranks() const { return !rules.is_command; }
  bool is_alone() const { return rendezvous.backend == Backend::kNone; }
};

}  // namespace rankrun
