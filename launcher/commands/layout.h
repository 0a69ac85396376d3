#pragma once

// What several subcommands show alike.

#include <string>
#include <vector>

namespace rankrun {

// The first row has the titles. A column that is empty in all the others is left out.
std::string FormatTable(const std::vector<std::vector<std::string>>& rows);
// With ~ for the user's home.
std::string ShortFolder(const std::string& folder);
// "in ~/gpt, on GPUs 0-3". Either may be empty.
std::string DescribePlace(const std::string& folder, const std::string& gpus);

}  // namespace rankrun
