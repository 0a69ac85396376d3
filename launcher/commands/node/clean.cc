#include <grp.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "base/console.h"
#include "base/exit_codes.h"
#include "base/files.h"
#include "base/text.h"
#include "host/gpu/gpu_probe.h"
#include "launcher/commands/node/clean_report.h"
#include "launcher/commands/subcommand.h"

namespace rankrun {
namespace {

constexpr Duration kKillPatience = 30s;
constexpr Duration kPatienceForHolders = 5s;
constexpr int kExitSomethingSurvived = 1;

// A Slurm epilog runs as root. Becoming the job's user means that a forged record can make rankrun
// do nothing that this user could not do anyway.
Status BecomeUser(const std::optional<std::string>& chosen, const Environment& environment) {
  const std::optional<std::string> text =
      chosen || geteuid() != 0 ? chosen : LookupNonEmpty(environment, "SLURM_JOB_UID");
  if (!text) return kOk;
  const std::optional<uid_t> uid = ToNumber<uid_t>(*text);
  if (!uid || *uid == static_cast<uid_t>(-1)) {
    return Fail("{} is not a user's number; use --uid \"$(id -u NAME)\"", Quoted(*text));
  }
  if (*uid == geteuid()) return kOk;
  // The kernel shows a process's limits only to one of the same user and group.
  gid_t gid = ToNumber<gid_t>(Lookup(environment, "SLURM_JOB_GID").value_or("")).value_or(65534);
  for (const std::string& folder : StateFolderCandidates(environment, *uid)) {
    if (struct stat info{}; lstat(folder.c_str(), &info) == 0 && info.st_uid == *uid)
      gid = info.st_gid;
  }
  if (setgroups(0, nullptr) != 0 || setresgid(gid, gid, gid) != 0 ||
      setresuid(*uid, *uid, *uid) != 0) {
    return Fail("only root can clean for another user; leave out --uid");
  }
  return kOk;
}

bool Confirm() {
  (void)WriteAll(STDOUT_FILENO, "Kill these processes and remove these files? [y/N] ");
  char answer[64];
  const ssize_t length = read(STDIN_FILENO, answer, sizeof answer);
  const std::string word =
      ToLower(Trim({answer, static_cast<size_t>(std::max<ssize_t>(length, 0))}));
  return word == "y" || word == "yes";
}

void RemoveStrays(CleanResult& result) {
  result.strays_removed = true;
  result.stray_cleanup.processes = std::ssize(result.stray_processes);
  result.stray_cleanup.survivors = KillStrays(result.stray_processes, kKillPatience);
  OwnedObjects listed;
  for (const StrayObject& stray : result.stray_objects) listed[stray.object] = 0;
  result.stray_cleanup.ipc = Sweep(listed, {});
}

Result<int> RunClean(const Arguments& arguments) {
  const Environment environment = CurrentEnvironment();
  RANKRUN_TRY(BecomeUser(arguments.Last("uid"), environment));
  const bool dry_run = arguments.Has("dry-run");
  const bool json = arguments.Has("json");
  const std::vector<std::string> keep_patterns = arguments.All("keep-shm");
  if (const Status usable = CheckProcIsOurs(); !usable) {
    PrintMessageNow(usable.error().message);
    return kExitLauncherFailed;
  }

  CleanResult result{.dry_run = dry_run};
  result.runs = FinishDeadRuns(environment, {keep_patterns, kKillPatience, dry_run});
  result.stray_processes = FindStrayProcesses({}, result.runs);
  if (!result.stray_processes.empty()) {  // only their sizes need the driver
    result.stray_processes =
        FindStrayProcesses(SnapshotGpus(environment, kPatienceForHolders), result.runs);
  }
  result.stray_objects = FindStrayObjects(result.runs, keep_patterns);

  const auto print = [&](const std::string& text) {
    if (!json) (void)WriteAll(STDOUT_FILENO, text);
  };
  print(DescribeFindings(result));
  if (!result.stray_processes.empty() || !result.stray_objects.empty()) {
    const bool can_ask = !json && isatty(STDIN_FILENO) == 1 && isatty(STDOUT_FILENO) == 1;
    if (!dry_run && (arguments.Has("yes") || (can_ask && Confirm()))) RemoveStrays(result);
    print(DescribeStrayOutcome(result));
  }
  if (json) (void)WriteAll(STDOUT_FILENO, ToJson(result).Pretty());

  const bool survived = !result.stray_cleanup.survivors.empty() ||
                        std::ranges::any_of(result.runs, [](const FoundRun& run) {
                          return !run.cleanup.survivors.empty();
                        });
  return survived ? kExitSomethingSurvived : 0;
}

}  // namespace

Subcommand CleanSubcommand() {
  return {"clean",
          "[FLAGS]",
          "clean up after dead runs",
          "Ends the processes and removes the shared memory of your runs whose launcher was "
          "killed. It also\n"
          "lists GPU holders and /dev/shm files that other launchers left, and asks before it "
          "removes those.",
          {{"dry-run", "", "Show what would be done, and do nothing"},
           {"json", "", "Print JSON, and ask nothing"},
           {"yes", "", "Also remove what other launchers left, without asking", 'y'},
           {"keep-shm", "GLOB", "Shared memory and semaphores to leave"},
           {"uid", "UID", "As root, clean for this user (default: SLURM_JOB_UID)"}},
          0,
          RunClean};
}

}  // namespace rankrun
