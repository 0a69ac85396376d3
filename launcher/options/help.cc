#include "launcher/options/help.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "base/text.h"
#include "launcher/commands/subcommand.h"

namespace rankrun {
namespace {

constexpr size_t kFlagColumn = 32;
constexpr size_t kWidth = 100;

constexpr const char* kUsage = R"(Usage:
  rankrun [FLAGS] SCRIPT [ARGS]         run a PyTorch job, as torchrun does
  rankrun launch [FLAGS] SCRIPT [ARGS]  the same, as python -m torch.distributed.launch does
  rankrun exec [FLAGS] -- COMMAND       supervise one command that starts its own ranks
  rankrun slurm [SRUN FLAGS] -- ...     run it on the nodes of a Slurm job
)";

constexpr std::string_view kMostUsed[] = {
    "--nproc-per-node", "--nnodes",     "--max-restarts", "--max-rss", "--renew-loaders-at",
    "--checkpoint-dir", "--recycle-at", "--hang-timeout", "--preload", "--log-dir"};

constexpr const char* kFooter = R"(
Flags take - or _ between words. Each can also be set as RANKRUN_NAME, and torchrun's as PET_NAME.
A duration is in seconds unless it has a unit (500ms, 10min). Sizes are binary (512M, 1.5G).

Exit status: the failed rank's own; 128+N for signal N; 2 for bad usage; 124 for a hang; 125 if
rankrun failed; 126 or 127 if the program cannot be run; 137 for a memory budget or the node guard.
)";

}  // namespace

std::string HelpLine(char letter, std::string_view flag, std::string_view value_name,
                     std::string_view help) {
  std::string line =
      fmt::format("  {}{} {}", letter != 0 ? fmt::format("-{}, ", letter) : "", flag, value_name);
  std::string text;
  const auto break_line = [&] {
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
    line.clear();
  };
  if (line.size() >= kFlagColumn) break_line();
  for (const std::string_view word : Words(help)) {
    if (line.size() + word.size() > kWidth) break_line();
    line.resize(std::max(line.size(), kFlagColumn), ' ');
    line.append(word).push_back(' ');
  }
  break_line();
  return text;
}

std::string HelpText(Mode mode) {
  std::string text = kUsage;
  for (const Subcommand& subcommand : AllSubcommands())
    text += fmt::format("  rankrun {:<30}{}\n", subcommand.name + " " + subcommand.synopsis,
                        subcommand.summary);
  text += mode == Mode::kExec
              ? "\nExample: rankrun exec --max-restarts 3 -- accelerate launch train.py\n"
              : "\nExample: rankrun --nproc-per-node gpu --max-restarts 3 train.py --lr 3e-4\n";
  text += "\nThe flags that matter most:\n";
  for (const std::string_view flag : kMostUsed) {
    for (const Option& option : AllOptions()) {
      if (option.flag() == flag && option.AppliesTo(mode))
        text += HelpLine(option.letter, flag, option.value_name, option.help);
    }
  }
  std::string_view group;
  for (const Option& option : AllOptions()) {
    if (!option.AppliesTo(mode) || std::ranges::count(kMostUsed, option.flag()) > 0) continue;
    if (std::exchange(group, option.group) != option.group) text += fmt::format("\n{}:\n", group);
    text += HelpLine(option.letter, option.flag(), option.value_name, option.help);
  }
  return text + kFooter;
}

}  // namespace rankrun
