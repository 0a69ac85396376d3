#include <fmt/format.h>
#include <gmock/gmock.h>

#include "supervisor/observe/agents/tally_message.h"

namespace rankrun {
namespace {

const Instant kToldAt(1h);

void Tell(TallyLog& log, const std::string& json, Duration after = 0s) {
  AgentStream stream;
  ASSERT_TRUE(Apply(stream.Take("\x1e" + json + "\n").at(0), kToldAt + after, log));
}

std::string Entry(const char* name, int number, int transfer, const char* state = "scheduled",
                  const char* group = "1") {
  const bool is_transfer = std::string_view(name).find(' ') != std::string_view::npos;
  return fmt::format(
      R"({{"profiling_name":"nccl:{}","collective_seq_id":{},"p2p_seq_id":{},"is_p2p":{},"state":"{}",)"
      R"("process_group":["{}","mesh_tp"],"input_sizes":[[4,8],[2]],"input_dtypes":["BFloat16"],"record_id":7}})",
      name, number, transfer, is_transfer, state, group);
}

TallyLog LogWith(const std::string& entries) {
  TallyLog log;
  Tell(
      log,
      R"({"kind":"tally","counts":[{"group":"nccl:10:0:2"},{"group":"nccl:1:0:2","timeout":9000}]})");
  Tell(log, R"({"kind":"recorder","moves":1,"unfinished":1})");
  if (!entries.empty()) Tell(log, R"({"kind":"unfinished","entries":[)" + entries + ",{}]}");
  return log;
}

TEST(TallyMessage, TheRecordersNamesAreThoseThatUsersCall) {
  const std::tuple<const char*, const char*, std::optional<int>, std::optional<int>> kCases[] = {
      {"all_reduce", "all_reduce", 34, {}},
      {"all_reduce_barrier", "barrier", {}, {}},
      {"_all_gather_base", "all_gather", 34, {}},
      {"allgather_into_tensor_coalesced", "all_gather", 34, {}},
      {"_reduce_scatter_base", "reduce_scatter", 34, {}},
      {"all_to_all", "all_to_all", {}, {}},
      {"scatter", "scatter", {}, {}},
      {"send 0->12", "send", 34, 12},
      {"recv 0<-3", "recv", 34, 3}};
  for (const auto& [title, name, elements, peer] : kCases) {
    const Collective call = LogWith(Entry(title, 5, 1)).StateAt(kToldAt).calls.at(0);
    EXPECT_EQ(std::tuple(call.name, call.elements, call.peer), std::tuple(name, elements, peer));
    EXPECT_EQ(std::tuple(call.group, call.label, call.number),
              std::tuple("nccl:1:0:2", "mesh_tp", peer ? 0 : 5));
  }
}

TEST(TallyMessage, TheMembersOfABatchHaveTheStateOfItsEnd) {
  const std::string batch = Entry("send 0->1", 5, 2) + "," + Entry("recv 0<-1", 5, 2) + "," +
                            Entry("coalesced", 5, 2, "started");
  const std::vector<Collective> calls =
      LogWith(batch + "," + Entry("all_reduce", 6, 2)).StateAt(kToldAt).calls;
  ASSERT_EQ(calls.size(), 3U);
  EXPECT_TRUE(calls[0].has_started && calls[1].has_started && !calls[2].has_started);
}

TEST(TallyMessage, CallsLastUntilTheRecorderMovesAndOnlyInGroupsThatExist) {
  EXPECT_TRUE(LogWith(Entry("all_reduce", 5, 0, "scheduled", "2")).StateAt(kToldAt).calls.empty());
  TallyLog log = LogWith(Entry("all_reduce", 5, 0));
  Tell(log, R"({"kind":"origin","record":7,"stack":[{"file":"a.py","line":3}]})");
  Tell(log, R"({"kind":"unfinished","entries":[)" + Entry("all_reduce", 5, 0) + "]}");
  EXPECT_EQ(PlaceOf(log.StateAt(kToldAt).calls.at(0).origin), "a.py:3");
  EXPECT_FALSE(log.StateAt(kToldAt + 8s).IsOverdue(0s));
  EXPECT_TRUE(log.StateAt(kToldAt + 9s).IsOverdue(0s));
  Tell(log, R"({"kind":"recorder","moves":2})", 9s);
  EXPECT_TRUE(log.StateAt(kToldAt + 9s).calls.empty());
}

TEST(TallyMessage, ARankWhoseEntriesCannotBeReadStillWaits) {
  EXPECT_TRUE(LogWith("").StateAt(kToldAt + 1s).calls.empty());
  EXPECT_EQ(LogWith("").StateAt(kToldAt + 9s).calls.size(), 1U);
}

}  // namespace
}  // namespace rankrun
