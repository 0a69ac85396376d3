#pragma once

#include <optional>
#include <string>

namespace rankrun {

// "Xid 79 on GPU 3 of node7: it has fallen off the bus".
// Nothing for the one that every kill causes.
std::optional<std::string> DescribeXid(int xid, int gpu, const std::string& host);

}  // namespace rankrun
