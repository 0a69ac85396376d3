#include "base/result.h"
#include "base/text.h"
#include "supervisor/report/wording/wording.h"

namespace rankrun {

namespace {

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
    const std::string name = tenant.rank ? fmt::format("rank {}", *tenant.rank)
                             : tenant.description.empty()
                                 ? fmt::format("pid {}", tenant.pid)
                                 : tenant.description + " of user " + tenant.user;
    names.push_back(fmt::format("{} with {}", name, FormatSize(tenant.used)));
  }
  return names.empty() ? "" : ": " + JoinSome(names, names.size());
}

struct Reason {
  std::string why;
  std::string remedy;
};

Reason ReasonFor(const CudaOom& oom) {
  using enum CudaOom::Kind;
  const CudaOomMessage& message = oom.message;
  const std::string held = FormatSize(oom.held);
  const Trend& trend = oom.trend;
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
              oom.trained_for ? " or a far longer batch" : ""),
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
    case kLeakOrPeak:
      return {fmt::format("its GPU memory rose by {} in the last {}, so either this step needed "
                          "more than those before, or it leaks",
                          FormatSize(trend.growth.total()), FormatDuration(trend.over)),
              "look for a longer batch, an evaluation without torch.no_grad(), or tensors that "
              "are kept from step to step"};
    case kLeakOrLoading:
      return {fmt::format("its GPU memory was climbing, {}, which is either a leak or a model that "
                          "was still loading",
                          climb),
              "if it had begun to train, look for tensors that are kept from step to step; "
              "otherwise shard the model"};
    case kNeverFittedOrPeak:
    case kTooSoonToTell:
      return {fmt::format(
                  "it ran out {} into training, with nothing else in the way, so either the job "
                  "never fitted this GPU, or this step needed more than those before{}",
                  FormatDuration(oom.trained_for.value_or(0s)),
                  oom.kind == kTooSoonToTell ? ", or it leaks too fast to be seen" : ""),
              smaller};
    case kNeverFitted:
      return {"it ran out early, with nothing else in the way, so the job never fitted this GPU",
              smaller};
    case kPeak:
      return {fmt::format("it had trained for {} with no leak to be seen, so this step needed more "
                          "than those before",
                          FormatDuration(oom.trained_for.value_or(0s))),
              "look for a longer batch, or an evaluation without torch.no_grad(); a smaller batch "
              "leaves more room"};
    case kNoHistory:
      return {
          "its own memory filled the GPU; a log cannot tell whether the job never fitted, this "
          "step needed more than those before, or it leaks",
          fmt::format("if it failed early, {}; if late, rankrun can name what grows", smaller)};
  }
  return {};
}

}  // namespace

void Word(const CudaOom& fact, Account& account) {
  const Reason reason = ReasonFor(fact);
  account.Add("gpu", "out of memory: " + FiguresIn(fact.message));
  account.Add("why", reason.why);
  if (fact.grows) account.Add("grows", Describe(*fact.grows, Resource::kVram));
  account.Add("try",
              fact.grows ? RemedyFor(*fact.grows, {.resource = Resource::kVram}) : reason.remedy);
}

void Word(const RanksGpu& fact, Account& account) {
  std::string text = fmt::format("GPU {} ({}) of {}", fact.index, fact.uuid, fact.host);
  for (const int xid : fact.xids)
    text += fmt::format("; Xid {}: {}", xid, KnownXidNumbered(xid).meaning);
  // What the message alone suggests no longer holds.
  if (const KnownFailure* row = KnownFailureNamed(account.known_as);
      fact.has_failed() && row != nullptr && row->of != FailureClass::kNode) {
    std::erase_if(account.details, [](const Detail& line) { return line.label != "error"; });
    const KnownFailure& hardware = *KnownFailureNamed("ecc_error");
    account.what = hardware.what;
    account.Add("why",
                "the driver reported a fault of the GPU itself; this is hardware, not your code");
    account.Add("try", std::string(hardware.remedy));
  }
  account.details.insert(std::ranges::find(account.details, "try", &Detail::label), {"gpu", text});
}

