#include "base/result.h"
#include "base/text.h"
#include "supervisor/report/wording/wording.h"

namespace rankrun {

namespace {

// The cause may be from another node, and so nothing is taken for granted.
Grower FirstOf(const GrowthCause& cause) {
  return cause.growers.empty() ? Grower() : cause.growers[0];
}

// "dataset.cache, a dict in ClipDataset (data/clips.py:41)"
std::string NameOf(const Holder& holder) {
  const std::string type = holder.form == Holder::Form::kCache ? "functools cache" : holder.type;
  const bool takes_an = type.find_first_of("aeioAEIO") == 0 || type == "ndarray";
  return fmt::format("{}, {} {}{}{}", holder.path, takes_an ? "an" : "a", type,
                     holder.owner.empty() ? "" : " in " + holder.owner,
                     holder.line > 0 ? fmt::format(" ({}:{})", holder.file, holder.line) : "");
}

std::string ContentsOf(const Grower& grower) {
  using enum Holder::Form;
  const Holder& holder = grower.holder;
  const std::string count = WithCommas(holder.count);
  const char* each = grower.workers > 1    ? " in each worker"
                     : grower.workers == 1 ? " in the worker"
                                           : "";
  if (holder.form == kChain) return fmt::format("its graph is a chain of {} nodes{}", count, each);
  if (holder.form == kElements)
    return fmt::format("{} {}{}", count,
                       holder.has_tensors || holder.type == "ndarray" ? "elements" : "bytes", each);
  const char* with = holder.form == kContents         ? ", which are filling up"
                     : holder.has_graphs              ? ", tensors with their graph"
                     : 2 * holder.shared > holder.ram ? ", in shared memory"
                     : 2 * holder.pinned > holder.ram ? ", in pinned memory"
                                                      : "";
  return fmt::format("{} entries{}{}", count, each, with);
}

std::string WithRate(const Grower& grower) {
  return fmt::format("{}: {}, {}{}", NameOf(grower.holder), ContentsOf(grower),
                     FormatRate(grower.bytes_per_second), grower.workers > 1 ? " in all" : "");
}

std::string RemedyForHolder(const Grower& grower, const MemoryUse& use) {
  const Holder& holder = grower.holder;
  if (holder.is_metric) return "call reset() on that metric after each compute()";
  if (holder.form == Holder::Form::kChain)
    return fmt::format("add to {} only what is detached, such as loss.item()", holder.path);
  if (holder.has_graphs)
    return "keep .detach() or .item() of each tensor, and evaluate under torch.no_grad()";
  if (holder.form == Holder::Form::kCache)
    return holder.capacity > 0 ? "give that cache a smaller maxsize" : "give that cache a maxsize";
  if (holder.capacity > 0) return fmt::format("give {} a smaller maxlen", holder.path);
  if (use.resource == Resource::kVram)
    return "keep less of it, or move what you keep off the GPU with .cpu()";
  if (2 * (holder.shared + holder.pinned) > holder.ram)
    return "keep fewer batches, and clone() only the part that you need";
  if (grower.workers == 0) return fmt::format("bound {}, or empty it now and then", holder.path);
  return use.has_persistent_loaders ? "bound that cache, or turn persistent_workers off"
                                    : "bound that cache";
}

}  // namespace

std::string FormatRate(double bytes_per_second) {
  return fmt::format(
      "+{}/h", FormatSize(static_cast<Bytes>(std::clamp(bytes_per_second * 3600, -1e18, 1e18))));
}

std::string Describe(const GrowthCause& cause, Resource resource) {
  using enum GrowthCause::Kind;
  const std::string figures =
      cause.gpu_reserved.value_or(0) == 0
          ? ""
          : fmt::format("; PyTorch has allocated {} of the {} that it has reserved",
                        FormatSize(cause.gpu_allocated.value_or(0)),
                        FormatSize(*cause.gpu_reserved));
  std::vector<std::string> parts;
  switch (cause.kind) {
    case kHolders:
      for (const Grower& grower : cause.growers) parts.push_back(WithRate(grower));
      return Join(parts, "; and ") + figures;
    case kUnweighedGraphs:
      return fmt::format("probably {}: {}, whose size could not be measured{}",
                         NameOf(FirstOf(cause).holder), ContentsOf(FirstOf(cause)), figures);
    case kCopiedAfterFork: {
      const Grower grower = FirstOf(cause);
      return fmt::format(
          "{}: its {} entries stay as they are, but each worker copies their pages as it reads "
          "them, {} in all",
          NameOf(grower.holder), WithCommas(grower.holder.count),
          FormatRate(grower.bytes_per_second));
    }
    case kKeptByAllocator:
      if (cause.growers.empty()) return "freed memory that the allocator keeps" + figures;
      return fmt::format(
          "freed memory that the allocator keeps, probably between the small tensors of {}: {}{}",
          NameOf(FirstOf(cause).holder), ContentsOf(FirstOf(cause)), figures);
    case kOutsideContainers:
      return fmt::format("{} outside the Python containers that your variables lead to{}",
                         resource == Resource::kVram ? "tensors" : "memory", figures);
  }
  return {};
}

std::string RemedyFor(const GrowthCause& cause, const MemoryUse& use) {
  using enum GrowthCause::Kind;
  const bool of_gpu = use.resource == Resource::kVram;
  if (cause.kind == kCopiedAfterFork)
    return fmt::format("keep {} in a NumPy array or a tensor, not in Python objects",
                       FirstOf(cause).holder.path);
  if (cause.kind == kKeptByAllocator && !cause.growers.empty() && !of_gpu)
    return "keep numbers rather than tensors there, with .item() or .tolist()";
  if (cause.kind == kKeptByAllocator)
    return of_gpu ? "use fewer different shapes, or PyTorch's expandable_segments:True"
                  : "set MALLOC_MMAP_THRESHOLD_=65536, so that large blocks go back to the system";
  if (cause.kind != kOutsideContainers) return RemedyForHolder(FirstOf(cause), use);
  return "look at native libraries, and at what is opened or built each step and never closed";
}

}  // namespace rankrun
