#include "launcher/options/unattended.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/options/preloading.h"

namespace rankrun {

Status ApplyUnattendedDefaults(Settings& settings) {
  JobSpec& spec = settings.spec;
  if (!spec.rules.is_unattended) return kOk;
  const auto offer = [&](std::string_view option, const std::string& value) {
    return settings.Has(option) ? kOk : ApplyOption(option, value, kFromUnattended, settings);
  };
  std::vector<std::string> lacks;
  RANKRUN_TRY(offer("max-restarts", "5"));
  RANKRUN_TRY(offer("max-backoff", "3min"));
  RANKRUN_TRY(offer("hang-timeout", "auto"));
  if (spec.checkpoint_folder.empty()) {
    lacks.emplace_back(
        "without --checkpoint-dir it sees no saves, so it neither guards them nor counts them as "
        "progress");
  } else {
    RANKRUN_TRY(offer("recycle-at", "auto"));
  }
  // Each such recycle follows a new save.
  if (spec.memory.recycles_by_forecast) RANKRUN_TRY(offer("recycle-min-uptime", "0"));
  if (spec.uses_agent) {
    const double recycle_share = spec.memory.recycle_share > 0 ? spec.memory.recycle_share : 1;
    RANKRUN_TRY(
        offer("renew-loaders-at", fmt::format("{:.3g}%", std::min(80.0, 90 * recycle_share))));
  }
  if (spec.uses_agent && FindPreloadablePython(settings)) {
    RANKRUN_TRY(offer("preload", "auto"));
  } else if (!settings.Has("preload")) {
    lacks.emplace_back(spec.uses_agent
                           ? "restarts are cold, as it is given no Python script"
                           : "with --no-python-hook, restarts are cold and no loader is renewed");
  }
  if (!lacks.empty() && settings.node_rank.value_or(0) == 0)
    settings.warnings.push_back("--unattended: " + Join(lacks, "; "));
  return kOk;
}

}  // namespace rankrun
