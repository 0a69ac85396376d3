#pragma once

#include "launcher/commands/subcommand.h"

namespace rankrun {

Subcommand StatusSubcommand();

}  // namespace rankrun
