#include "launcher/job_file/job_file.h"

#include <fcntl.h>

#include <algorithm>

#include "base/fd.h"
#include "base/text.h"
#include "launcher/job_file/yaml.h"
#include "launcher/options/unattended.h"

namespace rankrun {
namespace {

using Kind = YamlNode::Kind;

std::string CanonicalKey(std::string_view written) {
  std::string key = ReplaceAll(ToLower(Trim(written)), "_", "-");
  if (key.starts_with("--")) key.erase(0, 2);
  return key == "arguments"     ? "args"
         : key == "environment" ? "env"
         : key == "nproc"       ? "nproc-per-node"
                                : key;
}

std::string WithHome(const std::string& path) {
  const std::optional<std::string> home = LookupNonEmpty(CurrentEnvironment(), "HOME");
  return home && path.starts_with("~/") ? *home + path.substr(1) : path;
}

// Text that is pasted from a web page has them, and they look like the spaces that YAML wants.
std::string NoBreakSpaceNear(int line, std::string_view bytes) {
  const std::vector<std::string_view> lines = Split(bytes, '\n');
  for (const int near : {line, line - 1, line + 1}) {
    if (near < 1 || near > std::ssize(lines)) continue;
    const std::string_view text = lines[near - 1].substr(0, lines[near - 1].find('#'));
    if (Contains(text, kNoBreakSpace) || Contains(text, {"\0\xa0\0", 3}))
      return fmt::format("; line {} has a no-break space (U+00A0), so retype its spaces", near);
  }
  return {};
}

class Reader {
 public:
  Reader(std::string path, std::string_view bytes, Mode mode)
      : path_(std::move(path)), bytes_(bytes), mode_(mode) {}

  Result<JobFile> Read(const YamlNode& root) {
    if (root.kind == Kind::kNull) return Fail("{} is empty; write settings as `key: value`", path_);
    if (root.kind != Kind::kMap)
      return At(root, "a job file is lines of `key: value`, with a space after the colon");
    // A later format may have keys that this one does not know, so its version is looked at first.
    for (const bool wants_version : {true, false}) {
      RANKRUN_TRY(
          ForEach(root, CanonicalKey,
                  [&](const std::string& key, const YamlNode& place, const YamlNode& value) {
                    return (key == "version") == wants_version ? ReadEntry(key, place, value) : kOk;
                  }));
    }
    if (!script_ && !arguments_.empty())
      return Fail("{} has args but no script; add `script: train.py`", path_);
    if (script_) file_.command = {WithHome(*script_)};
    file_.command.insert(file_.command.end(), arguments_.begin(), arguments_.end());
    return file_;
  }

 private:
  Error At(const YamlNode& node, const std::string& message) const {
    return Fail("{}:{}: {}{}", path_, node.line, message, NoBreakSpaceNear(node.line, bytes_));
  }

  Status ForEach(const YamlNode& map, const auto& canonical, const auto& visit) const {
    std::map<std::string, int> first_lines;
    for (size_t at = 0; at + 1 < map.items.size(); at += 2) {
      const YamlNode& place = map.items[at];
      if (place.kind != Kind::kText) return At(place, "a key must be a word; put it in quotes");
      const std::string key(canonical(place.text));
      if (const auto [first, is_new] = first_lines.emplace(key, place.line); !is_new) {
        return At(place, fmt::format("{} is already set in line {}; keep one of them", Quoted(key),
                                     first->second));
      }
      RANKRUN_TRY(visit(key, place, map.items[at + 1]));
    }
    return kOk;
  }

  Result<std::string> TextOf(const YamlNode& value, const YamlNode& place) const {
    const std::string name = Printable(place.text);
    if (value.kind == Kind::kNull) {
      return At(
          place,
          name + " lacks a value; give one, remove it, or put null in quotes to mean the word");
    }
    if (value.kind != Kind::kText) {
      return At(value,
                fmt::format("{} takes one value here, not a {}; put it in quotes if it is text",
                            name, value.kind == Kind::kList ? "list" : "map"));
    }
    if (value.text.find('\0') != std::string::npos || ToValidUtf8(value.text) != value.text) {
      return At(value, name + " has bytes that are not text; save the file as UTF-8");
    }
    return value.text;
  }

  Status ReadEntry(const std::string& key, const YamlNode& place, const YamlNode& value) {
    if (key == "version") {
      RANKRUN_ASSIGN(const std::string version, TextOf(value, place));
      if (ToDecimal(Trim(version)) == kJobFileVersion) return kOk;
      return At(place, fmt::format("this rankrun reads version {} of job files, not {}; upgrade it",
                                   kJobFileVersion, Quoted(version)));
    }
    if (key == "script") {
      RANKRUN_ASSIGN(script_, TextOf(value, place));
      return kOk;
    }
    if (key == "args") return ReadArguments(place, value);
    if (key == "env") return ReadEnvironment(place, value);
    if (key == "$schema" || key.starts_with("x-")) return kOk;

    std::vector<std::string> known = {"version", "script", "args", "env"};
    for (const Option& option : AllOptions()) {
      if (option.Has(Option::kNotInFiles)) continue;
      if (option.name == key) return ReadOption(option, place, value);
      known.emplace_back(option.name);
    }
    const std::optional<std::string> close = ClosestMatch(key, known);
    return At(place, fmt::format(
                         "there is no key {}; {}", Quoted(place.text),
                         close ? fmt::format("did you mean {}?", *close)
                               : "keys are the flags of rankrun --help, and script, args and env"));
  }

