#pragma once

#include "launcher/subcommand.h"

namespace rankrun {

Subcommand DoctorSubcommand();

}  // namespace rankrun
