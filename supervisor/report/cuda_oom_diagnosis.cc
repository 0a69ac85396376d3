#include "supervisor/report/cuda_oom_diagnosis.h"

#include <fmt/format.h>
#include "base/text.h"
#include "supervisor/report/growth_diagnosis.h"

namespace rankrun {

namespace {

// Without a budget, the driver is asked only every two seconds.
constexpr Duration kTooSoonForTrend = 8s;

std::string FiguresIn(const CudaOomMessage& message) {
  std::vector<std::string> parts;
  if (message.requested)
    parts.push_back(*message.requested >= kGiB << 30
                        ? "it asked for more than an exabyte"
                        : "it asked for " + FormatSize(*message.requested));
  if (message.capacity && message.free)
    parts.push_back(fmt::format("GPU {} had {} free of {}", message.gpu.value_or(0),
                                FormatSize(*message.free), FormatSize(*message.capacity)));
  if (message.allocated) parts.push_back("its tensors held " + FormatSize(*message.allocated));
  return parts.empty() ? "CUDA gave no figures" : Join(parts, "; ");
}

std::string ListOf(const std::vector<GpuTenant>& tenants) {
  std::vector<std::string> names;
  for (const GpuTenant& tenant : tenants) {
    const std::string name = tenant.rank                  ? fmt::format("rank {}", *tenant.rank)
                             : tenant.description.empty() ? fmt::format("pid {}", tenant.pid)
                                                          : tenant.description;
    names.push_back(fmt::format("{} with {}", name, FormatSize(tenant.used)));
  }
  return names.empty() ? "" : ": " + JoinSome(names, names.size());
}

struct Reason {
  std::string why;
  std::string remedy;
};

Reason ReasonFor(const CudaOom& oom, const CudaOomScene& scene) {
  using enum CudaOom::Kind;
  const CudaOomMessage& message = scene.message;
  const std::string held = FormatSize(oom.held);
  const Trend trend =
      scene.curve.leak ? scene.curve.leak->trend : scene.curve.trend.value_or(Trend());
  const std::string climb =
      fmt::format("{} over {}", FormatRate(trend.bytes_per_second), FormatDuration(trend.over));
  const char* smaller =
      "use a smaller batch with gradient accumulation, mixed precision or activation "
      "checkpointing, or shard the model";
  switch (oom.kind) {
    case kAbsurdRequest:
      return {
          fmt::format(
              "that one request is larger than the whole GPU, which usually means a wrong shape{}",
              scene.trained_for ? " or a far longer batch" : ""),
          "check the shapes at the last line of yours in the traceback, above all for "
          "broadcasting"};
    case kLeak:
      return {"a leak: its GPU memory climbed steadily, " + climb,
              "look for tensors that are kept from step to step"};
    case kOutsiders:
      return {fmt::format("{} of this GPU is held outside the job{}", held, ListOf(oom.culprits)),
              "use another GPU, or have that process ended; rankrun clean ends what your own dead "
              "runs have left"};
    case kPeers:
      return {
          fmt::format("other ranks of this job hold {} of this GPU{}", held, ListOf(oom.culprits)),
          "call torch.cuda.set_device(local_rank) first, and give torch.load a map_location"};
    case kUnnamedOthers:
      return {fmt::format("other processes, which cannot be seen from here, hold {} of this GPU{}",
                          held, ListOf(oom.culprits)),
              "run nvidia-smi on the host: they are strangers, or this job's other ranks without "
              "torch.cuda.set_device"};
    case kFraction:
      return {fmt::format("the GPU had room, but the process may use only {}",
                          FormatSize(message.allowed.value_or(0))),
              "raise the fraction that is given to torch.cuda.set_per_process_memory_fraction"};
    case kHadRoom:
      return {
          "the GPU had room, so either the process has a limit of its own, or another one "
          "freed its memory just then",
          "look for torch.cuda.set_per_process_memory_fraction, and for a limit of MPS or the "
          "container"};
    case kFragmentation:
      return {fmt::format(
                  "fragmentation: PyTorch had {} reserved and unused, but in no piece that large",
                  FormatSize(message.unallocated.value_or(0))),
              fmt::format("set {}=expandable_segments:True", message.variable)};
    case kNotPyTorch:
      return {fmt::format("something other than PyTorch holds {} in this process", held),
              "keep TensorFlow, JAX or another library that it imports off the GPU"};
    case kClimb:
      // Over a few seconds, a large step and a fast leak draw the same curve.
      if (scene.trained_for)
        return {fmt::format("its GPU memory rose by {} in the last {}, so either this step needed "
                            "more than those before, or it leaks",
                            FormatSize(trend.growth.total()), FormatDuration(trend.over)),
                "look for a longer batch, an evaluation without torch.no_grad(), or tensors that "
                "are kept from step to step"};
      return {fmt::format("its GPU memory was climbing, {}, which is either a leak or a model that "
                          "was still loading",
                          climb),
              "if it had begun to train, look for tensors that are kept from step to step; "
              "otherwise shard the model"};
    case kNeverFitted:
      if (scene.trained_for)
        return {
            fmt::format(
                "it ran out {} into training, with nothing else in the way, so either the job "
                "never fitted this GPU, or this step needed more than those before{}",
                FormatDuration(*scene.trained_for),
                scene.trained_for < kTooSoonForTrend ? ", or it leaks too fast to be seen" : ""),
            smaller};
      return {"it ran out early, with nothing else in the way, so the job never fitted this GPU",
              smaller};
    case kPeak:
      return {fmt::format("it had trained for {} with no leak to be seen, so this step needed more "
                          "than those before",
                          FormatDuration(scene.trained_for.value_or(0s))),
              "look for a longer batch, or an evaluation without torch.no_grad(); a smaller batch "
              "leaves more room"};
  }
  return {};
}

}  // namespace

std::vector<Detail> Describe(const CudaOom& oom, const CudaOomScene& scene,
                             const std::optional<GrowthCause>& grows) {
  Reason reason = ReasonFor(oom, scene);
  std::vector<Detail> details = {{"gpu", "out of memory: " + FiguresIn(scene.message)},
                                 {"why", reason.why}};
  if (grows && (oom.kind == CudaOom::Kind::kLeak || oom.kind == CudaOom::Kind::kClimb)) {
    details.push_back({"grows", Describe(*grows, Resource::kVram)});
    reason.remedy = RemedyFor(*grows, {.resource = Resource::kVram});
  }
  details.push_back({"try", reason.remedy});
  return details;
}

}  // namespace rankrun
