#pragma once

#include <optional>
#include <string>

#include "base/fd.h"
#include "host/environment.h"
#include "host/gpu/gpu.h"
#include "host/process/process.h"

namespace rankrun {

// A helper process that talks to the driver. It is a process rather than a thread because a
// thread stuck in the driver would keep the launcher from exiting.
class GpuProbe {
 public:
  static constexpr const char* kRole = "rr-gpu-probe";

  // With the job's variables, which decide what CUDA shows.
  static Result<GpuProbe> Start(const Environment& environment);
  // Whether this process started it as one. A name would not do: a new probe has yet to take it.
  // Like Start, only on the main thread.
  static bool IsProbe(pid_t pid);
  GpuProbe(GpuProbe&&) = default;
  ~GpuProbe();

  void Ask();
  // Readable when an answer has come. Take never waits.
  int fd() const { return socket_.get(); }
  std::optional<GpuSnapshot> Take();

 private:
  GpuProbe(Fd socket, ProcessId id) : socket_(std::move(socket)), id_(id) {}

  Fd socket_;
  ProcessId id_;
  std::string received_;
};

// One snapshot from a probe of its own, for when there is no job to supervise meanwhile.
GpuSnapshot SnapshotGpus(const Environment& environment, Duration patience);

// The probe's main().
int RunGpuProbe(int socket_fd);

}  // namespace rankrun
