#include "rendezvous/transport.h"

#include "base/json_fields.h"
#include "rendezvous/builtin/builtin_transport.h"
#include "rendezvous/etcd/etcd_transport.h"

namespace rankrun {

Json ToJson(const PublishedPlan& published) {
  return Json::Object{
      {"plan", published.plan},
      {"standings", Json::Object(published.statuses.begin(), published.statuses.end())},
      {"final", published.final},
      {"age", Encode(published.age)}};
}

PublishedPlan PublishedPlanFromJson(const Json& json) {
  const Json::Object& statuses = json["standings"].members();
  return {json["plan"],
          {statuses.begin(), statuses.end()},
          json["final"] == Json(true),
          Decoded<Duration>(json["age"])};
}

std::unique_ptr<Transport> Transport::Open(EventLoop& loop, const RendezvousSpec& spec,
                                           Listener& listener) {
  if (spec.backend == Backend::kEtcd) return OpenEtcdTransport(loop, spec, listener);
  return OpenBuiltInTransport(loop, spec, listener);
}

}  // namespace rankrun
