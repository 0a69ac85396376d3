#include "supervisor/observe/agents/tally_message.h"

#include "base/text.h"

namespace rankrun {

namespace {

// It is shown within one line.
std::string PhraseIn(const AgentMessage& item, const char* key) {
  std::string text = item.Text(key, 400);
  std::ranges::replace_if(
      text, [](char c) { return c == '\t' || c == '\n'; }, ' ');
  return text;
}

Duration MillisecondsIn(const AgentMessage& item, const char* key) {
  return std::min<std::chrono::milliseconds>(1ms * item.Large(key), 24h * 100);
}

// PyTorch has several names for each of these, which pair with each other. True if all ranks must
// pass the same size.
std::pair<std::string, bool> KindOf(std::string name) {
  const std::string full = name;
  std::erase(name, '_');
  for (const auto& [part, kind, has_one_size] : {std::tuple("barrier", "barrier", false),
                                                 {"allreduce", "all_reduce", true},
                                                 {"allgather", "all_gather", true},
                                                 {"reducescatter", "reduce_scatter", true},
                                                 {"alltoall", "all_to_all", false}}) {
    if (Contains(name, part)) return {kind, has_one_size};
  }
  return {full, full == "broadcast" || full == "reduce" || full == "send" || full == "recv"};
}

void AddSize(const AgentMessage& entry, Collective& call) {
  static const std::map<std::string, std::string> kDtypes = {
      {"Float", "float32"}, {"Double", "float64"}, {"Half", "float16"},
      {"Long", "int64"},    {"Int", "int32"},      {"Byte", "uint8"}};
  double elements = 0;
  for (const Json& shape : entry.facts["input_sizes"].items()) {
    double product = 1;
    for (const Json& size : shape.items())
      product *= std::clamp(size.number().value_or(0), 0.0, 1e12);
    elements += product;
  }
  call.elements = elements < 1e18 ? static_cast<int64_t>(elements) : 0;
  for (const Json& dtype : entry.facts["input_dtypes"].items())
    call.dtype = dtype.text().value_or("").substr(0, 32);
  call.dtype = kDtypes.contains(call.dtype) ? kDtypes.at(call.dtype) : ToLower(call.dtype);
}

// From the recorder's own entries, whose names read "nccl:all_reduce" or "nccl:recv 1<-0".
std::vector<Collective> CallsIn(const AgentMessage& message) {
  std::vector<Collective> calls;
  size_t batch = 0;
  std::string of_batch;
  for (const AgentMessage& entry : message.Items("entries", 64)) {
    const std::string title = entry.Text("profiling_name", 64);
    const std::string backend = title.substr(0, title.find(':') + 1);
    const auto [name, has_one_size] =
        KindOf(title.substr(backend.size(), title.find(' ') - backend.size()));
    const std::vector<Json> names = entry.facts["process_group"].items();
    if (names.size() != 2) continue;
    Collective call{.name = name,
                    .group = backend + names[0].text().value_or("").substr(0, 200) + ":",
                    .label = names[1].text().value_or("").substr(0, 64),
                    .is_recorded = true,
                    .has_started = entry.Text("state") == "started",
                    .is_of_backward = entry.Text("thread_name").starts_with("pt_autograd"),
                    .record = entry.Large("record_id")};
    if (call.label == "undefined") call.label = names[0].text().value_or("").substr(0, 64);
    if (call.label == "default_pg") call.label.clear();
    const std::string key = fmt::format("{} {} {}", call.group, entry.Large("collective_seq_id"),
                                        entry.Large("p2p_seq_id"));
    if (std::exchange(of_batch, key) != key) batch = calls.size();
    // Only the entry that closes a batch has a state.
    for (size_t at = batch; at < calls.size(); ++at) calls[at].has_started = call.has_started;
    if (has_one_size) AddSize(entry, call);
    if (entry.Is("is_p2p")) {
      call.peer = ToNumber<int>(title.substr(title.find_last_of("->") + 1));
    } else {
      call.number = entry.Large("collective_seq_id");
    }
    if (call.peer || batch == calls.size()) calls.push_back(std::move(call));
  }
  return calls;
}

}  // namespace

Tally TallyIn(const AgentMessage& message, Instant now) {
  const auto time = [&](const char* key) { return MillisecondsIn(message, key); };
  Tally tally{.at = now,
              .spent = {time("lasted"), time("waited"), time("loading"), time("queued")},
              .still_for = time("still"),
              .blocked_for = time("blocked"),
              .gap = time("gap"),
              .stack = StackIn(message),
              .is_last = message.Is("is_last"),
              .steps = std::min(message.Large("steps"), int64_t{1} << 40),
              .step_age = time("step_age"),
              .on_gpu = message.Is("on_gpu")};
  if (message.Has("call")) {
    tally.call = {.name = message.Text("call", 64),
                  .group = PhraseIn(message, "group"),
                  .number = message.Large("number"),
                  .peer = message.Small("peer")};
  }
  for (const AgentMessage& count : message.Items("counts", 64)) {
    tally.counts.push_back({PhraseIn(count, "group"), count.Small("size").value_or(0),
                            count.Small("place").value_or(0),
                            std::min(count.Large("entered"), int64_t{1} << 40),
                            MillisecondsIn(count, "timeout"), count.Is("is_recorded"),
                            Decoded<std::vector<int>>(count.facts["ranks"])});
  }
  for (const AgentMessage& line : message.Items("lines", 32)) {
    tally.lines.push_back(
        {PhraseIn(line, "file"), line.Small("line").value_or(0), MillisecondsIn(line, "time")});
  }
  for (const AgentMessage& dump : message.Items("dumps", 4))
    tally.dumps.push_back(dump.Text("path", 4096));
  return tally;
}

std::vector<Frame> StackIn(const AgentMessage& message, size_t most) {
  std::vector<Frame> frames;
  for (const AgentMessage& frame : message.Items("stack", most)) {
    frames.push_back({PhraseIn(frame, "file"), frame.Small("line").value_or(0),
                      PhraseIn(frame, "function"), PhraseIn(frame, "source"),
                      frame.Text("lock", 1024), frame.Is("is_lock_stale")});
  }
  return frames;
}

bool Apply(const AgentMessage& message, Instant now, TallyLog& log) {
  if (message.kind == "tally") {
    log.Add(TallyIn(message, now));
  } else if (message.kind == "recorder") {
    log.Add(RecorderStatus{now, message.Large("moves"), message.Large("unfinished") > 0,
                           message.Large("timed") > 0, MillisecondsIn(message, "gpu_busy")});
  } else if (message.kind == "unfinished") {
    log.NoteUnfinished(CallsIn(message), now);
  } else if (message.kind == "origin") {
    log.NoteOrigin(message.Large("record"), StackIn(message));
  } else if (message.kind == "timing") {
    log.NoteTiming(
        {.lasted = MillisecondsIn(message, "lasted"), .waited = MillisecondsIn(message, "within")});
  } else {
    return false;
  }
  return true;
}

}  // namespace rankrun
