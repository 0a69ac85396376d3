#pragma once

// What a path under --checkpoint-dir tells by itself.

#include <cstdint>
#include <string>
#include <vector>

namespace rankrun {

// With its final slash; empty for a file at the top.
std::string FolderOf(const std::string& path);
// A file's part in every save: "step_100/rank3.pt" is "step_#/rank#.pt".
std::string RoleOf(const std::string& path);
std::vector<int64_t> NumbersIn(const std::string& path);
// Whether `path` is `other`, or lies below it.
bool IsWithin(const std::string& path, const std::string& other);
// As shard_3.pt is to shard_2.pt.
bool IsNextShard(const std::string& path, const std::string& other);

// No part of a save.
bool IsLog(const std::string& path);
// It may be a part of a save, but PyTorch does not keep weights in it.
bool IsTextOrTable(const std::string& path);
bool SoundsUnfinished(const std::string& path);
bool SoundsLikeCheckpoint(const std::string& path);

}  // namespace rankrun
