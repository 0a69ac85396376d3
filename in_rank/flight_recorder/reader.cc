// Tells the launcher each second what PyTorch's flight recorders hold, and whether the GPU has
// work. Its thread never takes the GIL, which a rank may keep while it waits. It is C++ only to
// catch PyTorch's exceptions, and uses nothing that an old libstdc++ lacks.

#include <dlfcn.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <string>

namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Text = std::string_view;

constexpr int kSecondsBetweenTimings = 10;

// c10d's dump_nccl_trace_json and dump_fr_trace_json, which is gloo's.
using Dump = std::string (*)(bool with_entries, bool only_active);
Dump dump_nccl, dump_gloo;
void (*send_on_link)(const char*, size_t);
std::atomic<pid_t> owner;
std::atomic<bool> uses_cuda, is_reading;
std::atomic<Clock::time_point> gpu_idle_at;

template <typename Function = void*>
Function Find(const char* library, const char* symbol) {
  void* loaded = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return reinterpret_cast<Function>(loaded != nullptr ? dlsym(loaded, symbol) : nullptr);
}

template <typename... Facts>
void Send(const char* format, Facts... facts) {
  char message[128];
  send_on_link(message, snprintf(message, sizeof message, format, facts...));
}

template <typename... Arguments>
int Call(void* function, Arguments... arguments) {
  return function != nullptr ? reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) : -1;
}

// Whether work is queued on PyTorch's default stream, of a GPU that the process already uses.
bool IsGpuBusy() {
  constexpr int kNotReady = 600;
  if (!uses_cuda) return false;
  static void* const kRelax = dlsym(RTLD_DEFAULT, "cudaThreadExchangeStreamCaptureMode");
  static void* const kCount = dlsym(RTLD_DEFAULT, "cudaGetDeviceCount");
  static void* const kSelect = dlsym(RTLD_DEFAULT, "cudaSetDevice");
  static void* const kIsCapturing = dlsym(RTLD_DEFAULT, "cudaStreamIsCapturing");
  static void* const kQuery = dlsym(RTLD_DEFAULT, "cudaStreamQuery");
  static void* const kHasContext = Find("libcuda.so.1", "cuDevicePrimaryCtxGetState");
  // In CUDA's relaxed mode, this thread's queries do not break another's capture of a graph.
  int mode = 2;
  int count = 0;
  if (Call(kRelax, &mode) == 0) Call(kCount, &count);
  for (int gpu = 0, flags = 0, has_context = 0, captures = 0; gpu < count; ++gpu) {
    if (Call(kHasContext, gpu, &flags, &has_context) == 0 && has_context != 0 &&
        Call(kSelect, gpu) == 0 && Call(kIsCapturing, nullptr, &captures) == 0 &&
        Call(kQuery, nullptr) == kNotReady)
      return true;
  }
  gpu_idle_at = Clock::now();
  return false;
}

// PyTorch's JSON has no spaces, and no objects within its entries or the status of a group.
Text After(Text text, Text key) {
  const size_t at = text.find(key);
  return at == Text::npos ? "" : text.substr(at + key.size());
}

Text Field(Text object, Text key) {
  const Text rest = After(object, key);
  return rest.substr(0, rest.find_first_of(",}"));
}

double Number(Text object, Text key) {
  static const auto kPlain = newlocale(LC_ALL_MASK, "C", nullptr);
  return strtod_l(After(object, key).data(), nullptr, kPlain);
}

// Takes the next object off a list.
Text Pop(Text& list) {
  const Text object = list.substr(0, list.starts_with('{') ? list.find('}') + 1 : 0);
  list.remove_prefix(object.size() + list.substr(object.size()).starts_with(','));
  return object;
}

struct Status {
  size_t fingerprint = 0;
  bool has_unfinished = false;
  bool is_timed = false;
};

