#pragma once

#include "base/fd.h"
#include "host/environment.h"
#include "host/process/process.h"

namespace rankrun {

// A shell command that runs beside the job, in a session of its own. The caller reaps it.
class SideCommand {
 public:
  static Result<SideCommand> Start(const std::string& command, const Environment& environment,
                                   std::string_view input);

  const ProcessId& id() const { return id_; }
  // With all that it has started in its group.
  void Kill() const;
  // Of its output, which goes nowhere else.
  std::string LastLine() const;

 private:
  ProcessId id_;
  Fd output_;
};

}  // namespace rankrun
