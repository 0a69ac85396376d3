#pragma once

#include <optional>
#include <string>

#include "host/net.h"
#include "rendezvous/meeting.h"

namespace rankrun {

// What a c10d host remembers of a job that it handed over. Restarted while cut off from that job,
// it would otherwise begin a second one. These functions wait for the disk.
struct HandoverNote {
  Address successor;
  std::string path;
};

void WriteHandoverNote(const MeetingSpec& spec, const Address& successor);
// Nothing once join_timeout has passed since. It removes all notes that have run out.
std::optional<HandoverNote> ReadHandoverNote(const MeetingSpec& spec);

}  // namespace rankrun
