#pragma once

#include "launcher/commands/subcommand.h"

namespace rankrun {

Subcommand StacksSubcommand();

}  // namespace rankrun
