#include "supervisor/ranks/blockage_watch.h"

#include <sys/statvfs.h>

#include "supervisor/policy/recovery.h"

namespace rankrun {

BlockageWatch::BlockageWatch(EventLoop& loop, Blockage blockage, std::string own_disk,
                             GpuPoller& gpus, std::function<void()> on_clear)
    : blockage_(std::move(blockage)),
      gpus_(gpus),
      on_clear_(std::move(on_clear)),
      background_(loop),
      look_(loop, [this] { Look(); }) {
  if (blockage_.disk == "." && !own_disk.empty()) blockage_.disk = std::move(own_disk);
  look_.SetAfter(0s);
}

void BlockageWatch::Look() {
  if (blockage_.disk.empty()) {
    return gpus_.SampleNow(
        [this, life = std::weak_ptr(life_)](const DriverSample& /*with_those_gone*/) {
          if (!life.expired()) Judge(HeldByOthers(blockage_, gpus_.latest()));
        });
  }
  const auto measure = [path = blockage_.disk]() -> Bytes {
    struct statvfs disk {};
    const bool has_inodes =
        statvfs(path.c_str(), &disk) == 0 && (disk.f_files == 0 || disk.f_favail > 0);
    return has_inodes ? static_cast<Bytes>(disk.f_bavail * disk.f_frsize) : 0;
  };
  background_.Run<Bytes>(kLongestBlockage, measure,
                         [this](const std::optional<Bytes>& free) { Judge(free); });
}

void BlockageWatch::Judge(std::optional<Bytes> reading) {
  if (!first_reading_) first_reading_ = reading;
  reading&& HasCleared(blockage_, *first_reading_, *reading) ? on_clear_() : look_.SetAfter(1s);
}

}  // namespace rankrun
