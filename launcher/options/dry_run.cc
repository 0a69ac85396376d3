#include "launcher/options/dry_run.h"

#include <algorithm>

#include "base/text.h"
#include "supervisor/keeper/rank_command.h"

namespace rankrun {
namespace {

constexpr std::string_view kSeatVariables[] = {"RANK",       "ROLE_RANK",       "GROUP_RANK",
                                               "WORLD_SIZE", "ROLE_WORLD_SIZE", "GROUP_WORLD_SIZE"};

std::string Shown(std::string_view word) { return Printable(ShellQuoted(word)); }

std::string DescribeSettings(const Settings& settings, const ResolvedJob& job) {
  std::vector<Given> rows = settings.given;
  for (Given& row : rows) row.name = "--" + row.name;
  rows.insert(rows.end(), job.derived.begin(), job.derived.end());
  const auto add_default = [&](const std::string& flag, const std::string& value) {
    if (std::ranges::count(rows, flag, &Given::name) == 0) rows.push_back({flag, value, "default"});
  };
  const Rules& rules = job.spec.rules;
  if (job.spec.has_ranks()) add_default("--nproc-per-node", std::to_string(job.spec.ranks));
  add_default("--max-restarts", std::to_string(rules.max_restarts));
  add_default("--shutdown-timeout", fmt::format("{}s", ToSeconds(rules.shutdown_timeout)));
  add_default("--linger", fmt::format("{}s", ToSeconds(rules.linger)));

  std::string text = "settings (all others are at their defaults)\n";
  for (const Given& row : rows) {
    text += fmt::format("  {:<22} {:<24} # {}\n", row.name, Shown(row.value), row.source);
  }
  return text;
}

std::string DescribeRank(const JobSpec& spec, int rank) {
  const std::string logs = spec.logs.folder.value_or("<temporary folder>");
  const Result<RankCommand> command = MakeRankCommand(
      spec,
      {.local_rank = rank,
       .placement = PlacementAlone(spec.ranks),
       .max_restarts = spec.rules.max_restarts,
       .store_address = spec.store.host.empty() ? "<node 0>" : spec.store.host,
       .store_port = spec.store.port == 0 ? "<a free port>" : std::to_string(spec.store.port),
       .error_file = spec.logs.disabled ? ""
                                        : fmt::format("{}/{}_<random>/attempt_0/{}/error.json",
                                                      logs, spec.run_id, rank)});
  std::string text = spec.has_ranks()
                         ? fmt::format("\n{}rank {}\n", spec.is_alone() ? "" : "local ", rank)
                         : "\ncommand\n";
  if (!command) return fmt::format("{}  {}\n", text, command.error().message);
  std::vector<std::string> words;
  for (const std::string& word : command->argv) words.push_back(Shown(word));
  text += fmt::format("  {}\n", Join(words, " "));
  words.clear();
  for (const std::string& word : spec.resume_arguments) words.push_back(Shown(word));
  if (!words.empty()) text += fmt::format("  # and once there is a save: {}\n", Join(words, " "));
  if (!command->cpus.empty()) text += fmt::format("  # on CPUs {}\n", FormatRanges(command->cpus));
  // Inherited variables stay unprinted: they may hold secrets.
  const Environment inherited = CurrentEnvironment();
  for (const auto& [name, value] : command->environment) {
    if (name == "RANKRUN_TOKEN") continue;
    if (!spec.is_alone() && std::ranges::count(kSeatVariables, name) > 0) {
      text += fmt::format("  {}=<once the nodes have met>\n", name);
    } else if (Lookup(inherited, name) != value) {
      text += fmt::format("  {}={}\n", name, Shown(value));
    }
  }
  return text;
}

}  // namespace

std::string DescribeDryRun(const Settings& settings, const ResolvedJob& job) {
  std::string text = DescribeSettings(settings, job);
  for (int rank = 0; rank < job.spec.ranks; ++rank) text += DescribeRank(job.spec, rank);
  return text;
}

}  // namespace rankrun
