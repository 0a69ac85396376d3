#include "supervisor/diagnose/failure/cuda_oom.h"

#include "base/text.h"

namespace rankrun {

namespace {

// Of the GPU's capacity.
constexpr Bytes kMuchIsOneIn = 12;
constexpr Bytes kFragmentsAreOneIn = 50;
// A job that has trained for longer than this did fit once.
constexpr Duration kEarly = 1min;
// Without a budget, the driver is asked only every two seconds.
constexpr Duration kTooSoonForTrend = 8s;
constexpr Bytes kLargestContext = kGiB;

using OomWords = std::vector<std::string_view>;

// Matches words, where # stands for a size and takes two of them. Returns where each match is.
std::vector<std::pair<size_t, Bytes>> FindSizes(const OomWords& words, std::string_view phrase) {
  const OomWords wanted = Words(phrase);
  std::vector<std::pair<size_t, Bytes>> found;
  for (size_t start = 0; start + wanted.size() < words.size(); ++start) {
    size_t at = start;
    std::optional<Bytes> size;
    const auto matches = [&](std::string_view word) {
      if (word != "#") return words[at++].starts_with(word);
      const std::string_view unit = words[at + 1].substr(0, words[at + 1].find_first_of(".;,)"));
      const Result<Bytes> parsed =
          ParseSize(std::string(words[at]) + std::string(unit == "bytes" ? "B" : unit));
      at += 2;
      return parsed && (size = *parsed);
    };
    if (std::ranges::all_of(wanted, matches)) found.emplace_back(start, size.value_or(0));
  }
  return found;
}

std::optional<Bytes> SizeIn(const OomWords& words,
                            std::initializer_list<std::string_view> phrases) {
  for (const std::string_view phrase : phrases) {
    if (const auto found = FindSizes(words, phrase); !found.empty()) return found[0].second;
  }
  return std::nullopt;
}

std::optional<int> NumberAfter(const OomWords& words, size_t at) {
  return at + 1 < words.size() ? ToNumber<int>(words[at + 1].substr(0, words[at + 1].find(';')))
                               : std::nullopt;
}

CudaOom AmongTenants(const CudaOomScene& scene, CudaOom::Kind kind, GpuTenant::Kind of) {
  CudaOom found{kind};
  for (const GpuTenant& tenant : scene.tenants) {
    if (tenant.kind == of) found.held += found.culprits.emplace_back(tenant).used;
  }
  std::ranges::sort(found.culprits, std::greater(), &GpuTenant::used);
  return found;
}

// Those that hold much, and enough to have made the difference.
std::optional<CudaOom> BlameOthers(const CudaOomScene& scene, Bytes capacity) {
  using enum CudaOom::Kind;
  const CudaOomMessage& message = scene.message;
  const CudaOom outsiders = AmongTenants(scene, kOutsiders, GpuTenant::Kind::kOutsider);
  const CudaOom peers = AmongTenants(scene, kPeers, GpuTenant::Kind::kPeer);
  CudaOom most = outsiders.held >= peers.held ? outsiders : peers;
  Bytes all = outsiders.held + peers.held;
  if (message.free && (message.in_use || message.allocated)) {
    // Without the process's own figure, its context and libraries are unknown too.
    const Bytes own = message.in_use.value_or(message.allocated.value_or(0) +
                                              message.unallocated.value_or(0) + 2 * kGiB);
    const Bytes by_others = capacity - *message.free - own;
    if (by_others - all > std::max(all, capacity / kMuchIsOneIn)) {
      most = AmongTenants(scene, kUnnamedOthers, GpuTenant::Kind::kUnknown);
      all = most.held = by_others;
    }
  }
  const Bytes short_by = message.requested.value_or(0) - message.free.value_or(0);
  // A CUDA context alone is small, but one for each of eight ranks is a mistake.
  const Bytes much = most.kind == kPeers && most.culprits.size() > 2 ? 0 : capacity / kMuchIsOneIn;
  return most.held > 0 && all >= std::max(much, short_by) ? std::optional(most) : std::nullopt;
}

std::optional<Trend> TrendOf(const VramCurve& curve) {
  return curve.leak ? curve.leak->trend : curve.forecast ? curve.forecast->trend : curve.trend;
}

std::optional<CudaOom> Classify(const CudaOomScene& scene) {
  using enum CudaOom::Kind;
  const CudaOomMessage& message = scene.message;
  const Bytes requested = message.requested.value_or(0);
  if (requested > message.capacity.value_or(kGiB << 20)) return CudaOom{kAbsurdRequest};
  if (!message.capacity) return std::nullopt;
  const Bytes capacity = *message.capacity;
  const Bytes unallocated = message.unallocated.value_or(0);
  const Bytes reserved = message.allocated.value_or(0) + unallocated;
  const std::optional<Trend> trend = TrendOf(scene.curve);
  const Bytes climbed = trend ? trend->growth.total() : 0;
  const bool is_fragmented = unallocated >= std::max(requested, capacity / kFragmentsAreOneIn);
  // The driver counts what PyTorch has reserved, so fragments that pile up look like a leak to it.
  const bool has_climbed =
      climbed >= capacity / kMuchIsOneIn && (!is_fragmented || climbed > 2 * unallocated);
  // However little it has climbed: the GPU may have been nearly full from the start.
  const bool is_named =
      scene.curve.forecast && scene.curve.grows && !scene.curve.grows->growers.empty();
  const bool leaks =
      is_named || (has_climbed && scene.curve.leak && !scene.curve.leak->is_before_steps);

  std::optional<CudaOom> others = BlameOthers(scene, capacity);
  if (leaks && (!others || others->held < climbed)) return CudaOom{kLeak};
  if (message.allowed && *message.allowed < capacity * 19 / 20 && message.free >= requested)
    return CudaOom{kFraction};
  // Some releases leave the fraction out of the message.
  if (message.requested && message.free >= requested + capacity / kMuchIsOneIn)
    return CudaOom{kHadRoom};
  if (others) return others;
  if (is_fragmented && !scene.has_expandable_segments) return CudaOom{kFragmentation};
  if (const Bytes foreign = message.in_use.value_or(0) - reserved;
      message.allocated && foreign > std::max(capacity / 3, 3 * kGiB))
    return CudaOom{kNotPyTorch, {}, foreign};
  // Over a few seconds, a large step and a fast leak draw the same curve.
  if (has_climbed) return CudaOom{scene.trained_for ? kLeakOrPeak : kLeakOrLoading};
  if (!message.requested) return std::nullopt;
  if (!scene.has_history) return CudaOom{kNoHistory};
  if (!scene.trained_for) return CudaOom{kNeverFitted};
  return CudaOom{scene.trained_for > kEarly             ? kPeak
                 : scene.trained_for < kTooSoonForTrend ? kTooSoonToTell
                                                        : kNeverFittedOrPeak};
}

// The only one that the rank was on, or else the one with the message's number. A rank that found
// no room even for its context has neither, and then it is the only one of the job's that is full.
const GpuSample* GpuOf(const CudaOomScene& scene, const DriverSample& sample) {
  const std::map<int, Bytes>& by_gpu = scene.curve.by_gpu;
  if (by_gpu.size() == 1) return sample.Find(by_gpu.begin()->first);
  const auto fits = [&](const GpuSample& gpu) {
    if (scene.message.gpu) return gpu.is_visible && gpu.ordinal == scene.message.gpu;
    return by_gpu.empty() && gpu.is_of_job && gpu.total && gpu.used &&
           *gpu.total - *gpu.used < kLargestContext;
  };
  return std::ranges::count_if(sample.gpus, fits) == 1 ? &*std::ranges::find_if(sample.gpus, fits)
                                                       : nullptr;
}

}  // namespace

std::optional<CudaOomMessage> ParseCudaOom(std::string_view traceback) {
  std::string_view text;
  for (const std::string_view line : Split(traceback, '\n')) {
    const bool is_it = Contains(line, "CUDA out of memory.") ||
                       Contains(line, "CUDA error: out of memory") ||
                       Contains(line, "would exceed allowed memory");
    if (is_it && !line.starts_with("   "))
      text = traceback.substr(line.data() - traceback.data(), 4 * kKiB);
    // The script has caught it, and then failed in another way.
    if (line.starts_with("During handling of the above exception")) text = {};
  }
  if (text.empty()) return std::nullopt;
  const OomWords words = Words(text);
  CudaOomMessage message{
      .requested = Contains(text, "allocate more than 1EB")
                       ? std::optional(INT64_MAX / 2)
                       : SizeIn(words, {"to allocate #", "Requested : #"}),
      .capacity = SizeIn(words, {"total capac of #", "# total capacity", "Device limit : #"}),
      .free = SizeIn(words, {"# is free", "# free;", "CUDA): #"}),
      .allowed = SizeIn(words, {"# allowed;"}),
      .in_use = SizeIn(words, {"this process has #"}),
      .allocated = SizeIn(words, {"# is allocated", "# already allocated", "allocated : #"}),
      .unallocated = SizeIn(words, {"# is reserved"})};
  if (const auto reserved = SizeIn(words, {"# reserved in total"}); reserved && message.allocated)
    message.unallocated = *reserved - *message.allocated;
  for (size_t at = 0; at < words.size() && !message.gpu; ++at) {
    if (words[at].ends_with("GPU") || words[at] == "device") message.gpu = NumberAfter(words, at);
  }
  for (const auto& [at, used] : FindSizes(words, "has # memory in use")) {
    if (at >= 2 && words[at - 2] == "Process")
      message.processes[NumberAfter(words, at - 2).value_or(0)] = used;
  }
  if (!message.in_use && !message.processes.empty() && message.allocated) {
    const Bytes reserved = *message.allocated + message.unallocated.value_or(0);
    const auto own = std::ranges::min_element(message.processes, {}, [&](const auto& entry) {
      return std::pair(entry.second < reserved, std::abs(entry.second - reserved));
    });
    if (own->second >= reserved && own->second < reserved + 4 * kGiB)
      message.in_use = message.processes.extract(own).mapped();
  }
  if (Contains(text, "PYTORCH_ALLOC_CONF")) message.variable = "PYTORCH_ALLOC_CONF";
  return message;
}

std::vector<GpuUser> UsersAt(CudaOomScene& scene, const DriverSample& sample) {
  CudaOomMessage& message = scene.message;
  const GpuSample* gpu = GpuOf(scene, sample);
  if (!message.capacity && gpu != nullptr) message.capacity = gpu->total;
  std::vector<GpuUser> listed = gpu != nullptr ? gpu->users : std::vector<GpuUser>();
  if (message.processes.empty()) return listed;
  // The message is of the very moment, and of the right GPU.
  std::vector<GpuUser> users;
  for (const auto& [pid, used] : message.processes) {
    const auto known = std::ranges::find(listed, pid, &GpuUser::pid);
    users.emplace_back(known != listed.end() ? *known : GpuUser{pid}).used = used;
  }
  return users;
}

GpuTenant TenantOf(const GpuUser& user, const RankId& failed) {
  using enum GpuTenant::Kind;
  const GpuTenant::Kind kind = !user.owner
                                   ? (user.is_alive && !user.is_mps_server ? kOutsider : kUnknown)
                               // A command that has started the ranks is no peer of theirs.
                               : user.IsOf(failed) || user.owner->row == failed.slot ? kSelf
                                                                                     : kPeer;
  return {kind, user.pid, user.used.value_or(0),
          kind == kPeer ? std::optional(user.owner->rank) : std::nullopt};
}

std::optional<CudaOom> Diagnose(const CudaOomScene& scene) {
  using enum CudaOom::Kind;
  std::optional<CudaOom> oom = Classify(scene);
  if (!oom) return oom;
  oom->message = scene.message;
  oom->trend = TrendOf(scene.curve).value_or(Trend());
  oom->trained_for = scene.trained_for;
  if (oom->kind == kLeak || oom->kind == kLeakOrPeak || oom->kind == kLeakOrLoading)
    oom->grows = scene.curve.grows;
  return oom;
}

}  // namespace rankrun
