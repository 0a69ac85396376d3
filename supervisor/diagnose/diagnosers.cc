#include "supervisor/diagnose/diagnosers.h"

namespace rankrun {

Step Diagnosers::Next(NodeSnapshot& node, Instant now) {
  Step step;
  if (node.NewsOf<news::AttemptBegan>())
    progress = ProgressDiagnoser(spec, progress.hangs().learnt());
  saves.Next(node, now, step);
  node.saves = saves.News(now);
  node.gets_further = saves.GetsFurther();
  memory.Next(node, now, step);
  if (node.attempt.is_debugged) return step;
  progress.Next(node, now, step);
  losses.Next(node, now, step);
  return step;
}

}  // namespace rankrun
