#pragma once

// The words for what happens to memory. Pure.

#include <optional>
#include <string>
#include <vector>

#include "supervisor/policy/events.h"
#include "supervisor/policy/forecast.h"

namespace rankrun {

enum class Resource { kRam, kVram };

// One rank's use of one resource at one moment.
struct MemoryScene {
  Resource resource = Resource::kRam;
  int rank = 0;
  Usage usage;
  std::optional<Trend> trend;
  std::string where;  // for VRAM, which the parts of `usage` say nothing about
  bool recycles = false;
};

// The `where`, `trend` and `try` lines.
std::vector<Detail> Diagnose(const MemoryScene& scene);

// The event for a mark that was passed. Under --on-budget warn, `enforced` is false.
Event EventFor(Crossing crossing, const MemoryScene& scene, Bytes budget, bool enforced,
               bool steep);

// `limit` completes "it reaches ...".
event::Noticed LeakNotice(MemoryScene scene, const Leak& leak, const std::string& limit);

std::string BudgetName(Resource resource, Bytes budget);

}  // namespace rankrun
