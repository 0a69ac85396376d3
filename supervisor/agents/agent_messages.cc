#include "supervisor/agents/agent_messages.h"

#include <algorithm>

#include <utility>
#include "base/result.h"
#include "base/text.h"

namespace rankrun {

namespace {

constexpr size_t kLongestTraceback = 16 * kKiB;

std::string JoinEnds(std::string_view head, Bytes left_out, std::string_view tail) {
  std::string text = fmt::format(
      "{}{}{}", head,
      left_out > 0 ? fmt::format("\n[... {} left out ...]\n", FormatSize(left_out)) : "", tail);
  while (text.ends_with('\n')) text.pop_back();
  return text;
}

AgentMessage ParseMessage(std::string_view text) {
  const std::vector<std::string_view> fields = Split(text, '\3');
  AgentMessage message{std::string(fields[0])};
  for (const std::string_view field : fields) {
    if (const size_t equals = field.find('='); equals != std::string_view::npos)
      message.facts.emplace(field.substr(0, equals), field.substr(equals + 1));
  }
  return message;
}

PythonFailure FailureIn(const AgentMessage& message, Instant now) {
  const Instant at(FromSeconds(std::clamp(ToDecimal(message.Text("at")).value_or(0), 0.0, 1e9)));
  // Its clock is ours, unless it is in another time namespace.
  PythonFailure failure{
      at <= now && now - at < 1min ? at : now, message.kind == "raised",
      message.Small("status").value_or(1),
      JoinEnds(message.Text("head"), message.Large("left_out"), message.Text("tail"))};
  if (const std::string error = message.Text("write"); !error.empty()) {
    using enum FailedWrite::Error;
    failure.write = {error == "quota"  ? kQuota
                     : error == "full" ? kFull
                                       : kUnknown,
                     message.Text("path"),
                     message.Text("mount"),
                     message.Large("free"),
                     message.Large("size"),
                     message.Small("no_inodes") == 1};
  }
  if (const auto pid = static_cast<pid_t>(message.Large("worker")); pid > 0) {
    failure.dead_loader = {pid,
                           {.code = message.Small("worker_status").value_or(0),
                            .signal = message.Small("worker_signal").value_or(0)}};
  }
  return failure;
}

Holder HolderIn(const AgentMessage& message) {
  using enum Holder::Form;
  const auto name = [&](const char* key) { return message.Text(key).substr(0, 200); };
  const auto has = [&](const char* key) { return message.Small(key) == 1; };
  const std::string form = message.Text("form");
  return {.path = name("path"),
          .type = name("type"),
          .owner = name("owner"),
          .file = name("file"),
          .line = message.Small("line").value_or(0),
          .form = form == "cache"      ? kCache
                  : form == "chain"    ? kChain
                  : form == "elements" ? kElements
                  : form == "contents" ? kContents
                                       : kItems,
          .count = message.Large("count"),
          .capacity = message.Large("capacity"),
          .added = message.Large("added"),
          .since = message.Small("since").value_or(0),
          .ram = message.Large("ram"),
          .objects = message.Large("objects"),
          .shared = message.Large("shared"),
          .pinned = message.Large("pinned"),
          .device = message.Large("device"),
          .has_tensors = has("tensors"),
          .has_graphs = has("graphs"),
          .is_unweighed = has("unsure"),
          .is_metric = has("is_metric")};
}

void ApplyToCensus(const AgentMessage& message, PythonProcess& process) {
  constexpr size_t kMostHolders = 16;
  Census& census = process.next_census;
  if (message.kind == "holder" && census.holders.size() < kMostHolders)
    census.holders.push_back(HolderIn(message));
  if (message.kind != "census") return;
  const auto known = [&](const char* key) {
    return message.facts.contains(key) ? std::optional(message.Large(key)) : std::nullopt;
  };
  census.number = message.Small("number").value_or(0);
  census.is_whole = message.Small("is_whole") == 1;
  census.resident = message.Large("resident");
  census.writable = message.Large("writable");
  census.heap_used = known("heap_used");
  census.heap_free = known("heap_free");
  census.gpu_allocated = known("allocated");
  census.gpu_reserved = known("reserved");
  process.census = std::exchange(census, {});
}

}  // namespace

std::string AgentMessage::Text(std::string_view key) const {
  const auto found = facts.find(key);
  return found == facts.end() ? "" : found->second;
}

std::optional<int> AgentMessage::Small(std::string_view key) const {
  const std::optional<int> number = ToNumber<int>(Trim(Text(key)));
  return number >= 0 && number <= 1'000'000 ? number : std::nullopt;
}

int64_t AgentMessage::Large(std::string_view key) const {
  return std::clamp<int64_t>(ToNumber<int64_t>(Text(key)).value_or(0), 0, int64_t{1} << 54);
}

std::vector<AgentMessage> AgentStream::Take(std::string_view bytes) {
  std::vector<AgentMessage> messages;
  while (!bytes.empty()) {
    const size_t mark = std::min(bytes.find_first_of("\1\2"), bytes.size());
    (open_ ? *open_ : dumps_).append(bytes.substr(0, mark));
    if (open_ && open_->size() > kLongest) open_.reset();
    if (dumps_.size() > kLongest) dumps_.erase(0, dumps_.size() - kLongest / 2);
    if (mark == bytes.size()) break;
    if (bytes[mark] == '\2' && open_) messages.push_back(ParseMessage(*open_));
    open_ = bytes[mark] == '\1' ? std::optional<std::string>("") : std::nullopt;
    bytes.remove_prefix(mark + 1);
  }
  return messages;
}

void Apply(const AgentMessage& message, Instant now, PythonProcess& process) {
  using enum GroupState::Stage;
  const std::string& kind = message.kind;
  GroupState& group = process.group;
  if (message.facts.contains("RANK"))
    process.variables = {message.Small("RANK"), message.Small("LOCAL_RANK")};
  if (kind == "raised" || kind == "exiting") {
    // multiprocessing catches SystemExit, and calls sys.exit again with its status.
    PythonFailure failure = FailureIn(message, now);
    const std::optional<PythonFailure>& before = process.failure;
    const bool passes_on = before && failure.traceback.empty() &&
                           failure.exit_code == before->exit_code && failure.at - before->at < 1min;
    if (!passes_on) process.failure = std::move(failure);
  } else if (kind == "went_on") {  // it has caught its SystemExit
    if (process.failure && !process.failure->is_uncaught) process.failure.reset();
  } else if (kind == "spawned") {
    process.spawn_index = message.Small("index");
  } else if (kind == "loader") {
    process.loader_index = message.Small("index").value_or(0);
    process.loader_pid = message.Large("known_as");
    process.is_persistent = message.Small("persists") == 1;
    process.is_iterable = message.Small("is_iterable") == 1;
    process.is_renewable = message.Small("is_renewable") == 1;
  } else if (kind == "loader_shell") {
    process.is_loader_shell = true;
  } else if (kind == "renewed" || kind == "left_alone") {
    process.is_renewable = false;
    process.is_leaving = kind == "renewed";
  } else if (kind == "batches" || kind == "backward") {
    process.has_steps = !process.loader_index;
  } else if (kind == "dialling") {
    group = {kDialling,
             now,
             std::min(group.joins + 1, 1'000'000),
             message.Small("rank"),
             message.Small("world_size").value_or(0),
             message.Text("address").substr(0, 256),
             message.Small("port").value_or(0),
             message.Small("expects_server") == 1};
  } else if (kind == "store") {
    group.stage = kConnecting;
  } else if (kind == "joined") {
    group.stage = kJoined;
    process.left_at.reset();
    group.joins = std::max(group.joins, 1);  // one that brings its own store dials nothing
    group.rank = message.Small("rank");
    group.world_size = message.Small("world_size").value_or(0);
  } else if (kind == "bye") {
    process.has_finished = true;
    if (group.stage != kLeft) process.left_at = now;
  } else if (kind == "left") {
    group.stage = kLeft;
    process.left_at = now;
  } else {
    ApplyToCensus(message, process);
  }
}

void Apply(const AgentMessage& message, Instant now, Startup& startup) {
  startup.uses_torch |= message.kind == "torch";
  if (message.kind == "batches" && !startup.first_batch_at) startup.first_batch_at = now;
  if (message.kind == "backward" && !startup.first_backward_at) startup.first_backward_at = now;
}

std::string ShortTraceback(std::string_view text) {
  const size_t head = std::min(text.size(), kLongestTraceback / 2);
  const size_t left_out = text.size() - std::min(text.size(), kLongestTraceback);
  return JoinEnds(text.substr(0, head), static_cast<Bytes>(left_out), text.substr(head + left_out));
}

}  // namespace rankrun
