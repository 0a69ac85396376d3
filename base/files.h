#pragma once

#include <sys/types.h>

#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"

namespace rankrun {

inline constexpr size_t kDefaultReadLimit = 1 << 20;

// Reads at most `limit` bytes. A FIFO in the file's place does not block.
Result<std::string> ReadFile(const std::string& path, size_t limit = kDefaultReadLimit);
// The last `limit` bytes of a regular file.
Result<std::string> ReadFileTail(const std::string& path, size_t limit);
// Writes to a file that exists, such as a control file in /proc or /sys.
Status WriteExistingFile(const std::string& path, std::string_view text);
// Readers see the old content or the new, never a part. A device or FIFO is written in place.
Status WriteFileAtomically(const std::string& path, std::string_view text, mode_t mode = 0666);

// Names in a folder, in no order; none if it cannot be read.
std::vector<std::string> ListFolder(const std::string& path);
Status MakeFolders(const std::string& path, mode_t mode = 0777);
// Removes a file or a whole folder. Follows no symlink and enters no other file system.
bool RemoveTree(const std::string& path);
bool RemoveTreeAt(int parent_fd, const std::string& name);

bool Exists(const std::string& path);
bool IsFolder(const std::string& path);
Result<std::string> ReadLink(const std::string& path);
std::string AbsolutePath(const std::string& path);
std::string ParentOf(std::string_view path);
std::string BaseName(std::string_view path);

}  // namespace rankrun
