#pragma once

#include "rendezvous/meeting.h"

namespace rankrun {

// The etcd backends. Below <etcd_prefix>/rankrun/<job>/, each node keeps <id>/state, <id>/mail.*
// and, as the chair, <id>/minutes, all on its own lease. The chair is the node whose state is
// oldest. The last minutes are also left in `ended` for a while, for nodes that are cut off.
std::unique_ptr<Meeting> OpenEtcdMeeting(EventLoop& loop, const MeetingSpec& spec,
                                         Meeting::Listener& listener);

}  // namespace rankrun
