#pragma once

#include "launcher/commands/subcommand.h"

namespace rankrun {

Subcommand CleanSubcommand();

}  // namespace rankrun
