#pragma once

// What happens under --checkpoint-dir.

#include <sys/types.h>

#include <map>
#include <set>

#include "base/json_fields.h"

namespace rankrun {

// Something that a process of the job does under --checkpoint-dir, or a step of its training.
struct FileEvent {
  enum class Kind { kOpened, kClosed, kAdded, kMoved, kRemoved, kRead, kStep };
  Kind kind = Kind::kOpened;
  std::string path;  // below the folder
  Bytes size = 0;    // at a close, -1 if that failed
  pid_t pid = 0;
  pid_t thread = 0;
  int owner = 0;               // the same for all of one rank's writers
  bool is_background = false;  // the thread does not train
  bool replaces = false;
  int fd = -1;
  uint64_t inode = 0;
  std::string from;
  bool truncates = false;
  int64_t steps = 0;  // of its rank, in this attempt
  Bytes room = 0;     // on its disk; -1 if the file that it empties cannot be kept
};

// After kWait and kHold, the question is asked again at each poll. A signal ends only a kHold.
// With kKeepOld, the call goes on once the file that it would empty has another name. With
// kKeepBriefly, the writer itself removes that if it closes the new one at the same size.
enum class GateAnswer { kGoOn, kKeepBriefly, kKeepOld, kWait, kHold, kRefuse, kEnoughReads };

// The threads that write or train, and their open files. The second of each pair is a thread or a
// descriptor.
struct Writers {
  std::map<std::pair<pid_t, pid_t>, bool> have_ended;
  std::map<std::pair<pid_t, int>, Bytes> positions;
  bool is_changing = false;  // some call has been let through the gate, and has not returned yet
  bool has_questions = false;
};

inline constexpr size_t kMostLastWritten = 64;

// What has happened under --checkpoint-dir: on one node in one round, or in the whole job.
struct Saves {
  int count = 0;
  // Of the last whole save.
  std::string name;
  std::string main_file;
  Bytes bytes = 0;
  Duration known_after{};  // its last write
  int64_t steps = 0;       // that its attempt had made
  // Of a later one that was cut off.
  std::vector<std::string> torn;
  bool is_short = false;  // its files were closed, but are fewer or smaller than before
  std::string unsure;     // nothing shows that it is whole, or that it is not
  bool has_overwritten = false;
  bool has_kept_old = false;              // what it has written over is there under another name
  std::vector<std::string> last_written;  // weights that the attempt's end came soon after

  bool operator==(const Saves&) const = default;
};
RANKRUN_FIELDS(Saves, count, name, main_file, bytes, known_after, torn, is_short, unsure,
               has_overwritten, steps, has_kept_old, last_written)

// Which of the run's saves an attempt has read. The job's is the greatest of its nodes'.
enum class Resumption { kNone, kFromLast, kFromOtherKind, kBehind };

// How saving stands in this round: on one node, or in the whole job.
struct SaveProgress {
  std::string saving;  // a file of a save that is not whole yet
  bool holds_stop = false;
  bool is_replacing = false;  // that save has taken the last one's place, and is getting further
  int begun = 0;  // in a stop: saves since the job's last whole one. A node that lags may catch up
  bool is_gate_closed = false;  // a stop is under way, and no new save begins
  // The job's is the sum of its nodes' counts. A node's is the last such that it has trained after.
  int parts = 0;
  Resumption resumption = Resumption::kNone;
  int lost_save = 0;  // at the end: the job's count at a save that the node has since removed

  bool operator==(const SaveProgress&) const = default;
};
RANKRUN_FIELDS(SaveProgress, saving, holds_stop, is_replacing, begun, is_gate_closed, parts,
               resumption, lost_save)

// Two of the job's ranks had this file open to write it, at the same time.
struct SharedWrite {
  std::string path;
  std::set<int> ranks;
};
RANKRUN_FIELDS(SharedWrite, path, ranks)

struct SaveNews {
  std::string folder;
  Saves saves;                  // of the whole job
  std::optional<Duration> age;  // of the last whole one
  bool was_torn_read = false;   // by this attempt
  bool has_saved_here = false;
  std::optional<SharedWrite> clash;  // the first

  std::string PathOf(const std::string& name) const {
    return folder + (folder.ends_with('/') ? "" : "/") + name;
  }
};

// A restarted job trains, and does not go on from its last save.
struct NotResumed {
  std::string last_save;
  Resumption resumption = Resumption::kNone;
  bool recycles = false;
};

// Such a job was about to write over a save.
struct Overwrite {
  std::string path;
};
RANKRUN_FIELDS(Overwrite, path)

// A recycle is put off until a save.
struct AwaitedSave {
  std::string folder;
  bool gets_further = true;
  std::optional<Duration> next_in;
  std::optional<Duration> time_left;  // until the rank reaches its limit
};
RANKRUN_FIELDS(AwaitedSave, folder, gets_further, next_in, time_left)

// A recycle follows this save, so the ranks need no checkpoint signal.
struct FreshSave {
  std::string path;
};
RANKRUN_FIELDS(FreshSave, path)

// A save is about to be written over, and cannot be kept meanwhile.
struct UnkeptSave {
  std::string path;
  bool lacks_room = false;
};

// What is done under the folder, between two attempts, so that a restart finds a whole save.
struct Mending {
  std::vector<std::string> put_back;
  std::vector<std::pair<std::string, std::string>> set_aside;  // from and to
  std::optional<std::string> last_save;                        // for --resume-args
};

struct NoCheckpointHandler {
  int signal = 0;
};

}  // namespace rankrun
