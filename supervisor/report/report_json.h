#pragma once

#include <string>

#include "base/json.h"
#include "supervisor/report/outcome.h"

namespace rankrun {

// The --report document, as docs/formats.md describes it.
Json MakeReport(const Outcome& outcome);
Json CauseJson(const std::optional<Account>& cause);
Json TimeJson(const std::optional<TimeUse>& use);
Json CleanupJson(const Cleanup& cleanup);

// Fails now if writing the report would fail when the job ends.
Status CheckReportPath(const std::string& path);

// The report of a job that never started.
void WriteReportOfError(const std::string& path, int exit_code, const std::string& error);
// Written by a keeper, which knows little more than that.
void WriteReportOfKilledLauncher(const std::string& path, const Cleanup& cleanup);

}  // namespace rankrun
