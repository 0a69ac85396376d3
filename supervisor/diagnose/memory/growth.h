#pragma once

// Decides when to ask a rank's agents what grows, and weighs their answers against the growth that
// was measured meanwhile.

#include <array>
#include <deque>

#include "supervisor/model/census.h"
#include "supervisor/model/samples.h"

namespace rankrun {

// Whether all that grows has a bound, such as a cache's maxsize, that fits into the room.
bool LevelsOff(const GrowthCause& cause);

class GrowthTracker {
 public:
  struct Reading {
    Instant at;
    Usage ram;
    Bytes ram_room = 0;
    Bytes vram = 0;
    Bytes vram_room = 0;
    std::optional<Instant> steps_began_at;
  };

  // The number of a census, which is due each time the floor has taken another twelfth of the room.
  std::optional<int> Observe(const Reading& reading);
  // `workers` is how many the rank has, of which only some may have been asked.
  void Add(int64_t process, bool is_worker, int workers, const Census& census);
  const std::optional<GrowthCause>& CauseOf(Resource resource) const {
    return causes_.at(resource == Resource::kVram ? 1 : 0).cause;
  }

 private:
  struct Answer {
    bool is_worker = false;
    Census census;
  };
  struct Round {
    Reading floor;
    int workers = 0;
    std::map<int64_t, Answer> answers;
  };
  struct Conclusion {
    std::optional<GrowthCause> cause;
    int round = 0;
  };

  Reading FloorWith(const Reading& reading);
  Bytes GrowthSince(const Reading& then, Resource resource) const;
  std::vector<Grower> GrowersOf(Resource resource) const;
  std::optional<GrowthCause> Explain(Resource resource) const;
  std::optional<GrowthCause> ExplainCopying(GrowthCause cause, Bytes copied) const;
  std::optional<GrowthCause> ExplainByAllocator(GrowthCause cause, Resource resource,
                                                const Round& earlier) const;

  std::optional<Instant> steps_began_at_;
  std::optional<Instant> began_at_;
  std::deque<Reading> recent_;
  std::array<std::optional<Bytes>, 2> steps_;  // of RAM and VRAM, like the next two
  std::array<Bytes, 2> marks_{};
  std::array<Conclusion, 2> causes_;
  std::map<int, Round> rounds_;  // the latest, by number
  int first_round_ = 1;          // since the steps began
  Reading first_reading_;        // likewise
  int last_number_ = 0;
};

}  // namespace rankrun
