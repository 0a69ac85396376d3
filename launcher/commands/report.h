#pragma once

#include "launcher/commands/subcommand.h"

namespace rankrun {

Subcommand ReportSubcommand();

}  // namespace rankrun
