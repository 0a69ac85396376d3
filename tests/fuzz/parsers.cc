#include "tests/fuzz/parsers.h"

#include "base/files.h"
#include "base/http.h"
#include "base/text.h"
#include "host/ipc/journal.h"
#include "host/memory/process_memory.h"
#include "host/process/process.h"
#include "launcher/commands/live/profile_view.h"
#include "launcher/commands/past/report_page.h"
#include "launcher/job_file/job_file.h"
#include "launcher/slurm/node_list.h"
#include "rendezvous/builtin/frames.h"
#include "rendezvous/store/store.h"
#include "supervisor/cleanup/run_record.h"
#include "supervisor/diagnose/failure/explain.h"
#include "supervisor/diagnose/failure/first_failure.h"
#include "supervisor/diagnose/log/last_run.h"
#include "supervisor/diagnose/log/log_cause.h"
#include "supervisor/diagnose/memory/growth.h"
#include "supervisor/diagnose/progress/bottleneck.h"
#include "supervisor/diagnose/progress/straggler.h"
#include "supervisor/diagnose/progress/verdict.h"
#include "supervisor/history/output_log.h"
#include "supervisor/logs/line_merger.h"
#include "supervisor/observe/agents/agent_messages.h"
#include "supervisor/observe/agents/tally_message.h"
#include "supervisor/observe/rank_table.h"
#include "supervisor/policy/coordinator.h"
#include "supervisor/policy/node_policy.h"
#include "supervisor/report/closing_block.h"
#include "supervisor/report/stack_format.h"
#include "tests/support/scratch.h"

