#include "rendezvous/builtin/handover_note.h"

#include <unistd.h>

#include <algorithm>

#include "base/files.h"
#include "base/json_fields.h"
#include "base/sha256.h"
#include "base/text.h"
#include "host/run_folder.h"

namespace rankrun {

namespace {

constexpr int kNoteVersion = 1;
constexpr std::string_view kNotePrefix = "handover-";

std::string NoteName(const MeetingSpec& spec) {
  const std::string key = fmt::format("{} {} {} {}", HostName(), spec.host, spec.port, spec.job);
  return fmt::format("{}{}", kNotePrefix, ToHex(Sha256(key)).substr(0, 16));
}

}  // namespace

void WriteHandoverNote(const MeetingSpec& spec, const Address& successor) {
  const auto folder = std::ranges::find_if(spec.state_folders, IsPrivateFolder);
  if (folder == spec.state_folders.end()) return;
  const Json note = Json::Object{{"version", kNoteVersion},
                                 {"host", successor.host()},
                                 {"port", successor.port()},
                                 {"until", UnixTime() + ToSeconds(spec.quorum.join_timeout)}};
  (void)WriteFileAtomically(*folder + "/" + NoteName(spec), note.Pretty());
}

std::optional<HandoverNote> ReadHandoverNote(const MeetingSpec& spec) {
  std::optional<HandoverNote> found;
  for (const std::string& folder : spec.state_folders) {
    for (const std::string& name :
         IsPrivateFolder(folder) ? ListFolder(folder) : std::vector<std::string>()) {
      if (!name.starts_with(kNotePrefix)) continue;
      const std::string path = fmt::format("{}/{}", folder, name);
      const Json note = Json::Parse(ReadFile(path, 4 * kKiB).value_or("")).value_or({});
      if (Decoded<int>(note["version"]) > kNoteVersion) continue;
      const auto successor =
          Address::Parse(Decoded<std::string>(note["host"]), Decoded<uint16_t>(note["port"]));
      if (!successor || Decoded<double>(note["until"]) < UnixTime()) {
        unlink(path.c_str());
      } else if (name == NoteName(spec)) {
        found = {*successor, path};
      }
    }
  }
  return found;
}

}  // namespace rankrun
