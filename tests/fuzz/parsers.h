#pragma once

#include <string_view>

namespace rankrun {

// Gives the bytes to the parser that the first of them chooses: 'a' for the first in parsers.cc's
// table, and so on. It must neither crash nor hang.
void FeedParser(std::string_view bytes);

}  // namespace rankrun
