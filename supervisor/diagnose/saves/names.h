#pragma once

// What a path under --checkpoint-dir tells by itself.

#include <cstdint>
#include <string>
#include <vector>

namespace rankrun {

// With its final slash; empty for a file at the top.
std::string FolderOf(const std::string& path);
std::string LastPartOf(const std::string& path);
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
// Of a file that no run has been seen to write.
bool SoundsLikeWeights(const std::string& path);
// As ckpt.pt and epoch_3.pth are, and step3_optimizer.pt is not.
bool IsWholeByItself(const std::string& path);
bool IsShard(const std::string& path);
// The best model so far, or an optimizer's state: a script resumes from neither alone.
bool IsSideFile(const std::string& path);
// As those of save_pretrained and torch.distributed.checkpoint are.
bool IsLoadedByFolder(const std::string& path);
// As checkpoint-500 and epoch=1-step=9.ckpt are.
bool IsNamedAfterStep(const std::string& name);

}  // namespace rankrun
