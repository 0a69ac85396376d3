#include "supervisor/diagnose/saves/clashes.h"

#include "supervisor/diagnose/saves/names.h"

namespace rankrun {

void ClashWatch::Add(const FileEvent& event) {
  constexpr size_t kMostOpenFiles = 4096;
  // Writers that keep what is there, as a database's do, expect each other.
  if (event.kind == FileEvent::Kind::kOpened && event.truncates && !IsLog(event.path) &&
      open_.size() < kMostOpenFiles) {
    OpenFile& file = open_[event.inode];
    if (file.path != event.path) file = {event.path};
    file.writers.insert(event.pid);
    if (file.writers.size() > 1) file.have_met = file.writers;
  }
  const auto file = open_.find(event.inode);
  if (event.kind != FileEvent::Kind::kClosed || file == open_.end()) return;
  // An empty one is a lock.
  if (event.size > 0 && !file->second.have_met.empty()) written_ = file->second;
  file->second.writers.erase(event.pid);
  if (file->second.writers.empty()) open_.erase(file);
}

std::optional<SharedWrite> ClashWatch::Next(const NodeSnapshot& node, const std::string& folder) {
  if (node.NewsOf<news::AttemptBegan>()) open_.clear();
  const std::optional<OpenFile> file = std::exchange(written_, std::nullopt);
  if (!file || found_) return std::nullopt;
  SharedWrite clash{SaveNews{folder}.PathOf(file->path)};
  for (const Rank& rank : node.ranks()) {
    const PythonProcess* python = node.Python(rank.python);
    if (file->have_met.contains(python != nullptr ? python->pid : rank.id.pid))
      clash.ranks.insert(rank.id.rank);
  }
  return clash.ranks.size() > 1 ? (found_ = clash) : std::nullopt;
}

}  // namespace rankrun
