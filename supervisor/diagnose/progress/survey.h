#pragma once

// How a node answers a survey.

#include "supervisor/model/snapshot.h"

namespace rankrun {

// What must be brought up to date first.
Inspection InspectionFor(const Survey& question);
// All topics but kPace and kFigures.
Survey AnswerTo(Survey question, const NodeSnapshot& node, Instant now);

}  // namespace rankrun
