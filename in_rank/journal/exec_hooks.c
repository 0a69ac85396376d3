// The calls by which a process could leave the journal or the agent behind: starting a program, and
// changing its user. They run between vfork and exec, so they use only the stack.

#include <spawn.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "in_rank/journal/interpose.h"
#include "in_rank/journal/leave_running.h"
#include "in_rank/journal/recorder.h"

// clang-format off
#define FOR_EACH_HOOK(DO) \
  DO(execve) DO(execv) DO(execvp) DO(execvpe) DO(posix_spawn) DO(posix_spawnp) \
  DO(setuid) DO(seteuid) DO(setreuid) DO(setresuid)
// clang-format on
DEFINE_NEXT(FOR_EACH_HOOK)

#define PRELOAD_IS "LD_PRELOAD="
#define PYTHONPATH_IS "PYTHONPATH="
#define AGENT_IS AGENT_VARIABLE "="

enum { kLongestVariable = 128 * 1024 };  // the kernel refuses to start a program with a longer one

static const char* own_path;

// Before the daemon can make anything that would be taken for the job's.
static void MarkIfLeftRunning(int argc, char** argv) {
  const char* patterns = getenv(LEAVE_RUNNING_VARIABLE);
  int death_signal = 0;  // only a rank's own process has one
  struct rlimit tag;
  if (patterns == NULL || prctl(PR_GET_PDEATHSIG, &death_signal) != 0 || death_signal != 0 ||
      getrlimit(RLIMIT_LOCKS, &tag) != 0 || !IsLeftRunningMark(tag.rlim_cur - 1))
    return;
  char name[16] = "";
  prctl(PR_GET_NAME, name);
  while (*patterns != '\0') {
    char pattern[256] = "";
    const size_t length = strcspn(patterns, "\n");
    strncat(pattern, patterns, length < sizeof pattern ? length : 0);
    patterns += length + (patterns[length] != '\0');
    if (!MatchesProcess(pattern, name, argc, (const char* const*)argv)) continue;
    if (IsLeftRunningMark(tag.rlim_max - 1)) --tag.rlim_max;  // this run's tag, or an outer one's
    --tag.rlim_cur;
    setrlimit(RLIMIT_LOCKS, &tag);
    return;
  }
}

__attribute__((constructor)) static void Begin(int argc, char** argv) {
  const int saved_errno = errno;
  Dl_info library;
  if (dladdr(&own_path, &library) != 0) own_path = library.dli_fname;
  MarkIfLeftRunning(argc, argv);
  errno = saved_errno;
}

static int IndexOf(char* const* environment, const char* prefix) {
  for (int at = 0; environment != NULL && environment[at] != NULL; ++at) {
    if (strncmp(environment[at], prefix, strlen(prefix)) == 0) return at;
  }
  return -1;
}

// The entry of an LD_PRELOAD that was replaced, as by the usual line for tcmalloc; or -1. One that
// was removed or emptied is respected, since the next program may have another libc.
static int ReplacedPreload(char* const* environment) {
  if (!IsRecording()) return -1;
  const int at = IndexOf(environment, PRELOAD_IS);
  const char* list = at >= 0 ? environment[at] + strlen(PRELOAD_IS) : "";
  if (*list != '\0' && IndexOf(environment, JOURNAL_VARIABLE "=") >= 0) {
    if (strstr(list, RANKRUN_JOURNAL_LIBRARY) != NULL) return -1;
    if (own_path != NULL && strlen(environment[at]) + strlen(own_path) + 2 <= kLongestVariable)
      return at;
  }
  RecordGap(kNoteLibraryDropped);
  return -1;
}

// The agent's setting, if its folder is missing from PYTHONPATH, as it is in what a Python passes
// on.
static const char* MissingAgent(char* const* environment) {
  const int at = IndexOf(environment, AGENT_IS);
  if (at < 0) return NULL;
  const char* setting = environment[at] + strlen(AGENT_IS);
  const size_t length = strcspn(setting, ":");
  const int path_at = IndexOf(environment, PYTHONPATH_IS);
  const char* path = path_at >= 0 ? environment[path_at] : "";
  const bool fits = strlen(path) + length + sizeof PYTHONPATH_IS < kLongestVariable;
  return fits && memmem(path, strlen(path), setting, length) == NULL ? setting : NULL;
}

