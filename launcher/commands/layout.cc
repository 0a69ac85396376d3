#include "launcher/commands/layout.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"
#include "host/environment.h"

namespace rankrun {

std::string FormatTable(const std::vector<std::vector<std::string>>& rows) {
  std::vector<size_t> widths(rows.at(0).size());
  for (auto row = rows.begin() + 1; row != rows.end(); ++row) {
    for (size_t at = 0; at < widths.size(); ++at)
      widths[at] = std::max(widths[at], row->at(at).size());
  }
  std::string text;
  for (const std::vector<std::string>& row : rows) {
    std::string line;
    for (size_t at = 0; at < widths.size(); ++at) {
      if (widths[at] > 0)
        line += fmt::format("{:<{}}  ", row[at].empty() ? "-" : row[at],
                            std::max(widths[at], rows[0][at].size()));
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

std::string ShortFolder(const std::string& folder) {
  const std::string home = Lookup(CurrentEnvironment(), "HOME").value_or("");
  return home.size() > 1 && (folder + "/").starts_with(home + "/")
             ? "~" + folder.substr(home.size())
             : folder;
}

std::string DescribePlace(const std::string& folder, const std::string& gpus) {
  std::vector<std::string> parts;
  if (!folder.empty()) parts.push_back("in " + ShortFolder(folder));
  if (!gpus.empty()) parts.push_back((ToNumber<int>(gpus) ? "on GPU " : "on GPUs ") + gpus);
  return Printable(Join(parts, ", "));
}

}  // namespace rankrun
