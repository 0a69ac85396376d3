#include "supervisor/diagnose/failure/fellows.h"

#include "base/text.h"
#include "supervisor/diagnose/failure/explain.h"
#include "supervisor/diagnose/failure/recognise.h"

namespace rankrun {

std::string ErrorWithoutNumbers(const FailureFacts& facts) {
  const Recognition known = Recognise(facts);
  // Ranks may notice one fault anywhere, and word it in several ways.
  if (known.row != nullptr && !known.row->why.empty()) return std::string(known.row->name);
  return WithoutNumbers(ErrorOf(facts));
}

Fellows FellowsOf(const FailureFacts& first, const std::vector<const FailureFacts*>& failures) {
  Fellows fellows{ErrorWithoutNumbers(first), {first.id.rank}, {}, first.world_size};
  for (const FailureFacts* other : failures) {
    if (other->id.rank == first.id.rank) continue;
    if (!fellows.error.empty() && ErrorWithoutNumbers(*other) == fellows.error) {
      fellows.alike.insert(other->id.rank);
    } else if (BlamesPeer(*other)) {
      fellows.victims.insert(other->id.rank);
    }
  }
  return fellows;
}

void AddFellows(const Cause& elsewhere, Cause& cause) {
  const auto* theirs = elsewhere.Find<Fellows>();
  if (theirs == nullptr || cause.Find<Fellows>() == nullptr) return;
  Fellows ours = *cause.Find<Fellows>();
  const bool is_alike = !ours.error.empty() && theirs->error == ours.error;
  if (is_alike || elsewhere.blames_peer)
    (is_alike ? ours.alike : ours.victims).insert(theirs->alike.begin(), theirs->alike.end());
  ours.victims.insert(theirs->victims.begin(), theirs->victims.end());
  cause.Set(std::move(ours));
}

}  // namespace rankrun
