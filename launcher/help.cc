#include "launcher/help.h"

#include <CLI/CLI.hpp>

#include <memory>

#include "base/text.h"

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

constexpr const char* kFooter = R"(
Flags take - or _ between words. Each can also be set as RANKRUN_NAME, and torchrun's as PET_NAME.
A duration is in seconds unless it has a unit (500ms, 10min). Sizes are binary (512M, 1.5G).

Exit status: the failed rank's own; 128+N for signal N; 2 for bad usage; 124 for a hang; 125 if
rankrun failed; 126 or 127 if the program cannot be run; 137 for a memory budget or the node guard.

Example: rankrun --nproc-per-node gpu --max-restarts 3 train.py --lr 3e-4
)";

// CLI11's own layout differs from version to version, so this one is spelled out.
class Layout : public CLI::Formatter {
 public:
  Layout(std::string head, std::string foot) : head_(std::move(head)), foot_(std::move(foot)) {}

  std::string make_help(const CLI::App* app, std::string /*name*/,
                        CLI::AppFormatMode mode) const override {
    return head_ + make_groups(app, mode) + foot_;
  }

  std::string make_option(const CLI::Option* option, bool /*positional*/) const override {
    std::string line = "  ";
    for (const std::string& letter : option->get_snames()) line += "-" + letter + ", ";
    line += "--" + option->get_lnames().front() + " " + option->get_option_text();
    std::string text;
    const auto break_line = [&] {
      text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
      line.clear();
    };
    if (line.size() >= kFlagColumn) break_line();
    for (const std::string_view word : Words(option->get_description())) {
      if (line.size() + word.size() > kWidth) break_line();
      line.resize(std::max(line.size(), kFlagColumn), ' ');
      line.append(word).push_back(' ');
    }
    break_line();
    return text;
  }

 private:
  std::string head_;
  std::string foot_;
};

}  // namespace

std::string HelpText(Mode mode) {
  CLI::App app;
  app.set_help_flag();
  std::string usage = kUsage;
  for (const Subcommand& subcommand : AllSubcommands()) {
    usage += fmt::format("  rankrun {:<30}{}\n", subcommand.name + " " + subcommand.synopsis,
                         subcommand.summary);
  }
  app.formatter(std::make_shared<Layout>(usage, kFooter));
  for (const Option& option : AllOptions()) {
    if (!option.AppliesTo(mode)) continue;
    const std::string letter = option.letter != 0 ? fmt::format("-{},", option.letter) : "";
    app.add_option(letter + option.flag())
        ->description(std::string(option.help))
        ->option_text(std::string(option.value_name))
        ->group(std::string(option.group));
  }
  return app.help();
}

Result<int> RunSubcommand(const Subcommand& subcommand, const std::vector<std::string>& words) {
  const std::string& name = subcommand.name;
  Arguments arguments;
  CLI::App app;
  app.formatter(std::make_shared<Layout>(fmt::format("Usage: rankrun {} {}\n\n{}\n", name,
                                                     subcommand.synopsis, subcommand.description),
                                         ""));
  app.allow_extras();
  std::vector<std::string> known;
  for (const SubcommandFlag& flag : subcommand.flags) {
    std::string names = known.emplace_back("--" + flag.name);
    if (Contains(flag.name, "-")) names += ",--" + ReplaceAll(flag.name, "-", "_");
    if (flag.letter != 0) names += fmt::format(",-{}", flag.letter);
    if (flag.value_name.empty()) {
      app.add_flag_callback(
          names, [&] { arguments.flags[flag.name] = {"1"}; }, flag.help);
    } else {
      app.add_option_function<std::vector<std::string>>(
             names, [&](const auto& values) { arguments.flags[flag.name] = values; }, flag.help)
          ->allow_extra_args(subcommand.most_operands == 0)
          ->option_text(flag.value_name);
    }
  }
  try {
    app.parse(std::vector<std::string>(words.rbegin(), words.rend()));
  } catch (const CLI::CallForHelp&) {
    return Print(app.help());
  } catch (const CLI::ParseError& error) {
    return Fail("{0}: {1}; see rankrun {0} --help", name, Printable(error.what()));
  }
  for (const std::string& word : app.remaining()) {
    if (!word.starts_with('-') && arguments.operands.size() < subcommand.most_operands) {
      arguments.operands.push_back(word);
      continue;
    }
    const std::optional<std::string> close = ClosestMatch(word, known);
    return Fail("{} does not take {}; {}", name, Quoted(word),
                close ? fmt::format("did you mean {}?", *close)
                      : fmt::format("see rankrun {} --help", name));
  }
  return subcommand.run(arguments);
}

}  // namespace rankrun
