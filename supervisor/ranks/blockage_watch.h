#pragma once

#include "base/background.h"
#include "supervisor/model/recovery.h"
#include "supervisor/observe/gpu_poller.h"

namespace rankrun {

// Looks each second whether a full disk has room again, or others have let go of a GPU.
class BlockageWatch {
 public:
  BlockageWatch(EventLoop& loop, Blockage blockage, std::string own_disk, GpuPoller& gpus,
                std::function<void()> on_clear);

 private:
  void Look();
  void Judge(std::optional<Bytes> reading);

  Blockage blockage_;
  GpuPoller& gpus_;
  std::function<void()> on_clear_;
  std::optional<Bytes> first_reading_;
  Background background_;
  Timer look_;
  std::shared_ptr<int> life_ = std::make_shared<int>();  // which the poller's answer may outlast
};

}  // namespace rankrun