  Status ReadArguments(const YamlNode& place, const YamlNode& value) {
    if (value.kind == Kind::kText || value.kind == Kind::kMap) {
      return At(place, "args takes a list, with one word in each item; write it like [--lr, 3e-4]");
    }
    for (const YamlNode& item : value.items) {
      RANKRUN_ASSIGN(arguments_.emplace_back(), TextOf(item, place));
    }
    return kOk;
  }

  Status ReadEnvironment(const YamlNode& place, const YamlNode& value) {
    if (value.kind == Kind::kText || value.kind == Kind::kList) {
      return At(place, "env takes a map; write indented lines of `NAME: value`");
    }
    return ForEach(
        value, Trim,
        [&](const std::string& name, const YamlNode& key, const YamlNode& text) -> Status {
          if (name.empty() ||
              name.find_first_of(std::string_view("= \0", 3)) != std::string::npos) {
            return At(key, Quoted(name) + " is not a variable's name; write `NAME: value`");
          }
          RANKRUN_ASSIGN(file_.environment[name], TextOf(text, key));
          return kOk;
        });
  }

  Status ReadOption(const Option& option, const YamlNode& place, const YamlNode& value) {
    if (!option.AppliesTo(mode_))
      return At(place, fmt::format("{} {}", option.name, option.WhyNotHere()));
    std::vector<std::string> parts;
    if (value.kind == Kind::kList && option.Has(Option::kList)) {
      for (const YamlNode& item : value.items) {
        RANKRUN_ASSIGN(const std::string text, TextOf(item, place));
        parts.push_back(ReplaceAll(text, ",", ",,"));
      }
      if (parts.empty()) return kOk;
    } else if (value.kind == Kind::kMap && option.Has(Option::kMap)) {
      const char* separator = Contains(option.value_name, "=") ? "=" : ":";
      RANKRUN_TRY(ForEach(
          value, Trim,
          [&](const std::string& key, const YamlNode& inner, const YamlNode& item) -> Status {
            RANKRUN_ASSIGN(const std::string text, TextOf(item, inner));
            parts.push_back(key == "default" ? text : key + separator + text);
            return kOk;
          }));
      if (parts.empty()) return kOk;
    } else {
      RANKRUN_ASSIGN(const std::string text, TextOf(value, place));
      parts = {option.value_name == "FILE" || option.value_name == "FOLDER" ? WithHome(text)
                                                                            : text};
    }
    file_.settings.push_back(
        {std::string(option.name), Join(parts, ","), fmt::format("{}:{}", path_, place.line)});
    return kOk;
  }

  std::string path_;
  std::string_view bytes_;
  Mode mode_;
  JobFile file_;
  std::optional<std::string> script_;
  std::vector<std::string> arguments_;
};

}  // namespace

Result<JobFile> LoadJobFile(const std::string& path, Mode mode) {
  const std::string shown = Printable(path);
  // Not ReadFile: `--config <(generator)` is to be waited for.
  const Result<Fd> file = Open(path, O_RDONLY);
  const Result<std::string> bytes = file ? ReadAll(file->get(), kLargestYaml + 1) : file.error();
  if (!bytes)
    return Fail("--config: cannot read {}: {}", Quoted(path), std::strerror(bytes.error().number));
  if (bytes->size() > kLargestYaml)
    return Fail("{} is over the 1 MiB that a job file may have; is it the right file?", shown);
  const Result<YamlNode> root = ParseYaml(*bytes);
  if (root) return Reader(shown, *bytes, mode).Read(*root);
  const auto& [message, line] = root.error();
  return Fail("{}:{}: {}{}", shown, line, message, NoBreakSpaceNear(line, *bytes));
}

Result<std::string> FormatJobFile(const Settings& settings) {
  std::string text = fmt::format("version: {}\n", kJobFileVersion);
  std::vector<std::string> all_values = settings.command;
  for (const Option& option : AllOptions()) {
    std::vector<std::string> values;
    for (const Given& given : settings.given) {
      if (given.name == option.name && given.source != kFromSlurm &&
          given.source != kFromUnattended)
        values.push_back(given.value);
    }
    if (values.empty() || option.Has(Option::kNotInFiles) || option.name == "dry-run") continue;
    const std::string value = option.is_switch()
                                  ? (ParseSwitch(values[0]).value_or(false) ? "true" : "false")
                                  : Join(values, ",");
    text += fmt::format("{}: {}\n", option.name, YamlScalar(all_values.emplace_back(value)));
  }
  text += fmt::format("script: {}\n", YamlScalar(settings.command.at(0)));
  if (settings.command.size() > 1) text += "args:\n";
  for (size_t at = 1; at < settings.command.size(); ++at)
    text += fmt::format("  - {}\n", YamlScalar(settings.command[at]));
  Environment variables = settings.variables_of_file;
  variables.erase("RANKRUN_TOKEN");
  if (!variables.empty()) text += "env:\n";
  for (const auto& [name, value] : variables)
    text += fmt::format("  {}: {}\n", YamlScalar(name), YamlScalar(value));
  for (const std::string& value : all_values) {
    if (ToValidUtf8(value) != value)
      return Fail("{} is not UTF-8, so no job file can hold it; use plain --dry-run",
                  Quoted(value));
  }
  return text;
}

}  // namespace rankrun
