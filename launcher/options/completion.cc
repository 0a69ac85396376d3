#include "launcher/options/completion.h"

#include "base/text.h"
#include "launcher/commands/subcommand.h"
#include "launcher/options/options.h"
#include "launcher/options/values.h"

namespace rankrun {
namespace {

std::string ForBash() {
  std::string flags;
  std::string cases;
  for (const Option& option : AllOptions()) {
    flags += option.flag() + " ";
    if (option.Choices().empty()) continue;
    cases += fmt::format("    {}) words='{}' ;;\n", Join(option.Spellings(), " | "),
                         Join(option.Choices(), " "));
  }
  return fmt::format(R"sh(_rankrun() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} words=
  case ${{COMP_WORDS[COMP_CWORD - 1]}} in
{}  esac
  [[ $word == -* ]] && words='{}'
  mapfile -t COMPREPLY < <(
    compgen -W "$words" -- "$word"
    ((COMP_CWORD == 1)) && compgen -W '{}' -- "$word" && compgen -f -- "$word"
  )
}}
complete -o default -F _rankrun rankrun
)sh",
                     cases, Trim(flags), Join(SubcommandNames(), " "));
}

std::string ForZsh() {
  std::string script = "#compdef rankrun\n_arguments -S \\\n";
  for (const Option& option : AllOptions()) {
    const std::string choices = Join(option.Choices(), " ");
    const std::string value =
        choices.empty() ? ":value:_files" : fmt::format(":value:({})", choices);
    script += fmt::format(
        "  {} \\\n",
        ShellQuoted(fmt::format("{}{}[{}]{}", option.flag(), option.is_switch() ? "" : "=",
                                option.help, option.is_switch() ? "" : value)));
  }
  return script + "  '*:script:_files'\n";
}

std::string ForTcsh() {
  std::vector<std::string> names;
  for (const Option& option : AllOptions()) names.emplace_back(option.name);
  return fmt::format("complete rankrun 'c/--/({})/' 'p/*/f/'\n", Join(names, " "));
}

}  // namespace

Result<std::string> CompletionScript(std::string_view shell) {
  const Result<std::string> name = ParseChoice(shell, {"bash", "zsh", "tcsh"});
  if (!name) return Fail("--print-completion: {}", name.error().message);
  return *name == "bash" ? ForBash() : *name == "zsh" ? ForZsh() : ForTcsh();
}

}  // namespace rankrun
