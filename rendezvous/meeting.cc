#include "rendezvous/meeting.h"

#include "base/json_fields.h"
#include "rendezvous/builtin/builtin_meeting.h"
#include "rendezvous/etcd/etcd_meeting.h"

namespace rankrun {

Json ToJson(const Minutes& minutes) {
  return Json::Object{
      {"plan", minutes.plan},
      {"standings", Json::Object(minutes.standings.begin(), minutes.standings.end())},
      {"final", minutes.final},
      {"age", Encode(minutes.age)}};
}

Minutes MinutesFromJson(const Json& json) {
  const Json::Object& standings = json["standings"].members();
  return {json["plan"],
          {standings.begin(), standings.end()},
          json["final"] == Json(true),
          Decoded<Duration>(json["age"])};
}

std::unique_ptr<Meeting> Meeting::Open(EventLoop& loop, const MeetingSpec& spec,
                                       Listener& listener) {
  if (spec.backend == Backend::kEtcd) return OpenEtcdMeeting(loop, spec, listener);
  return OpenBuiltInMeeting(loop, spec, listener);
}

}  // namespace rankrun
