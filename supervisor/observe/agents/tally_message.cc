#include "supervisor/observe/agents/tally_message.h"

#include <algorithm>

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

}  // namespace

std::vector<Frame> StackIn(const AgentMessage& message) {
  std::vector<Frame> frames;
  for (const AgentMessage& frame : message.Items("stack", 100)) {
    frames.push_back({PhraseIn(frame, "file"), frame.Small("line").value_or(0),
                      PhraseIn(frame, "function"), PhraseIn(frame, "source")});
  }
  return frames;
}

Tally TallyIn(const AgentMessage& message, Instant now) {
  const auto time = [&](const char* key) { return MillisecondsIn(message, key); };
  Tally tally{.at = now,
              .spent = {time("lasted"), time("waited"), time("loading"), time("queued")},
              .state = {.still_for = time("still"),
                        .stayed_for = time("stayed"),
                        .waits = message.Is("waits"),
                        .on_gpu = message.Is("on_gpu"),
                        .call = {.name = message.Text("call", 64),
                                 .is_explicit = message.Is("is_explicit"),
                                 .number = message.Large("number"),
                                 .dtype = message.Text("dtype", 32),
                                 .peer = message.Small("peer")}},
              .gap = time("gap"),
              .works = message.Is("works"),
              .stack = StackIn(message)};
  if (message.Has("elements")) tally.state.call.elements = message.Large("elements");
  for (const AgentMessage& count : message.Items("counts", 32)) {
    tally.state.counts.push_back(
        {PhraseIn(count, "group"), std::min(count.Large("entered"), int64_t{1} << 40)});
  }
  for (const AgentMessage& line : message.Items("lines", 32)) {
    tally.lines.push_back(
        {PhraseIn(line, "file"), line.Small("line").value_or(0), MillisecondsIn(line, "time")});
  }
  return tally;
}

}  // namespace rankrun