namespace rankrun {
namespace {

using Text = std::string_view;

// Returns the folder.
std::string Written(const std::string& name, Text content) {
  static const Scratch kScratch;
  (void)WriteFileAtomically(kScratch.path() + "/" + name, content);
  return kScratch.path();
}

void StoreProtocol(Text bytes) {
  Store store([](Store::Client, Text) {}, kMiB);
  StoreDialect dialect = StoreDialect::kUnknown;
  for (Store::Client client = 0;; ++client) {
    const ParsedRequest parsed = ParseStoreRequest(bytes, dialect);
    if (!parsed.request) return;
    if (!store.Handle(client % 3, *parsed.request) || client % 7 == 6) store.Forget(client % 3);
    bytes.remove_prefix(parsed.length);
  }
}

void Frames(Text bytes) {
  FrameCodec codec;
  for (const Text part : {bytes.substr(0, bytes.size() / 2), bytes.substr(bytes.size() / 2)}) {
    codec.Feed(part);
    for (auto frame = codec.Next(); frame && *frame;) frame = codec.Next();
  }
}

// Each line is what a peer might say, to the coordinator and to a node.
void StatesAndPlans(Text bytes) {
  const Quorum quorum{.min = 1, .max = 2, .last_call = 1s};
  Instant now;
  Coordinator coordinator({.max_restarts = 1}, quorum, now);
  NodePolicy job({}, quorum, {});
  for (const Text line : Split(bytes, '\n')) {
    if (line.empty()) continue;
    const Json json = Json::Parse(line.substr(1)).value_or({});
    const NodeId id = std::to_string(line[0] % 3);
    NodeState state{.info = {.max_nodes = 2}};
    Decode(json, state);
    json.is_null() ? coordinator.Lose(id, "", now, now) : coordinator.NoteState(id, state, now);
    coordinator.Decide(now += 600ms);
    job.Step(event::PlanUpdated{Decoded<Plan>(json), Decoded<NodeStatus>(json)}, now);
    if (state.failure) ClosingBlock("", AccountOf(*state.failure), {});
    if (line[0] % 2 == 0) job.Step(event::DeadlineReached{}, now);
  }
}

void Arguments(Text bytes) {
  const std::vector<Text> words = Split(bytes, '\n');
  const Result<CommandLine> line = ParseCommandLine({words.begin(), words.end()});
  Settings settings;
  if (line && line->Find("config") == nullptr) (void)ApplySettings(*line, {}, settings);
}

void SlurmLists(Text bytes) {
  (void)ExpandNodeList(bytes);
  (void)ExpandCounts(bytes);
}

void ProcFiles(Text bytes) {
  (void)ParseStat(bytes);
  (void)ParseSmaps(bytes);
  (void)FindAmount(bytes, "Pss:");
}

void JournalFile(Text bytes) {
  Journal journal(JournalPath(Written("journal", bytes)));
  journal.CatchUp();
  (void)journal.objects();
}

void RunRecordFile(Text bytes) { (void)ReadRunRecord(Written("run.json", bytes)); }

void JobFiles(Text bytes) {
  (void)LoadJobFile(Written("job.yaml", bytes) + "/job.yaml", Mode::kRun);
}

void HistoryFiles(Text bytes) {
  Written(kEventsFile, R"({"event":"run_started","time":1})"
                       "\n" +
                           std::string(bytes));
  if (const auto run = LoadRecordedRun({Written(kMemoryFile, bytes)})) FormatReportPage(*run);
}

void HttpAndStacks(Text bytes) {
  (void)ParseHttpRequest(bytes);
  (void)HttpResponseReader().Add(bytes);
  FromBase64(bytes);
  FormatStackGroups({{.frames = ParseFrames(bytes)}});
}

// Through to the words that a user would read.
void AgentMessages(Text bytes) {
  PythonProcesses processes;
  std::map<int, TallyLog> logs;
  GrowthTracker growth;
  AgentStream stream;
  Instant now = Instant() + 1h;
  for (const AgentMessage& message : stream.Take(bytes)) {
    const int number = message.Small("pid").value_or(0) % 8 + 1;
    PythonProcess& process = processes[number];
    process.number = number;
    process.parent = message.Small("parent").value_or(0) % number;
    Apply(message, now += 3s, process);
    Apply(message, now, logs[number]);
    process.pace.Add(TallyIn(message, now));
    Describe(FiguresOf(process.pace.Lately()));
    const Usage ram{.own = (now - Instant() - 1h) / 1s * 40 * kMiB};
    growth.Observe({.at = now, .ram = ram, .ram_room = kGiB, .steps_began_at = Instant()});
    if (message.kind == "census") growth.Add(number, number > 1, 2, process.census);
  }
  NodeSnapshot node{.pythons = processes};
  UpdateRanks({{}}, FindInnerRanks(processes), {}, now, node);
  AccountOf(Explain(FactsFromAgents(node, {}, {})));
  std::vector<HangSample> waits;
  std::vector<PaceSample> paces;
  for (const auto& [rank, log] : logs) {
    waits.push_back({.stack = {.rank = rank, .frames = log.latest().stack},
                     .id = {rank},
                     .state = log.StateAt(now)});
    paces.push_back({.id = {rank},
                     .slices = log.Slices(),
                     .lines = log.BusiestLines(),
                     .timings = log.timings()});
    log.Lately();
  }
  AccountOf(CauseOf(JudgeStandstill(waits), Standstill::End::kNone));
  MeasureDelays(paces);
  for (const Straggler& straggler : FindStragglers(paces)) AccountOf({.facts = {straggler}});
}

void JobLog(Text bytes) {
  LogReader reader;
  reader.Add(bytes);
  ReadLog log = reader.Finish();
  SettleLastRun(log);
  for (const LogRun* run : {&log.before, &log.last}) AccountOf(ExplainLog(*run).value_or(Cause()));
}

void KeptOutput(Text bytes) {
  const std::string trimmed = TrimPrinted(bytes, bytes.size() / 2);
  for (const PrintedLine& line : ParsePrinted(trimmed)) PlainText(line.text);
  LineMerger merger({3, 3});
  Instant now;
  for (const Text line : Split(bytes, '\n')) {
    if (!line.empty()) merger.Add(line[0] & 3, Stream::kStdout, line.substr(1), now += 50ms);
    merger.Take(now);
  }
  merger.Take(Instant::max());
}

// As another node might send them.
void Profiles(Text bytes) {
  JobProfile profile;
  for (const RankProfile& one :
       Decoded<std::vector<RankProfile>>(Json::Parse(bytes).value_or({}))) {
    if (one.lasted > 0s && profile.ranks.size() < 4) profile.ranks.emplace_back().Add(one);
  }
  if (profile.ranks.empty()) return;
  profile.breakdown = BreakDown(profile.ranks);
  FormatProfile(profile);
  ProfileJson(profile);
  SpeedscopeJson(profile);
}

constexpr void (*kParsers[])(Text) = {StoreProtocol, Frames,       StatesAndPlans, Arguments,
                                      SlurmLists,    ProcFiles,    JournalFile,    RunRecordFile,
                                      JobFiles,      HistoryFiles, HttpAndStacks,  AgentMessages,
                                      JobLog,        KeptOutput,   Profiles};

}  // namespace

void FeedParser(std::string_view bytes) {
  if (!bytes.empty())
    kParsers[static_cast<uint8_t>(bytes[0] - 'a') % std::size(kParsers)](bytes.substr(1));
}

}  // namespace rankrun

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  rankrun::FeedParser({reinterpret_cast<const char*>(data), size});
  return 0;
}
