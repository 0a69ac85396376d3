#include "supervisor/agents/tally_message.h"

#include <algorithm>

#include "base/text.h"

namespace rankrun {

namespace {

using Row = std::vector<std::string>;

std::vector<Row> RowsOf(std::string_view text, size_t columns, size_t most) {
  constexpr size_t kLongestCell = 400;
  std::vector<Row> rows;
  for (const std::string_view line : Split(text, '\n')) {
    const std::vector<std::string_view> cells = Split(line, '\t');
    if (cells.size() != columns || rows.size() == most) continue;
    rows.emplace_back();
    for (const std::string_view cell : cells)
      rows.back().emplace_back(cell.substr(0, kLongestCell));
  }
  return rows;
}

int64_t NumberIn(std::string_view text) {
  return std::clamp<int64_t>(ToNumber<int64_t>(text).value_or(0), 0, int64_t{1} << 40);
}

Duration MillisecondsIn(std::string_view text) {
  return std::min<Duration>(1ms * NumberIn(text), 24h * 100);
}

}  // namespace

std::vector<Frame> StackIn(const AgentMessage& message) {
  std::vector<Frame> frames;
  for (const Row& row : RowsOf(message.Text("stack"), 4, 100))
    frames.push_back({row[0], ToNumber<int>(row[1]).value_or(0), row[2], row[3]});
  return frames;
}

Tally TallyIn(const AgentMessage& message, Instant now) {
  const auto time = [&](const char* key) { return MillisecondsIn(message.Text(key)); };
  const auto has = [&](const char* key) { return message.Small(key) == 1; };
  Tally tally{.at = now,
              .spent = {time("lasted"), time("waited"), time("loading"), time("queued")},
              .state = {.still_for = time("still"),
                        .stayed_for = time("stayed"),
                        .waits = has("waits"),
                        .on_gpu = has("on_gpu"),
                        .call = {.name = message.Text("call").substr(0, 64),
                                 .is_explicit = has("is_explicit"),
                                 .number = message.Large("number"),
                                 .dtype = message.Text("dtype").substr(0, 32),
                                 .peer = message.Small("peer")}},
              .gap = time("gap"),
              .works = has("works"),
              .stack = StackIn(message)};
  if (message.facts.contains("elements")) tally.state.call.elements = message.Large("elements");
  for (const Row& row : RowsOf(message.Text("counts"), 2, 32))
    tally.state.counts.push_back({row[0], NumberIn(row[1])});
  for (const Row& row : RowsOf(message.Text("lines"), 3, 32))
    tally.lines.push_back({row[0], ToNumber<int>(row[1]).value_or(0), MillisecondsIn(row[2])});
  return tally;
}

}  // namespace rankrun
