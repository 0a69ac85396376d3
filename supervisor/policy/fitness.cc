#include "supervisor/policy/fitness.h"

#include "base/text.h"

namespace rankrun {

namespace {

// It is the last seat, so that no GPU which the job uses gets another number.
std::optional<int> SeatSpare(int bad_index, const std::set<int>& bad, std::vector<GpuSeat>& seats) {
  while (!seats.empty() && !seats.back().is_used &&
         (!seats.back().is_free || bad.contains(seats.back().index)))
    seats.pop_back();
  const auto seat = std::ranges::find(seats, bad_index, &GpuSeat::index);
  if (seat == seats.end() || seats.back().is_used) return std::nullopt;
  *seat = seats.back();
  seat->is_used = true;
  seats.pop_back();
  return seat->index;
}

}  // namespace

Fitness ReviewHardware(const std::optional<Cause>& failure, const std::vector<Xid>& xids,
                       std::vector<GpuSeat>& seats) {
  std::set<int> bad;
  for (const Xid& xid : xids) {
    if (KnownXidNumbered(xid.number).of == FailureClass::kNode) bad.insert(xid.gpu);
  }
  const bool is_of_node = failure && ClassOf(*failure) == FailureClass::kNode;
  const auto* own = failure ? failure->Find<RanksGpu>() : nullptr;
  if (is_of_node && own != nullptr) bad.insert(own->index);
  for (GpuSeat& seat : seats) seat.is_used |= own != nullptr && own->index == seat.index;
  // One that fails at its first use is never seen on a GPU. By custom, local rank N takes GPU N.
  const auto* error = is_of_node ? failure->Find<Recognised>() : nullptr;
  const KnownFailure* row = error != nullptr ? KnownFailureNamed(error->name) : nullptr;
  const size_t place = failure && failure->rank ? failure->rank->local_rank : seats.size();
  const bool is_presumed = bad.empty() && row != nullptr &&
                           row->role == KnownFailure::Role::kGpuFault && place < seats.size();
  if (is_presumed) bad.insert(seats[place].index);
  Fitness fitness;
  for (const GpuSeat& seat : seats) {
    if (!seat.is_used || !bad.contains(seat.index)) continue;
    BadGpu& gpu = fitness.gpus.emplace_back(BadGpu{seat.index, seat.uuid});
    for (const Xid& xid : xids) {
      if (xid.gpu == gpu.index) gpu.xids.push_back(xid.number);
    }
  }
  for (BadGpu& gpu : fitness.gpus) gpu.spare = SeatSpare(gpu.index, bad, seats);
  // An admin is sent only after a GPU that was seen to fail.
  if (is_presumed && !WhyUnfit(fitness).empty()) fitness.gpus.clear();
  if (row != nullptr && fitness.gpus.empty()) fitness.fault = row->name;
  return fitness;
}

std::string WhyUnfit(const Fitness& fitness) {
  for (const BadGpu& gpu : fitness.gpus) {
    if (gpu.spare) continue;
    std::string text = fmt::format("its GPU {} ({}) has had a hardware error", gpu.index, gpu.uuid);
    for (const int xid : gpu.xids) text += fmt::format(", Xid {}", xid);
    return text;
  }
  const KnownFailure* row = KnownFailureNamed(fitness.fault);
  return row != nullptr ? std::string(row->why.substr(0, row->why.find(';'))) : "";
}

}  // namespace rankrun
