#pragma once

#include "launcher/subcommand.h"

namespace rankrun {

Subcommand StacksSubcommand();

}  // namespace rankrun
