#pragma once

#include "rendezvous/meeting.h"

namespace rankrun {

// The static and c10d backends. The launcher at the endpoint runs a Hub and is the chair; the
// others connect to it.
std::unique_ptr<Meeting> OpenBuiltInMeeting(EventLoop& loop, const MeetingSpec& spec,
                                            Meeting::Listener& listener);

}  // namespace rankrun