void Word(const GpuLayout& fact, Account& account) {
  std::vector<std::string> places;
  bool shares = false;
  for (const auto& [gpu, ranks] : fact.ranks_by_gpu) {
    places.push_back(fmt::format("{} on GPU {}", RanksNamed(ranks, 6), gpu));
    shares |= ranks.size() > 1;
  }
  if (!places.empty()) account.Add("gpu", JoinSome(places, places.size(), 8));
  const std::string counts =
      fmt::format("this node runs {} and sees {}", Counted(fact.ranks, "rank"),
                  Counted(fact.visible_gpus, "GPU"));
  if (fact.ranks > fact.visible_gpus) {
    account.Add("why", counts + ", and each rank needs its own");
    return account.Add(
        "try",
        fmt::format("--nproc-per-node {}, or more GPUs in CUDA_VISIBLE_DEVICES or the allocation",
                    std::max(fact.visible_gpus, 1)));
  }
  account.Add("why", counts + (shares ? ", but several ranks use the same one, which NCCL refuses"
                                      : ", but the script asked for a GPU beyond those"));
  account.Add("try", "call torch.cuda.set_device(LOCAL_RANK) before anything else uses CUDA");
}

void Word(const Xid& fact, Account& account) { account.Add("gpu", Describe(fact)); }

std::string Describe(const Xid& found) {
  return fmt::format("Xid {} on GPU {} of {}: {}", found.number, found.gpu, found.host,
                     KnownXidNumbered(found.number).meaning);
}

std::string Describe(const VramUnenforced& found) {
  using enum VramUnenforced::Reason;
  const std::string cannot = "--max-vram cannot be enforced: ";
  switch (found.reason) {
    case kNoDriver:
      return cannot + found.problem;
    case kNoAnswer:
      return cannot + "the NVIDIA driver does not answer";
    case kNeverAnswered:
      return cannot + "the NVIDIA driver has not answered";
    case kListingFails:
      return cannot + fmt::format("the driver does not list the processes of GPU {} ({})",
                                  found.gpu, found.problem);
    case kNoFigures:
      return cannot + "the driver gives no figures for single processes, as under WSL";
    case kUnknownSize:
      return cannot + "a percentage needs a whole GPU of known size; give a size instead";
    case kOtherPids:
      return cannot +
             "the driver lists GPU memory under none of the job's processes; it may give the "
             "host's pids (try --pid=host for the container), or charge it to an MPS server";
    case kUnlistedGrowth:
      return fmt::format(
          "--max-vram has no figure yet: the job has GPU {} open, and {} more is in use there "
          "under no listed process; that is a neighbour's, unless rankrun status shows no VRAM "
          "once the job trains",
          found.gpu, FormatSize(found.growth));
  }
  return {};
}

std::string Describe(const BusyGpu& found) {
  const std::vector<GpuUser>& users = found.gpu.users;
  const GpuUser largest = users.empty() ? GpuUser() : std::ranges::max(users, {}, &GpuUser::used);
  const std::string name =
      largest.description.empty() ? fmt::format("pid {}", largest.pid) : largest.description;
  return fmt::format(
      "GPU {} already has {} of {} in use, by {}", found.gpu.index, FormatSize(found.used),
      FormatSize(found.gpu.total.value_or(0)),
      users.empty() ? "a process that the driver does not list" : JoinSome({name}, users.size()));
}

std::string Describe(const HeldGpuMemory& found) {
  const auto& [gpu, user] = found;
  return fmt::format("pid {} is dead but still holds {} on GPU {}{}", user.pid,
                     user.used ? FormatSize(*user.used) : "memory", gpu.index,
                     gpu.holders.empty()
                         ? ""
                         : fmt::format("; /dev/nvidia{} is open in {}", gpu.minor.value_or(0),
                                       JoinSome(gpu.holders, gpu.holders.size())));
}

std::string Describe(const UnattributedGpuMemory& found) {
  std::vector<std::string> parts;
  parts.reserve(found.by_gpu.size());
  for (const auto& [gpu, bytes] : found.by_gpu)
    parts.push_back(fmt::format("{} on GPU {}", FormatSize(bytes), gpu));
  return fmt::format(
      "more GPU memory is in use than at the start ({}), and the driver does not say whose it is",
      Join(parts, ", "));
}

}  // namespace rankrun
