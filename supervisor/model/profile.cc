#include "supervisor/model/profile.h"

#include <cmath>
#include <span>

#include "base/text.h"

namespace rankrun {

namespace {

constexpr size_t kMostLinesProfiled = 200;
constexpr size_t kMostStacksProfiled = 5000;

// accelerate's may load on rank 0 alone, and send the batches on.
bool IsOfLoader(const Frame& frame) {
  return frame.file.ends_with("/torch/utils/data/dataloader.py") ||
         frame.file.ends_with("/accelerate/data_loader.py");
}

bool IsOfTorch(const Frame& frame) { return LibraryOf(frame.file) == "torch"; }

bool IsSaving(const Frame& frame) {
  static const std::set<std::string> kSavers = {"save",
                                                "save_file",
                                                "save_model",
                                                "save_pretrained",
                                                "save_checkpoint",
                                                "_save_checkpoint",
                                                "save_state",
                                                "async_save",
                                                "remove_checkpoint",
                                                "rotate_checkpoints",
                                                "_rotate_checkpoints",
                                                "save_state_dict",
                                                "savez",
                                                "savez_compressed"};
  static const std::set<std::string> kLibraries = {
      "accelerate",  "deepspeed", "lightning", "lightning_fabric",
      "mmengine",    "numpy",     "peft",      "pytorch_lightning",
      "safetensors", "timm",      "torch",     "transformers"};
  return kSavers.contains(frame.function) && kLibraries.contains(LibraryOf(frame.file));
}

// The user's innermost line or, where a library has all of the work, that library's.
const Frame& TellingFrame(std::span<const Frame> frames) {
  auto found =
      std::ranges::find_if(frames, [](const Frame& one) { return LibraryOf(one.file).empty(); });
  if (found == frames.end())
    found = std::ranges::find_if(frames,
                                 [](const Frame& one) { return LibraryOf(one.file) != "Python"; });
  return found == frames.end() ? frames.front() : *found;
}

void AddLine(LineUse line, std::vector<LineUse>& lines) {
  const auto find = [&] {
    return std::ranges::find_if(lines, [&](const LineUse& one) {
      return one.occupation == line.occupation && one.frame == line.frame;
    });
  };
  if (lines.size() >= kMostLinesProfiled && find() == lines.end()) line.frame = {};
  const auto known = find();
  if (known == lines.end()) return lines.push_back(std::move(line));
  known->time += line.time;
  known->ready += line.ready;
}

void AddBatchLine(const Glance& glance, std::vector<LineUse>& lines) {
  const auto fetch = std::ranges::find_if(glance.frames, [](const Frame& frame) {
    return frame.file.ends_with("/torch/utils/data/_utils/fetch.py");
  });
  if (fetch != glance.frames.end())
    AddLine({Occupation::kLoader, TellingFrame({glance.frames.begin(), fetch + 1}), glance.time,
             glance.ran + glance.queued},
            lines);
}

void AddStack(const std::string& stack, Duration time, FoldedStacks& stacks) {
  const bool has_room = stacks.size() < kMostStacksProfiled || stacks.contains(stack);
  stacks[has_room ? stack : "(other stacks)\t\t0\n"] += time;
}

std::string Folded(const std::vector<Frame>& frames) {
  std::string text;
  for (auto frame = frames.rbegin(); frame != frames.rend(); ++frame)
    text += fmt::format("{}\t{}\t{}\n", frame->function, frame->file, frame->line);
  return text;
}

}  // namespace

Occupation OccupationOf(const Glance& glance) {
  using enum Occupation;
  const std::vector<Frame>& frames = glance.frames;
  const Frame& innermost = frames.at(0);
  if (innermost.function != "barrier" && std::ranges::any_of(frames, IsSaving)) return kSaving;
  if (glance.on_gpu && glance.is_held_up) return kGpu;
  if (std::ranges::any_of(frames, IsOfLoader)) return kLoader;
  if (glance.is_held_up || innermost.file.ends_with("/torch/distributed/distributed_c10d.py"))
    return kPeers;
  // It may wait for another stream than the default one.
  if (glance.on_gpu)
    return IsOfTorch(innermost) && innermost.function == "synchronize" ? kGpu : kPython;
  // An operator that a module's forward calls has no frame, but gives up the GIL.
  const bool is_in_operator = !glance.had_gil && 2 * (glance.ran + glance.queued) > glance.time &&
                              std::ranges::any_of(frames, IsOfTorch);
  return IsOfTorch(innermost) || is_in_operator ? kCompute : kPython;
}

void RankProfile::AddOwn(const Glance& glance, bool with_stack) {
  const std::vector<Frame>& frames = glance.frames;
  const Occupation occupation = OccupationOf(glance);
  const Duration ready = glance.ran + glance.queued;
  on_gpu |= glance.on_gpu;
  lasted += glance.time;
  queued += glance.queued;
  AddLine({occupation, TellingFrame(frames), glance.time, ready}, lines);
  if (with_stack) AddStack(Folded(frames), glance.time, stacks);
  AddBatchLine(glance, batch_lines);
}

void RankProfile::AddOfWorker(const Glance& glance, bool with_stack) {
  if (with_stack) AddStack(Folded(glance.frames), glance.time, worker_stacks);
  AddBatchLine(glance, batch_lines);
}

void RankProfile::NoteSteps(const StepCount& count) {
  if (count.steps == 0) return;
  if (first_step.steps == 0 || count.steps < last_step.steps)
    first_step = count;  // after a restart
  last_step = count;
}

void RankProfile::Add(const RankProfile& later) {
  NoteSteps(later.first_step);
  NoteSteps(later.last_step);
  const double weight = ToSeconds(later.lasted) / std::max(ToSeconds(lasted + later.lasted), 1e-9);
  cores = {later.cores.allowed, std::lerp(cores.used, later.cores.used, weight),
           std::lerp(cores.idle, later.cores.idle, weight)};
  id = later.id;
  on_gpu |= later.on_gpu;
  lasted += later.lasted;
  queued += later.queued;
  workers = std::max(workers, later.workers);
  new_workers += later.new_workers;
  delay_share = later.delay_share;
  in_collectives = later.in_collectives;
  for (const LineUse& line : later.lines) AddLine(line, lines);
  for (const LineUse& line : later.batch_lines) AddLine(line, batch_lines);
  for (const auto& [stack, time] : later.stacks) AddStack(stack, time, stacks);
  for (const auto& [stack, time] : later.worker_stacks) AddStack(stack, time, worker_stacks);
}

}  // namespace rankrun
