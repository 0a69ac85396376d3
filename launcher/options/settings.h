#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "launcher/options/command_line.h"
#include "launcher/options/options.h"
#include "launcher/options/values.h"
#include "supervisor/model/job_spec.h"

namespace rankrun {

inline constexpr const char* kFromSlurm = "Slurm";

enum class DryRun { kNo, kSettings, kJobFile };

// An option that was set, and by what.
struct Given {
  std::string name;
  std::string value;
  std::string source;

  bool operator==(const Given&) const = default;
};

// What the user asked for, each value valid by itself.
struct Settings {
  Mode mode = Mode::kRun;
  std::vector<std::string> command;  // the script or program, and its arguments
  std::vector<Given> given;
  Environment variables_of_file;
  std::vector<std::string> warnings;
  JobSpec spec;  // holds the options that need no resolving

  NodeRange nodes;
  RankCount ranks;
  std::string backend = "static";
  std::optional<std::string> endpoint_text;  // a path with store_type=file
  std::string rendezvous_id = "none";
  std::map<std::string, std::string> rendezvous_conf;
  bool standalone = false;
  std::optional<int> node_rank;
  std::string master_addr = "127.0.0.1";
  std::optional<int> master_port;
  std::optional<std::string> local_addr;
  std::optional<bool> store_on_rank0;

  bool module = false;
  bool no_python = false;
  bool run_path = false;
  bool use_env = false;
  bool underscore_local_rank = false;
  bool virtual_local_rank = false;
  std::optional<NumaBinding> numa_binding;
  DryRun dry_run = DryRun::kNo;

  std::string logs_specs = "default";
  bool preflight = false;
  std::string preflight_command;
  bool follows_slurm = true;
  bool slurm_ranks = false;

  int max_requeues = 10;

  bool Has(std::string_view option) const;
  // Not so for one node without an endpoint or port, which is as if it were --standalone.
  bool has_static_rendezvous() const;
};

// Applies the command line and then, for what it leaves open, the environment and the job file.
Status ApplySettings(const CommandLine& line, const Environment& environment, Settings& settings);
Status ApplyOption(std::string_view name, const std::string& value, const std::string& source,
                   Settings& settings);

}  // namespace rankrun
