#include "supervisor/observe/memory/named_shared.h"

#include <algorithm>

namespace rankrun {

namespace {

constexpr size_t kMostRecent = 256;

}  // namespace

void NamedShared::Add(const OwnedObjects& objects) {
  sysv_sizes_.reset();
  for (const auto& [object, rank] : objects) {
    if (object.kind != kIpcSharedMemory && object.kind != kIpcSysvMemory) continue;
    Measure(segments_.try_emplace(object, Segment{rank}).first);
    recent_.push_back(object);
    if (recent_.size() > kMostRecent) recent_.pop_front();
  }
}

NamedShared::Segments::iterator NamedShared::Measure(Segments::iterator segment) {
  const IpcObject& object = segment->first;
  std::optional<Bytes> size = SizeIfPresent(object);
  if (size && object.kind == kIpcSysvMemory) {
    if (!sysv_sizes_) {
      sysv_sizes_.emplace();
      for (const SysvSegment& listed : ListSysvSegments())
        (*sysv_sizes_)[listed.id] = listed.resident;
    }
    size = (*sysv_sizes_)[static_cast<int>(object.inode)];
  }
  totals_[segment->second.rank] +=
      size.value_or(0) - std::exchange(segment->second.size, size.value_or(0));
  if (size) return std::next(segment);
  if (next_ == segment) ++next_;
  return segments_.erase(segment);
}

void NamedShared::Measure(Duration most) {
  if (is_fresh()) return;
  const Instant began = Clock::now();
  sysv_sizes_.reset();
  if (segments_.size() > kMostRecent) {
    for (const IpcObject& object : recent_) {
      if (const auto segment = segments_.find(object); segment != segments_.end()) Measure(segment);
    }
  }
  // A few are always measured whole, however busy the machine is.
  for (size_t done = 0; unchecked_ > 0 && !segments_.empty(); --unchecked_) {
    if (++done > kMostRecent && Clock::now() - began > most) return;
    next_ = Measure(next_ == segments_.end() ? segments_.begin() : next_);
  }
  unchecked_ = 0;
}

Bytes NamedShared::Unmeasured(Bytes machine_shared) {
  Bytes elsewhere = machine_shared;
  for (const auto& [rank, total] : totals_) elsewhere -= total;
  least_elsewhere_ = is_fresh() ? elsewhere : std::min(least_elsewhere_, elsewhere);
  return elsewhere - least_elsewhere_;
}

}  // namespace rankrun
