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
)";

constexpr const char* kFooter = R"(
Flags take - or _ between words. Each can also be set as RANKRUN_NAME, and torchrun's as PET_NAME.
A duration is in seconds unless it has a unit (500ms, 10min).

Exit status: the failed rank's own; 128+N for signal N; 2 for bad usage; 125 if rankrun failed;
126 or 127 if the program cannot be run.

Example: rankrun --nproc-per-node gpu --max-restarts 3 train.py --lr 3e-4
)";

// CLI11's own layout differs from version to version, so this one is spelled out.
class Layout : public CLI::Formatter {
 public:
  std::string make_help(const CLI::App* app, std::string /*name*/,
                        CLI::AppFormatMode mode) const override {
    return kUsage + make_groups(app, mode) + kFooter;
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
};

}  // namespace

std::string HelpText(Mode mode) {
  CLI::App app;
  app.set_help_flag();
  app.formatter(std::make_shared<Layout>());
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

}  // namespace rankrun
