#include "supervisor/diagnose/saves/tally.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/text.h"
#include "supervisor/diagnose/saves/names.h"

namespace rankrun {

namespace {

constexpr size_t kMostTorn = 8;
constexpr Duration kWaitForOtherNodes = 10s;

SaveProgress Merged(const SaveTally::Nodes& nodes) {
  SaveProgress all{.is_gate_closed = true};
  for (const auto& [id, node] : nodes) {
    const SaveProgress& own = node->save_progress;
    all.saving = std::max(all.saving, own.saving);
    all.begun = std::max(all.begun, own.begun);
    all.holds_stop |= own.holds_stop;
    all.is_replacing |= own.is_replacing;
    all.is_gate_closed &= own.is_gate_closed || node->done;
    all.resumption = std::max(all.resumption, own.resumption);
    all.parts += node->saves.count;
  }
  return all;
}

// One that raises in mid-save closes its file like any other, and that even has its end.
bool HasFailedInSave(const NodeState& node) {
  return node.failure && (node.failure->Find<FailedWrite>() != nullptr ||
                          (Contains(node.failure->traceback, "torch/serialization.py") &&
                           Contains(node.failure->traceback, ", in save\n")));
}

bool HasFailedToWrite(const NodeState& node, const std::string& save) {
  const auto* write = node.failure ? node.failure->Find<FailedWrite>() : nullptr;
  return write != nullptr && !save.empty() && Contains(write->path + "/", "/" + save + "/");
}

void NoteEnd(const SaveTally::Nodes& nodes, bool is_unattended, Saves& job) {
  // What an earlier attempt tore has been set aside since.
  if (is_unattended && (!job.has_overwritten || job.has_kept_old)) job.torn.clear();
  job.last_written.clear();
  for (const auto& [id, node] : nodes)
    std::ranges::copy(node->saves.last_written, std::back_inserter(job.last_written));
  job.last_written.resize(std::min(job.last_written.size(), kMostLastWritten));
}

void AddDamage(const SaveTally::Nodes& nodes, Saves& job) {
  std::vector<std::string> torn;
  bool is_short = true;
  bool has_kept_old = false;

  for (const auto& [id, node] : nodes) {
    const Saves& own = node->saves;
    torn.insert(torn.end(), own.torn.begin(), own.torn.end());
    is_short &= own.torn.empty() || (own.is_short && !HasFailedInSave(*node));

    job.has_overwritten |=
        job.count > 0 && (own.has_overwritten || node->save_progress.lost_save == job.count);
    has_kept_old |= own.has_kept_old;
    if (!own.unsure.empty()) job.unsure = own.unsure;
    if (!HasFailedToWrite(*node, own.unsure)) continue;
    torn.push_back(own.unsure);
    is_short = false;
  }
  // It holds for as long as the damage that it makes up for is told.
  job.has_kept_old =
      has_kept_old || (job.has_kept_old && (job.has_overwritten || !job.torn.empty()));

  torn.resize(std::min(torn.size(), kMostTorn));
  if (torn.empty()) return;
  std::tie(job.torn, job.is_short) = std::tie(torn, is_short);
  job.unsure.clear();
}

}  // namespace

void SaveTally::BeginRound() {
  for (auto& [id, saves] : counted_) saves.count = 0;
  partial_since_.reset();
  parts_told_ = 0;
  saving_.clear();
}

SaveTally::Parts SaveTally::NewParts(const Nodes& nodes) {
  Parts parts;
  for (const auto& [id, node] : nodes) {
    const Saves& saves = node->saves;
    if (saves.count > counted_[id].count && (!parts.largest || saves.bytes > parts.largest->bytes))
      parts.largest = &saves;
  }
  for (const auto& [id, node] : nodes) {
    const int added = node->saves.count - counted_[id].count;
    // Not a node that keeps only its generators' states, or some other output.
    if (added <= 0 || 4 * node->saves.bytes < std::max(largest_part_, parts.largest->bytes))
      continue;
    parts.are_level &= parts.writers++ == 0 || added == parts.saves;
    parts.saves = std::max(parts.saves, added);
    parts.has_overwritten |= node->saves.name == counted_[id].name;
  }
  return parts;
}

std::optional<Instant> SaveTally::Update(const Nodes& nodes, bool has_lost_node, Plan& plan,
                                         Instant now) {
  Saves& job = plan.saves;
  SaveProgress progress = Merged(nodes);
  const auto all = [&](const auto& holds) {
    return std::ranges::all_of(nodes, [&](const auto& one) { return holds(*one.second); });
  };
  if (progress.resumption == Resumption::kFromOtherKind) largest_part_ = 0;
  const auto [largest, added, writers, are_level, has_overwritten] = NewParts(nodes);
  const int count = static_cast<int>(nodes.size());
  const bool has_all_parts = writers >= std::min(writers_ > 0 ? writers_ : count, count);
  const bool is_over = all([](const NodeState& node) { return node.done; });
  const bool is_confirmed =
      all([&](const NodeState& node) { return node.save_progress.parts == progress.parts; });
  // If the usual writers are level, what any of them is still writing is the next save.
  const bool is_intact =
      (writers_ > 0 && are_level) || (progress.saving.empty() && all([](const NodeState& node) {
                                        return node.saves.torn.empty() && node.saves.unsure.empty();
                                      }));
  const bool is_whole = count == 1 || all([](const NodeState& node) { return node.succeeded; }) ||
                        (is_intact && (is_confirmed ? has_all_parts || writers_ == 0
                                                    : is_over && has_all_parts && are_level));
  if (!has_lost_node) saving_ = progress.saving;
  if (std::exchange(parts_told_, progress.parts) < progress.parts) part_told_at_ = now;
  if (writers > 0 && is_whole && !has_lost_node) {
    job = {job.count + added,
           largest->name,
           largest->main_file,
           largest->bytes,
           largest->known_after + (now - part_told_at_),
           largest->steps};
    std::tie(writers_, largest_part_) = std::pair(writers, count > 1 ? largest->bytes : 0);
    for (const auto& [id, node] : nodes) counted_[id] = node->saves;
    partial_since_.reset();
  } else if (is_over && (writers > 0 || (has_lost_node && !saving_.empty()))) {
    job.unsure = writers > 0 ? largest->name : saving_;
    job.has_overwritten |= has_overwritten || (job.count > 0 && IsWithin(job.unsure, job.name));
  } else if (writers > 0 && !has_all_parts && !has_lost_node) {
    const Instant until =
        (partial_since_ = partial_since_.value_or(now)).value() + kWaitForOtherNodes;
    progress.holds_stop |= progress.is_gate_closed && now < until;
  }
  if (is_over && !nodes.empty()) NoteEnd(nodes, plan.is_unattended, job);
  AddDamage(nodes, job);
  // Every node hears of each change of the plan, so it changes only when they have to act.
  progress.saving.clear();
  if (!is_intact || (!has_all_parts && writers_ > 0)) progress.parts = plan.save_progress.parts;
  plan.save_progress = progress;
  if (!progress.holds_stop || !partial_since_) return std::nullopt;
  return *partial_since_ + kWaitForOtherNodes;
}

}  // namespace rankrun
