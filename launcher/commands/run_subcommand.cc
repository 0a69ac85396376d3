#include <CLI/CLI.hpp>

#include "base/text.h"
#include "launcher/commands/subcommand.h"
#include "launcher/options/help.h"

namespace rankrun {

namespace {

std::string HelpOf(const Subcommand& subcommand) {
  std::string text = fmt::format("Usage: rankrun {} {}\n\n{}\n\nOptions:\n", subcommand.name,
                                 subcommand.synopsis, subcommand.description);
  text += HelpLine('h', "--help", "", "Print this help message and exit");
  for (const SubcommandFlag& flag : subcommand.flags)
    text += HelpLine(flag.letter, "--" + flag.name, flag.value_name, flag.help);
  return text;
}

}  // namespace

Result<int> RunSubcommand(const Subcommand& subcommand, const std::vector<std::string>& words) {
  const std::string& name = subcommand.name;
  Arguments arguments;
  CLI::App app;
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
    return Print(HelpOf(subcommand));
  } catch (const CLI::ParseError& error) {
    return Fail("{0}: {1}; see rankrun {0} --help", name, Printable(error.what()));
  }
  for (const std::string& word : app.remaining()) {
    if ((word == "-" || !word.starts_with('-')) &&
        arguments.operands.size() < subcommand.most_operands) {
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
