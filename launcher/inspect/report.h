#pragma once

#include "launcher/subcommand.h"

namespace rankrun {

Subcommand ReportSubcommand();

}  // namespace rankrun
