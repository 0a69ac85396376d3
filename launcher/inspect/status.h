#pragma once

#include "launcher/subcommand.h"

namespace rankrun {

Subcommand StatusSubcommand();

}  // namespace rankrun
