#include "host/ipc/journal.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files.h"
#include "base/text.h"
#include "host/process/process.h"

namespace rankrun {
namespace {

constexpr size_t kCompactAbove = 256 * kKiB;
constexpr off_t kReserve = 64 * kKiB;
constexpr size_t kLongestRecord = 2 * kKiB;
// An intent with no outcome proves an object that was born this soon after it: its process was
// killed between the call and the record.
constexpr uint64_t kIntentHoldsFor = std::chrono::nanoseconds(250ms).count();

std::string Record(JournalOp op, const IpcObject& object, int rank, uint64_t token = 0) {
  return fmt::format("{0}{1} {2} {3} {4} {5} {6} {7} {8}${0}", '\0', static_cast<char>(op),
                     static_cast<char>(object.kind), rank, token, object.device, object.inode,
                     object.birth, object.path);
}

std::string NoteRecord(JournalNote note, const IpcObject& fields = {}) {
  std::string record = Record(kJournalCreated, fields, 0);
  record[3] = static_cast<char>(note);
  return record;
}

// The job can write to its journal, so a record must name a place where such an object can be.
bool IsPlausible(const IpcObject& object) {
  if (object.is_sysv()) return true;
  if (object.kind == kIpcTempFolder) {
    return object.path.starts_with('/') && IsLibraryTempFolder(BaseName(object.path).c_str());
  }
  if (object.kind == kIpcTempFile)
    return object.path.starts_with('/') && IsLibraryTempFile(BaseName(object.path).c_str());
  return ParentOf(object.path) + "/" == SHM_FOLDER;
}

// A segment's intent has its creator's pid in place of its id, and its birth is known to a second.
std::optional<IpcObject> MadeAfter(IpcObject intent) {
  if (intent.is_sysv()) {
    for (const SysvSegment& segment : ListSysvSegments()) {
      if (static_cast<uint64_t>(segment.creator) == intent.inode &&
          std::to_string(segment.key) == intent.path &&
          segment.changed + kSecondInNanoseconds > intent.birth &&
          segment.changed <= intent.birth + kIntentHoldsFor) {
        intent.inode = segment.id;
        return intent;
      }
    }
    return std::nullopt;
  }
  const std::optional<FileFacts> file = StatFile(intent.path);
  if (!file || file->born_by() < intent.birth || file->born_by() > intent.birth + kIntentHoldsFor)
    return std::nullopt;
  return IpcObject{intent.kind, intent.path, file->device, file->inode, file->birth};
}

}  // namespace

std::string JournalPath(const std::string& run_folder) { return run_folder + "/journal"; }

void AppendToJournal(const std::string& path, const IpcObject& object, int rank) {
  (void)WriteExistingFile(path, Record(kJournalCreated, object, rank));
}

void NoteInJournal(const std::string& path, JournalNote gap) {
  (void)WriteExistingFile(path, NoteRecord(gap));
}

Journal::Journal(std::string path)
    : path_(std::move(path)),
      file_(open(path_.c_str(), O_RDONLY | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0600)) {}

std::string Journal::spare_path() const {
  return ProcPath(getpid(), fmt::format("fd/{}", file_.get()));
}

void Journal::Close() {
  const std::lock_guard lock(mutex_);
  file_.Reset();
}

void Journal::Reserve() {
  if (const Result<Fd> file = Open(path_, O_WRONLY))
    fallocate(file->get(), FALLOC_FL_KEEP_SIZE, lseek(file->get(), 0, SEEK_END), kReserve);
}

size_t Journal::CatchUp() {
  const std::lock_guard lock(mutex_);
  return ReadToEnd(file_, nullptr);
}

size_t Journal::TryCatchUp() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  return lock ? ReadToEnd(file_, nullptr) : 0;
}

size_t Journal::ReadToEnd(const Fd& file, std::string* copy) {
  struct stat info {};
  fstat(file.get(), &info);
  if ((info.st_mode & kJournalLostRecord) != 0) gaps_.insert(kNoteRecordLost);
  // Only up to the present end: writers could keep ahead for ever.
  const off_t end = info.st_size;
  const size_t start = size_;
  std::set<uint64_t> settled_early;
  while (static_cast<off_t>(size_) < end) {
    char chunk[64 * kKiB];
    const ssize_t got = pread(file.get(), chunk, sizeof chunk, static_cast<off_t>(size_));
    if (got <= 0) break;
    size_ += got;
    const std::string text = std::exchange(partial_, {}).append(chunk, got);
    const std::vector<std::string_view> records = Split(text, '\0');
    for (size_t at = 0; at + 1 < records.size(); ++at) Take(records[at], settled_early);
    partial_ = records.back().substr(0, kLongestRecord);
    if (copy != nullptr) *copy += text.substr(0, text.size() - records.back().size());
  }
  return size_ - start;
}

