#pragma once

#include "launcher/commands/subcommand.h"

namespace rankrun {

Subcommand DoctorSubcommand();

}  // namespace rankrun
