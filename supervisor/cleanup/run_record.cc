#include "supervisor/cleanup/run_record.h"

#include "base/files.h"
#include "base/json.h"
#include "base/text.h"
#include "host/ipc/object.h"
#include "host/memory/process_memory.h"
#include "host/net/net.h"
#include "host/process/process.h"

namespace rankrun {
namespace {

constexpr int kRecordVersion = 1;

std::string RecordPath(const std::string& run_folder) { return run_folder + "/run.json"; }

std::string ReadLine(const std::string& path) {
  return std::string(Trim(ReadFile(path, 256).value_or("")));
}

// Old gVisor has other numbers in these links for each process, and one of them leads nowhere.
std::string NamespaceAt(const std::string& link) {
  return StatFile("/proc/self/ns/ipc", true) ? ReadLink(link).value_or("") : "";
}

std::string BootId() {
  std::string id = ReadLine("/proc/sys/kernel/random/boot_id");
  if (!id.empty()) return id;
  return fmt::format(
      "booted at {}",
      FindAmount(ReadFile("/proc/stat").value_or(""), "btime").value_or(0));  // gVisor
}

}  // namespace

RunScope CurrentScope() {
  // The kernel hands out a dead namespace's number again, so the start of its init is part of it.
  return {.host = HostName(),
          .machine_id = ReadLine("/etc/machine-id"),
          .boot_id = BootId(),
          .container = fmt::format("{} {} {}", NamespaceAt("/proc/self/ns/pid"),
                                   NamespaceAt("/proc/self/ns/ipc"),
                                   ReadProcess(1).value_or(Process()).id.started)};
}

Status WriteRunRecord(const std::string& run_folder, const RunRecord& record) {
  const Json json =
      Json::Object{{"version", kRecordVersion},
                   {"host", record.scope.host},
                   {"machine_id", record.scope.machine_id},
                   {"boot_id", record.scope.boot_id},
                   {"container", record.scope.container},
                   {"launcher", record.launcher},
                   {"started", record.started},
                   {"command", record.command},
                   {"tag", std::to_string(record.tag)},
                   {"keep", record.keep_patterns},
                   {"leave_running", record.leave_running},
                   {"cgroup", record.cgroups ? Json(record.cgroups->folder) : Json()},
                   {"cgroup_enabled_memory", record.cgroups && record.cgroups->enabled_memory}};
  return WriteFileAtomically(RecordPath(run_folder), json.Pretty());
}

Result<RunRecord> ReadRunRecord(const std::string& run_folder) {
  RANKRUN_ASSIGN(const std::string content, ReadFile(RecordPath(run_folder)));
  const Json json = Json::Parse(content).value_or({});
  const std::optional<int64_t> version = json["version"].integer();
  if (!version) return Fail("its record is damaged");
  if (*version != kRecordVersion) return Fail("its record is from a newer rankrun");
  const auto text = [&](std::string_view key) { return json[key].text().value_or(""); };
  std::optional<RankCgroups> cgroups;
  if (json["cgroup"].text())
    cgroups = RankCgroups{text("cgroup"), json["cgroup_enabled_memory"].boolean() == true};
  return RunRecord{.scope = {text("host"), text("machine_id"), text("boot_id"), text("container")},
                   .launcher = static_cast<pid_t>(json["launcher"].integer().value_or(0)),
                   .started = json["started"].number().value_or(0),
                   .command = text("command"),
                   .tag = ToNumber<uint64_t>(text("tag")).value_or(0),
                   .keep_patterns = json["keep"].texts(),
                   .cgroups = cgroups,
                   .leave_running = json["leave_running"].texts()};
}

}  // namespace rankrun
