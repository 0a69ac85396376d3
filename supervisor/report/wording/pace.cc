#include "supervisor/report/wording/pace.h"

#include <cmath>

#include "base/text.h"
#include "supervisor/report/wording/wording.h"

namespace rankrun {

namespace {

constexpr const char* kFewerThreads =
    "lower OMP_NUM_THREADS or torch.set_num_threads, or num_workers, or give the job more cores";

std::string CountedCores(double cores) {
  return fmt::format("{:.3g} core{}", cores, cores == 1 ? "" : "s");
}

std::string ShortOfCores(double share, double cores) {
  return fmt::format(
      "the job has more busy threads than its {}: its ranks are ready to run and have no core {} "
      "of the time",
      CountedCores(cores), FormatPercent(share));
}

std::string Where(const LineShare& line) {
  const std::string library = LibraryOf(line.frame.file);
  return FormatPlace(line.frame.file, line.frame.line) + (library.empty() ? "" : " in " + library);
}

std::string HowLoading(const Bottleneck& found) {
  using enum Bottleneck::Loading;
  if (found.loading == kWorkersStart)
    return "; the loader starts new workers, which spend little of that time on batches";
  if (found.loading == kWorkersAreIdle) return "; the workers are mostly idle meanwhile";
  if (!found.line) return "";
  const std::string share = FormatPercent(found.line->share);
  return found.loading == kInRank
             ? fmt::format("; there are no workers, and {} of the loading is at {}", share,
                           Where(*found.line))
             : fmt::format("; the workers spend {} of theirs at {}", share, Where(*found.line));
}

std::string AdviceOnLoading(const Bottleneck& found) {
  using enum Bottleneck::Loading;
  if (found.loading == kWorkersStart) return "set persistent_workers=True";
  if (found.loading == kWorkersAreIdle)
    return "see whether the ranks are in your sampler; if not, pass fewer and smaller tensors";
  const char* more = found.loading == kInRank ? "set num_workers" : "raise num_workers";
  if (found.line && found.line->is_blocked)
    return fmt::format("that line waits rather than computes, as for a disk or a server, so {}",
                       more);
  const double idle = std::floor(found.cores.idle + 0.25);
  if (idle >= 1)
    return fmt::format("{} {} idle, so {}", CountedCores(idle), idle == 1 ? "is" : "are", more);
  return "no core is idle, so make that work cheaper, do it ahead of training, or get more cores";
}

// Completes "the ranks spend 40% of the time".
const char* Doing(Occupation occupation, bool on_gpu) {
  switch (occupation) {
    case Occupation::kLoader:
      return "waiting for data";
    case Occupation::kPython:
      return on_gpu ? "in Python, with no work for the GPU" : "in your own Python";
    case Occupation::kCompute:
      return "computing in PyTorch";
    case Occupation::kGpu:
      return "with work for the GPU";
    case Occupation::kPeers:
      return "waiting for each other in collectives";
    case Occupation::kSaving:
      return "saving";
  }
  return "";
}

}  // namespace

std::string FormatPercent(double share) { return fmt::format("{:.0f}%", 100 * share); }

std::string FormatStepRate(double per_second) {
  return per_second >= 100 ? fmt::format("{:.0f}", per_second) : fmt::format("{:.3g}", per_second);
}

PaceFigures FiguresOf(const Pace& pace) {
  return {pace.steps > 0 ? std::optional(pace.steps) : std::nullopt, pace.steps_per_second(),
          pace.loader_share()};
}

std::string Describe(const PaceFigures& pace) {
  std::vector<std::string> parts;
  if (pace.steps) parts.push_back(WithCommas(*pace.steps) + (pace.steps == 1 ? " step" : " steps"));
  if (pace.steps_per_second) parts.push_back(FormatStepRate(*pace.steps_per_second) + " a second");
  if (pace.loader_share)
    parts.push_back(FormatPercent(*pace.loader_share) + " of the time waiting for data");
  return Join(parts, ", ");
}

std::string Describe(const TimeLost& found) {
  if (found.reason == TimeLost::Reason::kCores)
    return fmt::format("{}; {}", ShortOfCores(found.share, found.cores), kFewerThreads);
  return fmt::format(
      "the job has waited for its loader {} of the last {}; rankrun profile shows where that time "
      "goes",
      FormatPercent(found.share),
      FormatDuration(std::chrono::round<std::chrono::seconds>(found.over)));
}

const char* NameOf(Occupation occupation) {
  constexpr std::array kNames = {"loader", "python", "compute", "gpu", "peers", "saving"};
  return kNames.at(static_cast<size_t>(occupation));
}

std::string VerdictOn(const Breakdown& all) {
  using enum Occupation;
  const Bottleneck& found = all.bottleneck;
  const Cores& cores = found.cores;
  if (found.lacks_cores && FillsItsCores(cores.used, cores.allowed))
    return ShortOfCores(all.queued, cores.allowed);
  if (found.lacks_cores)
    return fmt::format(
        "the ranks are ready to run and have no core {} of the time, though the job gets only "
        "{:.1f} of its {}",
        FormatPercent(all.queued), cores.used, CountedCores(cores.allowed));
  const bool is_one = all.ranks.size() == 1;
  const std::string share = FormatPercent(found.share);
  const char* doing = Doing(found.occupation, all.on_gpu);
  std::string text =
      fmt::format("the {} {} of the time {}", is_one ? "rank spends" : "ranks spend", share, doing);
  if (!found.ranks.empty()) {
    text = fmt::format("the other ranks wait {} of the time for {}, which spend{} {} of it {}",
                       FormatPercent(found.others_wait), RanksNamed(found.ranks, 6),
                       found.ranks.size() == 1 ? "s" : "", share, doing);
  } else if (all.on_gpu && found.occupation == kLoader) {
    text = fmt::format("the {} for data {} of the time", is_one ? "GPU waits" : "GPUs wait", share);
  } else if (found.occupation == kGpu) {
    text = fmt::format("the {} work {} of the time", is_one ? "GPU has" : "GPUs have", share);
  }
  if (found.occupation == kLoader) return text + HowLoading(found);
  return found.line ? fmt::format("{}; of that, {} at {}", text, FormatPercent(found.line->share),
                                  Where(*found.line))
                    : text;
}

std::string AdviceOn(const Breakdown& all) {
  const Bottleneck& found = all.bottleneck;
  if (found.lacks_cores)
    return std::string(FillsItsCores(found.cores.used, found.cores.allowed)
                           ? ""
                           : "see what else runs on them; or ") +
           kFewerThreads;
  const bool has_one_line = found.line && found.line->share >= 0.5;
  switch (found.occupation) {
    case Occupation::kLoader:
      return AdviceOnLoading(found);
    case Occupation::kPython:
      if (has_one_line && found.line->is_blocked)
        return "that line waits rather than computes, so run it less often or in the background";
      if (has_one_line || !all.on_gpu)
        return "run the busiest lines less often, or move them into a loader; --speedscope shows "
               "what they call";
      return "no one line takes it, as when kernels are too small; try larger batches or "
             "torch.compile";
    case Occupation::kSaving:
      return "save less often, to a faster disk, or with torch.distributed.checkpoint.async_save";
    case Occupation::kPeers:
      return "no one rank is late, so send less or less often, or look at the network and at steps "
             "of uneven length";
    case Occupation::kCompute:
    case Occupation::kGpu:
      break;
  }
  if (!found.ranks.empty())
    return "see whether its batches or its part of the model are larger, or its hardware slower";
  std::string text = "only a faster model or faster hardware would gain much";
  if (!all.on_gpu || all.ranks.size() == 1) return text;
  return found.in_collectives ? fmt::format(
                                    "the host keeps up; the GPUs are in collectives {} of the "
                                    "time, perhaps while they compute",
                                    FormatPercent(*found.in_collectives))
                              : "the host keeps up; that work includes collectives and any wait "
                                "for a slower GPU, which TORCH_NCCL_ENABLE_TIMING=1 would measure";
}

}  // namespace rankrun
