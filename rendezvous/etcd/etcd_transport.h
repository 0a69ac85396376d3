#pragma once

#include "rendezvous/transport.h"

namespace rankrun {

// The etcd backends. Below <etcd_prefix>/rankrun/<job>/, each node keeps <id>/state, <id>/mail.*
// and, as the coordinator, <id>/minutes (the plan), all on its own lease. The coordinator is the
// node whose state is oldest. The last plan is also left in `ended` for a while, for nodes that are
// cut off.
std::unique_ptr<Transport> OpenEtcdTransport(EventLoop& loop, const RendezvousSpec& spec,
                                             Transport::Listener& listener);

}  // namespace rankrun
