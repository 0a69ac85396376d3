#include "base/macros.h"

#include <cctype>

namespace rankrun {

namespace {

// The length of the reference to `name` that starts `text`, which follows a $; or 0.
size_t MacroLength(std::string_view text, const std::string& name) {
  if (text.starts_with("{" + name + "}")) return name.size() + 2;
  if (!text.starts_with(name)) return 0;
  const char next = text.size() > name.size() ? text[name.size()] : ' ';
  return std::isalnum(static_cast<unsigned char>(next)) != 0 || next == '_' ? 0 : name.size();
}

}  // namespace

std::string ExpandMacros(std::string_view text, const std::map<std::string, std::string>& values) {
  std::string expanded;
  for (size_t dollar = text.find('$'); dollar != std::string_view::npos; dollar = text.find('$')) {
    expanded += text.substr(0, dollar);
    text.remove_prefix(dollar + 1);
    std::string_view replacement = "$";
    for (const auto& [name, value] : values) {
      if (text.starts_with('$') && MacroLength(text.substr(1), name) > 0) {
        text.remove_prefix(1);
        break;
      }
      if (const size_t length = MacroLength(text, name); length > 0) {
        replacement = value;
        text.remove_prefix(length);
        break;
      }
    }
    expanded += replacement;
  }
  return expanded.append(text);
}

}  // namespace rankrun
