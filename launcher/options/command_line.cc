#include "launcher/options/command_line.h"

#include <algorithm>
#include <optional>

#include "base/text.h"
#include "base/units.h"

namespace rankrun {
namespace {

// As for argparse, negative numbers and text with spaces are values although they start with -.
bool LooksLikeFlag(std::string_view word) {
  if (word.size() < 2 || word[0] != '-' || ToDecimal(word)) return false;
  return !Contains(word.substr(0, word.find('=')), " ");
}

Error UnknownFlag(std::string_view typed, Mode mode) {
  const std::string dashed = ToLower(ReplaceAll(typed, "_", "-"));
  std::vector<std::string> flags;
  std::vector<std::string> completions;
  for (const Option& option : AllOptions()) {
    if (!option.AppliesTo(mode)) continue;
    flags.push_back(option.flag());
    if (flags.back().starts_with(dashed)) completions.push_back(flags.back());
  }
  if (completions.size() > 1) {
    return Fail("{} is ambiguous; write one of {}", Quoted(typed), Join(completions, ", "));
  }
  if (const auto close = completions.empty() ? ClosestMatch(dashed, flags) : completions[0]) {
    return Fail("unknown option {}; did you mean {}?", Quoted(typed), *close);
  }
  return Fail(
      "unknown option {}; see rankrun --help, or put it after the script if it is the script's",
      Quoted(typed));
}

// Only torchrun's own spellings can be abbreviated, so no new option can break a command line.
Result<const Option*> FindLongOption(std::string_view typed, Mode mode) {
  if (typed == "--nproc") typed = "--nproc-per-node";
  std::vector<const Option*> abbreviated;
  for (const Option& option : AllOptions()) {
    for (const std::string& spelling : option.Spellings()) {
      if (spelling == typed) return &option;
      if (option.Has(Option::kTorchrun) &&
          option.AppliesTo(mode == Mode::kExec ? Mode::kRun : mode) &&
          spelling.starts_with(typed)) {
        abbreviated.push_back(&option);
      }
    }
  }
  if (abbreviated.size() == 1) return abbreviated[0];
  return UnknownFlag(typed, mode);
}

class Parser {
 public:
  explicit Parser(const std::vector<std::string>& arguments)
      : next_(arguments.begin()), end_(arguments.end()) {}

  Result<CommandLine> Parse() {
    if (next_ != end_ && (*next_ == "launch" || *next_ == "exec")) {
      line_.mode = *next_++ == "launch" ? Mode::kLaunch : Mode::kExec;
    }
    while (next_ != end_ && *next_ != "--" && LooksLikeFlag(*next_)) {
      const std::string_view word = *next_++;
      RANKRUN_TRY(word.starts_with("--") ? TakeLong(word) : TakeLetters(word));
    }
    const bool separated = next_ != end_ && *next_ == "--";
    line_.command.assign(next_ + (separated ? 1 : 0), end_);
    std::vector<std::string>& command = line_.command;
    if (!separated && line_.mode != Mode::kExec && command.size() > 1 && command[1] == "--") {
      command.erase(command.begin() + 1);
    }
    return line_;
  }

 private:
  Status TakeLong(std::string_view word) {
    const size_t equals = word.find('=');
    RANKRUN_ASSIGN(const Option* option, FindLongOption(word.substr(0, equals), line_.mode));
    if (equals == std::string_view::npos) return Add(*option, std::nullopt);
    if (option->is_switch() && !option->Has(Option::kMayHaveValue))
      return Fail("{0} takes no value; write just {0}", option->flag());
    return Add(*option, word.substr(equals + 1));
  }

  // -m, -t3, -t=3, -mr3.
  Status TakeLetters(std::string_view word) {
    if (const auto meant =
            FindLongOption("-" + std::string(word.substr(0, word.find('='))), line_.mode);
        meant && word.size() > 3) {
      return Fail("unknown option {}; did you mean {}?", Quoted(word), (*meant)->flag());
    }
    for (std::string_view rest = word.substr(1); !rest.empty();) {
      const auto option = std::ranges::find(AllOptions(), rest.front(), &Option::letter);
      if (option == AllOptions().end()) return UnknownFlag(word, line_.mode);
      rest.remove_prefix(1);
      if (!option->is_switch() && !rest.empty()) {
        return Add(*option, rest.substr(rest.starts_with('=') ? 1 : 0));
      }
      RANKRUN_TRY(Add(*option, std::nullopt));
    }
    return kOk;
  }

  Status Add(const Option& option, std::optional<std::string_view> value) {
    if (!option.AppliesTo(line_.mode)) {
      return Fail("{} {}", option.flag(), option.WhyNotHere());
    }
    if (option.is_switch() && !value) value = "1";
    if (!value && (next_ == end_ || (LooksLikeFlag(*next_) && !option.Has(Option::kTakesFlags)))) {
      return Fail("{} needs a value ({}); is a shell variable unset?", option.flag(),
                  option.value_name);
    }
    line_.flags.push_back({&option, value ? std::string(*value) : *next_++});
    return kOk;
  }

  std::vector<std::string>::const_iterator next_;
  std::vector<std::string>::const_iterator end_;
  CommandLine line_;
};

}  // namespace

const Flag* CommandLine::Find(std::string_view name) const {
  const auto found = std::find_if(flags.rbegin(), flags.rend(),
                                  [&](const Flag& flag) { return flag.option->name == name; });
  return found == flags.rend() ? nullptr : &*found;
}

Result<CommandLine> ParseCommandLine(const std::vector<std::string>& arguments) {
  return Parser(arguments).Parse();
}

}  // namespace rankrun
