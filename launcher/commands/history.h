#pragma once

#include "launcher/commands/subcommand.h"

namespace rankrun {

Subcommand HistorySubcommand();

}  // namespace rankrun