static const char* PythonPathOf(char* const* environment) {
  const int at = IndexOf(environment, PYTHONPATH_IS);
  return at >= 0 ? environment[at] + strlen(PYTHONPATH_IS) : "";
}

static size_t CountOf(char* const* environment) {
  size_t count = 0;
  while (environment[count] != NULL) ++count;
  return count;
}

static size_t RoomToMend(char* const* environment, int replaced, const char* agent) {
  return (CountOf(environment) + 2) * sizeof *environment +
         (replaced >= 0 ? strlen(environment[replaced]) + strlen(own_path) + 2 : 0) +
         (agent != NULL ? sizeof PYTHONPATH_IS + strlen(agent) + strlen(PythonPathOf(environment))
                        : 0);
}

static char* const* Mend(char** entries, char* const* environment, int replaced,
                         const char* agent) {
  size_t count = CountOf(environment);
  memcpy(entries, environment, count * sizeof *entries);
  char* text = (char*)(entries + count + 2);
  if (replaced >= 0) {
    entries[replaced] = text;
    text = stpcpy(stpcpy(stpcpy(text, environment[replaced]), ":"), own_path) + 1;
  }
  if (agent != NULL) {
    const int at = IndexOf(environment, PYTHONPATH_IS);
    const char* rest = PythonPathOf(environment);
    const size_t length = strcspn(agent, ":") + (*rest != '\0');  // with the colon
    stpcpy(mempcpy(stpcpy(text, PYTHONPATH_IS), agent, length), rest);
    entries[at >= 0 ? (size_t)at : count++] = text;
  }
  entries[count] = NULL;
  return entries;
}

// The copy takes 8 bytes of stack for each variable, as libc's execvp does for each argument.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define RETURN_IF_REPLACED(name, environment, ...)                            \
  const int replaced = ReplacedPreload(environment);                          \
  const char* agent = MissingAgent(environment);                              \
  if (replaced >= 0 || agent != NULL) {                                       \
    char** room = __builtin_alloca(RoomToMend(environment, replaced, agent)); \
    return NEXT(name)(__VA_ARGS__, Mend(room, environment, replaced, agent)); \
  }
// NOLINTEND(bugprone-macro-parentheses)

EXPORT int execve(const char* path, char* const argv[], char* const envp[]) {
  RETURN_IF_REPLACED(execve, envp, path, argv)
  return NEXT(execve)(path, argv, envp);
}

EXPORT int execvpe(const char* file, char* const argv[], char* const envp[]) {
  RETURN_IF_REPLACED(execvpe, envp, file, argv)
  return NEXT(execvpe)(file, argv, envp);
}

EXPORT int execv(const char* path, char* const argv[]) {
  RETURN_IF_REPLACED(execve, environ, path, argv)
  return NEXT(execv)(path, argv);
}

EXPORT int execvp(const char* file, char* const argv[]) {
  RETURN_IF_REPLACED(execvpe, environ, file, argv)
  return NEXT(execvp)(file, argv);
}

#define HOOK_SPAWN(name)                                                                         \
  EXPORT int name(pid_t* pid, const char* path, const posix_spawn_file_actions_t* actions,       \
                  const posix_spawnattr_t* attributes, char* const argv[], char* const envp[]) { \
    RETURN_IF_REPLACED(name, envp, pid, path, actions, attributes, argv)                         \
    return NEXT(name)(pid, path, actions, attributes, argv, envp);                               \
  }
HOOK_SPAWN(posix_spawn)
HOOK_SPAWN(posix_spawnp)

// Before the call, since another user cannot write to the journal.
static void NoteUser(uid_t user) {
  if (user != (uid_t)-1 && user != geteuid()) RecordGap(kNoteUserChanged);
}

EXPORT int setuid(uid_t user) {
  NoteUser(user);
  return NEXT(setuid)(user);
}

EXPORT int seteuid(uid_t user) {
  NoteUser(user);
  return NEXT(seteuid)(user);
}

EXPORT int setreuid(uid_t real, uid_t effective) {
  NoteUser(effective);
  return NEXT(setreuid)(real, effective);
}

EXPORT int setresuid(uid_t real, uid_t effective, uid_t saved) {
  NoteUser(effective);
  return NEXT(setresuid)(real, effective, saved);
}