Status StatusOf(Dump dump) {
  if (dump == nullptr) return {};
  const std::string trace = dump(false, false);
  Text groups = After(trace, R"("pg_status":{)");
  Status status{std::hash<Text>()(groups)};
  while (!(groups = After(groups, R"(":{)")).empty()) {
    status.has_unfinished |=
        Field(groups, R"(enqueued_collective":)") != Field(groups, R"(completed_collective":)");
    status.is_timed |= Field(groups, R"(started_collective":)") != R"("-1")";
  }
  return status;
}

bool AreOfOneCall(Text a, Text b) {
  for (const Text key : {R"("pg_id":)", R"("collective_seq_id":)", R"("p2p_seq_id":)"}) {
    if (Field(a, key) != Field(b, key)) return false;
  }
  return true;
}

bool IsUnfinished(Text entry, double moved_at) {
  // A transfer that was captured in a graph stays for ever. It never moved the status, and never
  // timed out.
  const double age = (moved_at - Number(entry, R"("time_created_ns":)")) / 1e6;
  return Field(entry, R"("retired":)") == "false" &&
         Field(entry, R"("state":)") != R"("completed")" &&
         (Field(entry, R"("is_p2p":)") == "false" ||
          (age > 0 && age < Number(entry, R"("timeout_ms":)")));
}

// Sends the oldest unfinished collective of each group, and all unfinished transfers.
void SendUnfinished(bool of_nccl, bool of_gloo, double moved_at) {
  static char message[24 << 10];  // so small that it is sent in one piece
  size_t length = snprintf(message, sizeof message, "\x1e{\"kind\":\"unfinished\",\"entries\":[");
  for (const auto dump : {of_nccl ? dump_nccl : nullptr, of_gloo ? dump_gloo : nullptr}) {
    const std::string trace = dump != nullptr ? dump(true, false) : std::string();
    Text entries = After(trace, R"("entries":[)");
    uint64_t groups_told = 0;
    for (Text first, next = Pop(entries); !(first = next).empty();) {
      // The members of a batch are never retired. Only the entry that closes it is.
      Text last = first;
      while (AreOfOneCall(last, next = Pop(entries))) last = next;
      const Text call(first.data(), last.data() + last.size() + 1);
      const bool is_transfer = Field(first, R"("is_p2p":)") == "true";
      const uint64_t group =
          is_transfer ? 0 : 1ULL << std::lround(Number(first, R"("pg_id":)")) % 64;
      if (!IsUnfinished(last, moved_at) || (groups_told & group) != 0 ||
          length + call.size() + 8 > sizeof message)
        continue;
      groups_told |= group;
      length += call.copy(message + length, call.size());
      message[length - 1] = ',';
    }
  }
  send_on_link(message, length + snprintf(message + length, 8, "{}]}\n"));
}

// Sends for how long the GPU has been in the collectives that have ended since the last time.
void SendTiming() {
  static double counted_until = 0;
  const std::string trace = dump_nccl(true, false);
  Text entries = After(trace, R"("entries":[)");
  const double since = std::max(counted_until, Number(entries, R"("time_created_ns":)"));
  double within = 0;
  for (Text entry; !(entry = Pop(entries)).empty();) {
    const double created = Number(entry, R"("time_created_ns":)");
    if (After(entry, R"("duration_ms":)").empty() || created <= since) continue;
    within += Number(entry, R"("duration_ms":)");
    counted_until = created;
  }
  Send("\x1e{\"kind\":\"timing\",\"within\":%.0f,\"lasted\":%.0f}\n", within,
       (counted_until - since) / 1e6);
}

void Read() {
  static size_t last = 0;
  static unsigned moves = 0;
  static unsigned still = 0;
  static double moved_at = 0;
  const Status nccl = StatusOf(dump_nccl);
  const Status gloo = StatusOf(dump_gloo);
  const size_t fingerprint = nccl.fingerprint * 3 + gloo.fingerprint;
  still = fingerprint == last ? still + 1 : 0;
  if (still == 0) {
    ++moves;
    moved_at = static_cast<double>(std::chrono::system_clock::now().time_since_epoch() / 1ns);
  }
  last = fingerprint;
  // Before any call of CUDA's, which may have to wait for one of the job's.
  Send("\x1e{\"kind\":\"recorder\",\"moves\":%u,\"unfinished\":%d,\"timed\":%d,\"gpu_busy\":%ld}\n",
       moves, nccl.has_unfinished || gloo.has_unfinished, nccl.is_timed,
       uses_cuda ? (Clock::now() - gpu_idle_at.load()) / 1ms : 0);
  // Transfers count in the same fields as collectives, so a group may only seem to be level.
  const bool nccl_may_wait = IsGpuBusy() || (uses_cuda && nccl.has_unfinished);
  if (std::has_single_bit(still) && (nccl_may_wait || gloo.has_unfinished))
    SendUnfinished(nccl_may_wait, gloo.has_unfinished, moved_at);
  static int ticks = kSecondsBetweenTimings / 2;
  if (nccl.is_timed && uses_cuda && ++ticks >= kSecondsBetweenTimings && still == 0) {
    ticks = 0;
    SendTiming();
  }
}

void* Run(void* /*nothing*/) {
  prctl(PR_SET_NAME, "rr-recorder");
  for (; is_reading = true, owner != 0; sleep(1)) {
    try {
      Read();
    } catch (const std::exception&) {  // as for a thread's name that is no UTF-8
    }
    is_reading = false;
  }
  is_reading = false;
  return nullptr;
}

}  // namespace

// agent/flight_recorder.py calls these, without the GIL.
#pragma GCC visibility push(default)
extern "C" {

// Returns 1 if NCCL's recorder can be read, plus 2 if gloo's can. The thread inherits the agent's
// mask, and so takes none of the job's signals.
int rankrun_follow(const char* core, int may_read_nccl) {
  if (owner.exchange(getpid()) != getpid()) {
    send_on_link = Find<decltype(send_on_link)>(core, "SendOnLink");
    dump_gloo = Find<Dump>("libtorch_cpu.so", "_ZN4c10d18dump_fr_trace_jsonB5cxx11Ebb");
    if (may_read_nccl != 0)
      dump_nccl = Find<Dump>("libtorch_cuda.so", "_ZN4c10d20dump_nccl_trace_jsonB5cxx11Ebb");
    gpu_idle_at = Clock::now();
    if (pthread_t thread; pthread_create(&thread, nullptr, Run, nullptr) == 0)
      pthread_detach(thread);
  }
  return (dump_nccl != nullptr ? 1 : 0) + (dump_gloo != nullptr ? 2 : 0);
}

// Whether the GPU has work or, without one, a collective is unfinished.
int rankrun_is_held_up(int on_gpu) try {
  uses_cuda = on_gpu != 0;
  return static_cast<int>(uses_cuda ? IsGpuBusy() : StatusOf(dump_gloo).has_unfinished);
} catch (const std::exception&) {
  return 0;
}

// Not with ROCm, or with a CUDA runtime that is linked in.
int rankrun_sees_gpu() { return dlsym(RTLD_DEFAULT, "cudaStreamQuery") != nullptr ? 1 : 0; }

// Before PyTorch and CUDA are taken down.
int rankrun_stop_following() {
  const bool is_ours = owner.exchange(0) == getpid();
  for (int tries = 0; is_ours && is_reading && tries < 1000; ++tries) usleep(1000);
  return 0;
}
}
#pragma GCC visibility pop
