#include <gmock/gmock.h>

#include "supervisor/diagnose/saves/clashes.h"

namespace rankrun {
namespace {

TEST(ClashWatch, OnlyRanksThatWriteOneFileAtOnceClash) {
  using enum FileEvent::Kind;
  // Each step is the pid that opens the file, or minus the one that closes it.
  const std::tuple<const char*, std::vector<int>, Bytes, bool> kCases[] = {
      {"last.pt", {10, 11, -10, -11}, kMiB, true},  {"last.pt", {10, -10, 11, -11}, kMiB, false},
      {"last.pt", {10, 99, -10, -99}, kMiB, false}, {"train.log", {10, 11, -10, -11}, kMiB, false},
      {"runs.db", {10, 11, -10, -11}, kMiB, false}, {"guard", {10, 11, -10, -11}, 0, false}};
  for (const auto& [path, steps, size, clashes] : kCases) {
    const NodeSnapshot node{.rows = {{{.rank = 0, .pid = 10}}, {{.rank = 1, .pid = 11}}},
                            .slots = 2};
    ClashWatch watch;
    for (const int pid : steps)
      watch.Add({.kind = pid > 0 ? kOpened : kClosed,
                 .path = pid > 0 ? path : "",
                 .size = size,
                 .pid = std::abs(pid),
                 .inode = 5,
                 .truncates = !std::string_view(path).ends_with(".db")});
    const std::optional<SharedWrite> clash = watch.Next(node, "out");
    EXPECT_EQ(clash ? clash->path : "", clashes ? "out/last.pt" : "") << path;
  }
}

}  // namespace
}  // namespace rankrun
