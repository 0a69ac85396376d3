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
  rankrun clean [--dry-run] [--json]    clean up after dead runs; see rankrun clean --help
)";

constexpr const char* kFooter = R"(
Flags take - or _ between words. Each can also be set as RANKRUN_NAME, and torchrun's as PET_NAME.
A duration is in seconds unless it has a unit (500ms, 10min). Sizes are binary (512M, 1.5G).

Exit status: the failed rank's own; 128+N for signal N; 2 for bad usage; 125 if rankrun failed;
126 or 127 if the program cannot be run; 137 if a memory budget or the node guard ended the job.

Example: rankrun --nproc-per-node gpu --max-restarts 3 train.py --lr 3e-4
)";

constexpr const char* kCleanUsage = R"(Usage: rankrun clean [FLAGS]

Ends the processes and removes the shared memory of your runs whose launcher was killed. It also
lists GPU holders and /dev/shm files that other launchers left, and asks before it removes those.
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
  app.formatter(std::make_shared<Layout>(kUsage, kFooter));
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

Result<CleanOptions> ParseCleanOptions(const std::vector<std::string>& arguments) {
  CleanOptions options;
  CLI::App app;
  app.formatter(std::make_shared<Layout>(kCleanUsage, ""));
  app.allow_extras();
  app.add_flag("--dry-run,--dry_run", options.dry_run, "Show what would be done, and do nothing");
  app.add_flag("--json", options.json, "Print JSON, and ask nothing");
  app.add_flag("-y,--yes", options.yes, "Also remove what other launchers left, without asking");
  app.add_option("--keep-shm,--keep_shm", options.keep_patterns,
                 "Shared memory and semaphores to leave")
      ->option_text("GLOB");
  app.add_option_function<std::string>(
         "--uid", [&](const std::string& uid) { options.uid = uid; },
         "As root, clean for this user (default: SLURM_JOB_UID)")
      ->option_text("UID");
  try {
    app.parse(std::vector<std::string>(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::CallForHelp&) {
    options.help = app.help();
  } catch (const CLI::ParseError& error) {
    return Fail("clean: {}; see rankrun clean --help", Printable(error.what()));
  }
  if (app.remaining().empty()) return options;
  std::vector<std::string> flags;
  for (const CLI::Option* option : app.get_options())
    flags.push_back("--" + option->get_lnames().front());
  const std::string extra = app.remaining().front();
  const std::optional<std::string> close = ClosestMatch(extra, flags);
  return Fail("clean does not take {}; {}", Quoted(extra),
              close ? fmt::format("did you mean {}?", *close) : "see rankrun clean --help");
}

}  // namespace rankrun
