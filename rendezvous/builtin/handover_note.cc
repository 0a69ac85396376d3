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

constexpr Duration kPatienceWithDisk = 2s;

struct Note {
  Address successor;
  std::string path;
};

std::string NoteName(const RendezvousSpec& spec) {
  const std::string key = fmt::format("{} {} {} {}", HostName(), spec.host, spec.port, spec.job);
  return fmt::format("{}{}", kNotePrefix, ToHex(Sha256(key)).substr(0, 16));
}

bool WriteNote(const RendezvousSpec& spec, const Address& successor) {
  const auto folder = std::ranges::find_if(spec.state_folders, IsPrivateFolder);
  if (folder == spec.state_folders.end()) return false;
  const Json note = Json::Object{{"version", kNoteVersion},
                                 {"host", successor.host()},
                                 {"port", successor.port()},
                                 {"until", UnixTime() + ToSeconds(spec.quorum.join_timeout)}};
  return static_cast<bool>(WriteFileAtomically(*folder + "/" + NoteName(spec), note.Pretty()));
}

// It removes all notes that have run out.
std::optional<Note> ReadNote(const RendezvousSpec& spec) {
  std::optional<Note> found;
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

}  // namespace

void HandoverNote::Write(const Address& successor, const std::function<void()>& then) {
  background_.Run<bool>(
      kPatienceWithDisk, [spec = spec_, successor] { return WriteNote(spec, successor); },
      [then](std::optional<bool> /*written*/) { then(); });
}

void HandoverNote::FindOldJob(const std::function<void(const Result<OldJob>&)>& then) {
  background_.Run<std::optional<Note>>(
      kPatienceWithDisk, [spec = spec_] { return ReadNote(spec); },
      [this, then](const std::optional<std::optional<Note>>& read) {
        const std::optional<Note> note = read.value_or(std::nullopt);
        note ? Ask(note->successor, note->path, then) : then(OldJob::kNone);
      });
}

void HandoverNote::Ask(const Address& successor, const std::string& path,
                       const std::function<void(const Result<OldJob>&)>& then) {
  dialer_.Connect({successor}, [this, successor, path, then](const Result<Fd>& connection) {
    if (connection) return then(OldJob::kRunning);
    if (connection.error().number != ECONNREFUSED) {
      return then(
          Fail("this machine handed the job to {}, which does not answer; if the job has ended "
               "there, remove {}",
               successor.host(), path));
    }
    background_.Run<int>(
        kPatienceWithDisk, [path] { return unlink(path.c_str()); },
        [then](std::optional<int> /*result*/) { then(OldJob::kNone); });
  });
}

void HandoverNote::Cancel() {
  background_.Cancel();
  dialer_.Cancel();
}

}  // namespace rankrun