void Journal::Take(std::string_view record, std::set<uint64_t>& settled_early) {
  if (record.size() < 4 || !record.ends_with('$')) return;
  const char op = record[0];
  const std::string_view kind = record.substr(2, 1);
  IpcObject object;
  record = record.substr(4, record.size() - 5);
  uint64_t rank = 0;
  uint64_t token = 0;
  for (uint64_t* field : {&rank, &token, &object.device, &object.inode, &object.birth}) {
    const size_t space = record.find(' ');
    const std::optional<uint64_t> number = ToNumber<uint64_t>(record.substr(0, space));
    if (!number || space == std::string_view::npos) return;
    *field = *number;
    record.remove_prefix(space + 1);
  }
  object.path = record;
  if (Contains("fueoxw", kind) && op == kJournalCreated)
    TakeNote(static_cast<JournalNote>(kind[0]), object);
  if (!Contains("msdtMS", kind)) return;
  object.kind = static_cast<IpcKind>(kind[0]);
  if (!IsPlausible(object)) return;
  if (op == kJournalIntent) {
    // Compaction can put an intent behind its outcome.
    if (!settled_early.contains(token)) intents_[token] = {object, static_cast<int>(rank)};
    return;
  }
  if (intents_.erase(token) == 0) settled_early.insert(token);
  if (op != kJournalCreated) return;
  if (object.kind == kIpcSharedMemory) made_.Add(object.inode);
  if (!SizeIfPresent(object)) return;
  objects_[object] = static_cast<int>(rank);
  if (new_objects_) (*new_objects_)[object] = static_cast<int>(rank);
}

void Journal::TakeNote(JournalNote note, const IpcObject& fields) {
  if (note == kNoteOwnFile) {
    made_.Add(fields.inode);
  } else if (note == kNoteSetUser) {
    set_users_[{static_cast<int>(fields.inode), ToNumber<pid_t>(fields.path).value_or(0)}] =
        fields.birth;
  } else {
    gaps_.insert(note);
  }
}

OwnedObjects Journal::ProvenByIntent() const {
  OwnedObjects proven;
  for (const auto& [token, intent] : intents_) {
    if (const std::optional<IpcObject> made = MadeAfter(intent.object)) proven[*made] = intent.rank;
  }
  return proven;
}

OwnedObjects Journal::objects() {
  const std::lock_guard lock(mutex_);
  OwnedObjects all = objects_;
  all.merge(ProvenByIntent());
  return all;
}

OwnedObjects Journal::TakeNewObjects() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return {};
  if (!new_objects_) new_objects_ = objects_;
  return std::exchange(*new_objects_, {});
}

SetUsers Journal::set_users() {
  const std::lock_guard lock(mutex_);
  return set_users_;
}

std::set<JournalNote> Journal::gaps() {
  const std::lock_guard lock(mutex_);
  return gaps_;
}

std::optional<bool> Journal::Made(uint64_t inode) {
  const std::lock_guard lock(mutex_);
  if (made_.Has(inode)) return true;
  // Static programs are common as helpers, and rare as makers of shared memory.
  return gaps_.size() > gaps_.count(kNoteStaticProgram) ? std::nullopt : std::optional(false);
}

void Journal::ForgetWhatIsGone() {
  const std::lock_guard lock(mutex_);
  std::erase_if(objects_, [](const auto& entry) { return !SizeIfPresent(entry.first); });
  const InodeSet made = std::exchange(made_, {});
  for (const std::string& name :
       made.empty() ? std::vector<std::string>() : ListFolder(SHM_FOLDER)) {
    if (const auto file = StatFile(SHM_FOLDER + name); file && made.Has(file->inode))
      made_.Add(file->inode);
  }
}

bool Journal::NeedsRewrite() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || Clock::now() < rewrite_failed_at_ + 1s) return false;
  struct stat info {};
  return size_ >= kCompactAbove + 2 * size_after_rewrite_ ||
         (fstat(file_.get(), &info) == 0 && info.st_nlink == 0);
}

std::string Journal::LiveRecords() {
  std::erase_if(objects_, [](const auto& entry) { return !SizeIfPresent(entry.first); });
  std::erase_if(set_users_, [](const auto& entry) { return !PidExists(entry.first.second); });
  const auto now = static_cast<uint64_t>(UnixTime() * 1e9);
  std::erase_if(intents_, [&](const auto& entry) {
    const IpcObject& object = entry.second.object;
    return now > object.birth + 2 * kIntentHoldsFor && !MadeAfter(object);
  });
  std::string live;
  for (const auto& [object, rank] : objects_) live += Record(kJournalCreated, object, rank);
  for (const auto& [token, intent] : intents_) {
    live += Record(kJournalIntent, intent.object, intent.rank, token);
  }
  for (const auto& [use, time] : set_users_) {
    live += NoteRecord(kNoteSetUser, {.path = std::to_string(use.second),
                                      .inode = static_cast<uint64_t>(use.first),
                                      .birth = time});
  }
  for (const JournalNote gap : gaps_) live += NoteRecord(gap);
  return live;
}

void Journal::Rewrite() {
  const std::lock_guard lock(mutex_);
  const std::string live = LiveRecords();
  const std::string draft = path_ + ".new";
  const Fd old(fcntl(file_.get(), F_DUPFD_CLOEXEC, 0));
  const Result<Fd> next = Open(draft, O_RDWR | O_CREAT | O_TRUNC | O_APPEND, 0600);
  if (!old || !next || !WriteAll(next->get(), live) || rename(draft.c_str(), path_.c_str()) != 0) {
    rewrite_failed_at_ = Clock::now();
    return;
  }
  dup3(next->get(), file_.get(), O_CLOEXEC);  // the spare path holds its number
  std::string late;
  ReadToEnd(old, &late);
  (void)WriteAll(next->get(), late);
  partial_.clear();
  size_ = size_after_rewrite_ = live.size();
  Reserve();
}

}  // namespace rankrun
