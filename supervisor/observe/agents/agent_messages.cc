#include "supervisor/observe/agents/agent_messages.h"

#include <algorithm>
#include <utility>

#include "base/result.h"
#include "base/text.h"

namespace rankrun {

namespace {

constexpr size_t kLongestTraceback = 16 * kKiB;
constexpr size_t kMostHolders = 16;

std::string JoinEnds(std::string_view head, Bytes left_out, std::string_view tail) {
  std::string text = fmt::format(
      "{}{}{}", head,
      left_out > 0 ? fmt::format("\n[... {} left out ...]\n", FormatSize(left_out)) : "", tail);
  while (text.ends_with('\n')) text.pop_back();
  return text;
}

std::optional<int64_t> IntegerIn(const Json& value) {
  if (const std::optional<bool> truth = value.boolean()) return *truth;
  const std::optional<std::string> text = value.text();
  return text ? ToNumber<int64_t>(Trim(*text)) : value.integer();
}

PythonFailure FailureIn(const AgentMessage& message, Instant now) {
  const Instant at(FromSeconds(std::clamp(message.facts["at"].number().value_or(0), 0.0, 1e9)));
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
                     message.Is("no_inodes")};
  }
  if (const auto pid = static_cast<pid_t>(message.Large("worker")); pid > 0) {
    failure.dead_loader = {pid,
                           {.code = message.Small("worker_status").value_or(0),
                            .signal = message.Small("worker_signal").value_or(0)}};
  }
  if (message.Has("shared_file"))
    failure.shared_file = {message.Text("shared_file"), message.Small("workers").value_or(0)};
  failure.existing_path = message.Text("existing");
  failure.is_unwinding = message.kind == "unwinding";
  return failure;
}

Holder HolderIn(const AgentMessage& message) {
  using enum Holder::Form;
  const std::string form = message.Text("form");
  return {.path = message.Text("path", 200),
          .type = message.Text("type", 200),
          .owner = message.Text("owner", 200),
          .file = message.Text("file", 200),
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
          .has_tensors = message.Is("tensors"),
          .has_graphs = message.Is("graphs"),
          .is_unweighed = message.Is("unsure"),
          .is_metric = message.Is("is_metric")};
}

Census CensusIn(const AgentMessage& message) {
  const auto known = [&](const char* key) {
    return message.Has(key) ? std::optional(message.Large(key)) : std::nullopt;
  };
  Census census{.number = message.Small("number").value_or(0),
                .is_whole = message.Is("is_whole"),
                .resident = message.Large("resident"),
                .writable = message.Large("writable"),
                .heap_used = known("heap_used"),
                .heap_free = known("heap_free"),
                .gpu_allocated = known("allocated"),
                .gpu_reserved = known("reserved")};
  for (const AgentMessage& holder : message.Items("holders", kMostHolders))
    census.holders.push_back(HolderIn(holder));
  return census;
}

}  // namespace

std::string AgentMessage::Text(std::string_view key, size_t longest) const {
  return facts[key].text().value_or("").substr(0, longest);
}

std::optional<int> AgentMessage::Small(std::string_view key) const {
  const int64_t number = IntegerIn(facts[key]).value_or(-1);
  return number >= 0 && number <= 1'000'000 ? std::optional<int>(number) : std::nullopt;
}

int64_t AgentMessage::Large(std::string_view key) const {
  return std::clamp<int64_t>(IntegerIn(facts[key]).value_or(0), 0, int64_t{1} << 54);
}

std::vector<AgentMessage> AgentMessage::Items(std::string_view key, size_t most) const {
  std::vector<AgentMessage> items;
  for (const Json& item : facts[key].items()) {
    if (items.size() < most && !item.members().empty()) items.push_back({kind, item});
  }
  return items;
}

std::vector<AgentMessage> AgentStream::Take(std::string_view bytes) {
  std::vector<AgentMessage> messages;
  while (!bytes.empty()) {
    const size_t mark = std::min(bytes.find_first_of(open_ ? "\x1e\n" : "\x1e"), bytes.size());
    (open_ ? *open_ : dumps_).append(bytes.substr(0, mark));
    if (open_ && open_->size() > kLongest) open_.reset();
    if (dumps_.size() > kLongest) dumps_.erase(0, dumps_.size() - kLongest / 2);
    if (mark == bytes.size()) break;
    if (bytes[mark] == '\n' && open_) {
      if (Result<Json> facts = Json::Parse(*open_))
        messages.push_back({(*facts)["kind"].text().value_or(""), std::move(*facts)});
    }
    open_ = bytes[mark] == '\x1e' ? std::optional<std::string>("") : std::nullopt;
    bytes.remove_prefix(mark + 1);
  }
  return messages;
}

void Apply(const AgentMessage& message, Instant now, PythonProcess& process) {
  using enum GroupState::Stage;
  const std::string& kind = message.kind;
  GroupState& group = process.group;
  if (message.Has("RANK")) process.variables = {message.Small("RANK"), message.Small("LOCAL_RANK")};
  if (message.Has("gpu")) {
    process.gpu = message.Small("gpu");
    process.visible_gpus = message.Text("visible_gpus");
  }
  // It has got over that exception.
  if (process.failure && process.failure->is_unwinding &&
      (kind == "dialling" || kind == "joined" || kind == "bye"))
    process.failure.reset();
  if (kind == "raised" || kind == "exiting") {
    // multiprocessing catches SystemExit, and calls sys.exit again with its status.
    PythonFailure failure = FailureIn(message, now);
    const std::optional<PythonFailure>& before = process.failure;
    const bool passes_on = before && failure.traceback.empty() &&
                           failure.exit_code == before->exit_code && failure.at - before->at < 1min;
    if (!passes_on) process.failure = std::move(failure);
    process.failure->is_unwinding = false;
  } else if (kind == "unwinding") {
    if (!process.failure) process.failure = FailureIn(message, now);
  } else if (kind == "went_on") {  // it has caught its SystemExit
    if (process.failure && !process.failure->is_uncaught) process.failure.reset();
  } else if (kind == "spawned") {
    process.spawn_index = message.Small("index");
  } else if (kind == "loader") {
    process.loader_index = message.Small("index").value_or(0);
    process.loader_pid = message.Large("known_as");
    process.is_persistent = message.Is("persists");
    process.is_iterable = message.Is("is_iterable");
    process.is_renewable = message.Is("is_renewable");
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
             message.Text("address", 256),
             message.Small("port").value_or(0),
             message.Is("expects_server")};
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
  } else if (kind == "has_debugger") {
    process.has_debugger = true;
  } else if (kind == "left") {
    group.stage = kLeft;
    process.left_at = now;
  } else if (kind == "census") {
    process.census = CensusIn(message);
  }
}

void Apply(const AgentMessage& message, Instant now, Startup& startup) {
  startup.uses_torch |= message.kind == "torch";
  startup.has_saved_on_error |= message.kind == "saves_on_error";
  if (message.kind == "batches" && !startup.first_batch_at) startup.first_batch_at = now;
  if (message.kind == "backward" && !startup.first_backward_at) startup.first_backward_at = now;
}

std::string ShortTraceback(std::string_view text) {
  const size_t head = std::min(text.size(), kLongestTraceback / 2);
  const size_t left_out = text.size() - std::min(text.size(), kLongestTraceback);
  return JoinEnds(text.substr(0, head), static_cast<Bytes>(left_out), text.substr(head + left_out));
}

}  // namespace rankrun
