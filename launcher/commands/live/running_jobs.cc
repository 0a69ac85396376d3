#include "launcher/commands/live/running_jobs.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <functional>

#include "base/files.h"
#include "base/text.h"
#include "host/net/local_socket.h"
#include "host/run_folder.h"
#include "launcher/commands/layout.h"
#include "supervisor/cleanup/run_record.h"
#include "supervisor/history/past_runs.h"

namespace rankrun {
namespace {

constexpr Duration kTimeForStatus = 3s;

Result<Fd> Send(const std::string& path, const std::string& request) {
  RANKRUN_ASSIGN(Fd socket, ConnectLocally(path));
  send(socket.get(), (request + "\n").data(), request.size() + 1, MSG_NOSIGNAL);
  return socket;
}

Result<Json> Receive(const Fd& socket, Instant give_up_at) {
  std::string text;
  while (true) {
    char chunk[64 * kKiB];
    const ssize_t got = recv(socket.get(), chunk, sizeof chunk, 0);
    if (got > 0) {
      text.append(chunk, got);
    } else if (got == 0 || errno != EAGAIN) {
      return text.empty() ? Error{"the job has ended", ECONNRESET} : Json::Parse(text);
    } else if (Clock::now() >= give_up_at) {
      return Fail("its launcher does not answer; it may be paused");
    } else {
      pollfd readable{.fd = socket.get(), .events = POLLIN};
      poll(&readable, 1, 100);
    }
  }
}

std::string NameOf(const JobStatus& job) {
  return job.id.empty() ? std::to_string(job.pid) : job.id;
}

// The history knows a job of several nodes by the id of its first launcher.
Result<std::vector<RunningJob>> FindThroughHistory(const std::string& id,
                                                   std::vector<RunningJob> all) {
  const Result<PastRun> run = FindPastRun(id);
  if (!run || !run->IsNamed(id))
    return Fail(
        "no job of yours here has {} as its id, pid or run id, or in its command; see rankrun "
        "status",
        Quoted(id));
  std::erase_if(all, [&](const RunningJob& job) { return !run->IsNamed(NameOf(job.status)); });
  if (!all.empty()) return all;
  if (!run->is_running()) return Fail("job {0} has ended; see rankrun history {0}", run->id);
  return Fail("job {} runs on {}; ask there", run->id,
              Printable(Decoded<std::string>(run->main().header["host"])));
}

std::vector<RunningJob> AskAll() {
  std::vector<std::pair<std::string, Fd>> asked;
  for (const std::string& parent : StateFolderCandidates(CurrentEnvironment(), geteuid())) {
    for (const std::string& name :
         IsPrivateFolder(parent) ? ListFolder(parent) : std::vector<std::string>()) {
      const std::string path = fmt::format("{}/{}/{}", parent, name, kControlSocket);
      if (Result<Fd> socket = Send(path, "status")) asked.emplace_back(path, std::move(*socket));
    }
  }
  std::vector<RunningJob> jobs;
  const Instant give_up_at = Clock::now() + kTimeForStatus;
  for (const auto& [path, socket] : asked) {
    const Result<Json> answer = Receive(socket, give_up_at);
    if (!answer && answer.error().number == ECONNRESET) continue;
    RunningJob& job = jobs.emplace_back(RunningJob{path, Decoded<JobStatus>(answer.value_or({}))});
    const pid_t pid = PeerOfLocal(socket.get()).pid;
    job.shares_our_pids = pid == job.status.pid;
    if (pid != 0) job.status.pid = pid;
    if (answer) continue;
    const RunRecord record = ReadRunRecord(ParentOf(path)).value_or({});
    job.status = {.host = record.scope.host,
                  .pid = pid,
                  .command = record.command,
                  .state = "not answering",
                  .uptime_seconds = UnixTime() - record.started};
  }
  std::ranges::sort(jobs, std::greater(),
                    [](const RunningJob& job) { return job.status.uptime_seconds; });
  return jobs;
}

}  // namespace

std::string Title(const JobStatus& job) {
  return Printable(fmt::format("job {}  {}", NameOf(job), job.command));
}

Result<std::vector<RunningJob>> FindRunningJobs(const std::optional<std::string>& wanted) {
  const std::vector<RunningJob> all = AskAll();
  if (!wanted) return all;
  const std::function<bool(const JobStatus&)> tests[] = {
      [&](const JobStatus& job) {
        return job.id == *wanted || std::to_string(job.pid) == *wanted || job.run_id == *wanted;
      },
      [&](const JobStatus& job) {
        return job.id.starts_with(*wanted) || job.run_id.starts_with(*wanted);
      },
      [&](const JobStatus& job) { return Contains(job.command, *wanted); }};
  for (const auto& fits : tests) {
    std::vector<RunningJob> found;
    std::ranges::copy_if(all, std::back_inserter(found), fits, &RunningJob::status);
    if (!found.empty()) return found;
  }
  return FindThroughHistory(*wanted, all);
}

Result<RunningJob> FindOneRunningJob(const std::optional<std::string>& wanted) {
  RANKRUN_ASSIGN(const std::vector<RunningJob> jobs, FindRunningJobs(wanted));
  if (jobs.empty()) return Fail("no job of yours is running here");
  if (jobs.size() == 1) return jobs[0];
  std::vector<std::string> names;
  names.reserve(jobs.size());
  for (const RunningJob& job : jobs)
    names.push_back(fmt::format("{} for {} {}", NameOf(job.status), Quoted(job.status.command),
                                DescribePlace(job.status.folder, "")));
  return Fail("several jobs fit; give one's id: {}", JoinSome(names, names.size(), 8));
}

Result<Json> AskJob(const RunningJob& job, const std::string& request, Duration patience) {
  RANKRUN_ASSIGN(const Fd socket, Send(job.socket_path, request));
  return Receive(socket, Clock::now() + patience);
}

}  // namespace rankrun
