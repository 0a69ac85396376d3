#include "host/gpu/gpu_probe.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "host/gpu/cuda_driver.h"
#include "host/gpu/nvml.h"
#include "host/process/spawn.h"

namespace rankrun {

namespace {

// One that is stuck in the driver outlives its GpuProbe.
std::vector<ProcessId>& StartedProbes() {
  static std::vector<ProcessId> probes;
  return probes;
}

// CUDA puts the fastest GPU first, and only equal ones in NVML's order, which is that of the bus.
bool NvmlKnowsCudasOrder(const std::vector<Gpu>& gpus) {
  if (gpus.empty()) return false;
  return gpus.size() == 1 || Lookup(CurrentEnvironment(), "CUDA_DEVICE_ORDER") == "PCI_BUS_ID" ||
         std::ranges::all_of(gpus, [&](const Gpu& gpu) {
           return !gpu.model.empty() && gpu.model == gpus[0].model && gpu.total == gpus[0].total;
         });
}

GpuSnapshot QueryDriver() {
  GpuSnapshot snapshot = QueryNvml();
  static const std::optional<CudaDevices> kCuda =
      NvmlKnowsCudasOrder(snapshot.gpus) ? std::nullopt : QueryCudaDriver();
  if (kCuda) {
    snapshot.cuda_uuids = kCuda->uuids;
    snapshot.has_unified_memory |= kCuda->has_unified_memory;
  }
  return snapshot;
}

}  // namespace

Result<GpuProbe> GpuProbe::Start(const Environment& environment) {
  RANKRUN_ASSIGN(auto sockets, MakeSocketPair(SOCK_STREAM));
  // If it gets stuck, it must not hold the job's output pipes open.
  RANKRUN_ASSIGN(const Fd null, Open("/dev/null", O_RDWR));
  SpawnRequest request = HelperRequest(kRole, sockets.second.get());
  request.streams = {null.get(), null.get(), null.get()};
  request.environment = ToEntries(environment);
  request.dies_with_parent = true;
  RANKRUN_ASSIGN(const ProcessId probe, Spawn(request));
  std::erase_if(StartedProbes(), [](ProcessId id) { return !IsAlive(id); });
  StartedProbes().push_back(probe);
  return GpuProbe(std::move(sockets.first), probe);
}

bool GpuProbe::IsProbe(pid_t pid) {
  return std::ranges::any_of(StartedProbes(),
                             [pid](ProcessId id) { return id.pid == pid && IsAlive(id); });
}

GpuProbe::~GpuProbe() {
  if (socket_ && SignalProcess(id_, SIGKILL)) AwaitChild(id_, Clock::now() + 250ms);
}

void GpuProbe::Ask() { send(socket_.get(), "?", 1, MSG_DONTWAIT | MSG_NOSIGNAL); }

std::optional<GpuSnapshot> GpuProbe::Take() {
  char chunk[16384];
  ssize_t got = 0;
  while ((got = recv(socket_.get(), chunk, sizeof chunk, MSG_DONTWAIT)) > 0) {
    received_.append(chunk, got);
  }
  if (const size_t end = received_.find('\n'); end != std::string::npos) {
    const Json answer = Json::Parse(received_.substr(0, end)).value_or({});
    received_.erase(0, end + 1);
    return GpuSnapshotFromJson(answer);
  }
  if (got < 0 && errno == EAGAIN) return std::nullopt;
  return GpuSnapshot{.problem = "the process that queries the NVIDIA driver has died",
                     .driver_failed = true,
                     .probe_died = true};
}

GpuSnapshot SnapshotGpus(const Environment& environment, Duration patience) {
  Result<GpuProbe> probe = GpuProbe::Start(environment);
  if (!probe)
    return {.problem = "cannot ask the NVIDIA driver: " + probe.error().message,
            .driver_failed = true};
  probe->Ask();
  for (const Instant give_up_at = Clock::now() + patience; Clock::now() < give_up_at;) {
    pollfd answer{.fd = probe->fd(), .events = POLLIN};
    poll(&answer, 1, 100);
    if (auto snapshot = probe->Take()) return *snapshot;
  }
  return {
      .problem = fmt::format("the NVIDIA driver did not answer in {}", FormatDuration(patience)),
      .driver_failed = true};
}

int RunGpuProbe(int socket_fd) {
  for (char question = 0; read(socket_fd, &question, 1) == 1;) {
    if (!WriteAll(socket_fd, ToJson(QueryDriver()).Compact() + "\n")) break;
  }
  return 0;
}

}  // namespace rankrun
