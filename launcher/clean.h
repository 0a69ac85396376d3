#pragma once

#include "launcher/subcommand.h"

namespace rankrun {

Subcommand CleanSubcommand();

}  // namespace rankrun
