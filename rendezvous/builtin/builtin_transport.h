#pragma once

#include "rendezvous/transport.h"

namespace rankrun {

// The static and c10d backends. The launcher at the endpoint runs a Hub and is the coordinator; the
// others connect to it.
std::unique_ptr<Transport> OpenBuiltInTransport(EventLoop& loop, const RendezvousSpec& spec,
                                                Transport::Listener& listener);

}  // namespace rankrun
