#include <gmock/gmock.h>
#include <csignal>

#include <csignal>

#include "supervisor/diagnose/failure/explain.h"
#include "supervisor/diagnose/failure/recognise.h"
#include "supervisor/report/closing_block.h"

namespace rankrun {
namespace {

using testing::HasSubstr;

std::string RaisedIn(const std::string& file_and_function, const std::string& error) {
  const size_t space = file_and_function.find(' ');
  return "Traceback (most recent call last):\n  File \"" + file_and_function.substr(0, space) +
         "\", line 7, in" + file_and_function.substr(space) + "\n    step()\n" + error;
}

std::string RowOf(const Recognition& known) {
  return known.row != nullptr ? std::string(known.row->name) : "";
}

TEST(KnownFailures, EachRowFitsItsMessage) {
  using enum FailureClass;
  const std::string cuda = "RuntimeError: CUDA error: ";
  const std::string nccl =
      "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:93\n"
      "ncclSystemError: System call (e.g. socket, malloc) or external library call failed\nLast "
      "error:\n";
  const std::string kernel = "a.cu:1: f: block: [9,0,0], thread: [3,0,0] Assertion `";
  const std::string worker = "RuntimeError: DataLoader worker (pid 7) ";
  const std::string caught = " in DataLoader worker process 0.\n";
  const struct {
    const char* row;
    FailureClass of;
    std::string error;
    const char* place = "train.py main";
  } kCases[] = {
      // clang-format off
      {"ecc_error", kNode, cuda + "uncorrectable ECC error encountered"},
      {"nvlink_error", kNode, cuda + "uncorrectable NVLink error detected during the execution"},
      {"index_assert", kData, kernel + "srcIndex < srcSelectDimSize` failed."},
      {"index_assert", kData, kernel + "idx_dim >= 0 && idx_dim < index_size && \"index out of bounds\"` failed."},
      {"label_assert", kData, kernel + "t >= 0 && t < n_classes` failed."},
      {"probability_assert", kCode, kernel + "input_val >= zero && input_val <= one` failed."},
      {"device_assert", kCode, cuda + "device-side assert triggered"},
      {"illegal_access", kCode, nccl + "Cuda failure 700 'an illegal memory access was encountered'"},
      {"illegal_access", kCode, cuda + "misaligned address"},
      {"launch_failure", kUnknown, cuda + "unspecified launch failure"},
      {"kernel_timeout", kCode, cuda + "the launch timed out and was terminated"},
      {"peer_gpu_fault", kVictim, cuda + "Invalid access of peer GPU memory over nvlink or a hardware error"},
      {"cuda_oom", kResources, "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."},
      {"nccl_oom", kResources, nccl + "Cuda failure 2 'out of memory'"},
      {"invalid_ordinal", kCode, cuda + "invalid device ordinal"},
      {"duplicate_gpu", kCode, nccl + "Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 1000"},
      {"gpu_busy", kResources, cuda + "CUDA-capable device(s) is/are busy or unavailable"},
      {"wrong_build", kCode, cuda + "no kernel image is available for execution on the device"},
      {"old_driver", kCode, "RuntimeError: The NVIDIA driver on your system is too old (found version 11040)."},
      {"driver_mismatch", kNode, "RuntimeError: Error 803: system has unsupported display driver / cuda driver combination"},
      {"fabric_down", kNode, "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized"},
      {"no_gpu", kUnknown, "RuntimeError: No CUDA GPUs are available"},
      {"cuda_after_fork", kCode, "RuntimeError: Cannot re-initialize CUDA in forked subprocess."},
      {"broken_capture", kCode, cuda + "operation not permitted when stream is capturing"},
      {"library_setup", kResources, cuda + "CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"},
      {"library_launch", kUnknown, "RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"},
      {"library_unsupported", kCode, "RuntimeError: GET was unable to find an engine to execute this computation"},
      {"nccl_shm", kResources, nccl + "Error while creating shared memory segment /dev/shm/nccl-abc (size 9637888)"},
      {"locked_memory", kResources, nccl + "Call to ibv_reg_mr failed with error Cannot allocate memory"},
      {"no_interface", kCode, nccl + "Bootstrap : no socket interface found"},
      {"adapter_fault", kNetwork, nccl + "NET/IB : mlx5_0:1 async fatal event: local catastrophic error"},
      {"message_truncated", kCode, nccl + "Message truncated : received 1024 bytes instead of 256"},
      {"nccl_cuda_failure", kUnknown, nccl + "Cuda failure 801 'operation not supported'"},
      {"unused_parameters", kCode, "RuntimeError: Expected to have finished reduction in the prior iteration"},
      {"ready_twice", kCode, "RuntimeError: Expected to mark a variable ready only once."},
      {"models_differ", kCode, "RuntimeError: DDP expects same model across all ranks, but Rank 0 has 2 params"},
      {"collectives_differ", kCode, "RuntimeError: Detected mismatch between collectives on ranks."},
      {"mixed_devices", kCode, "RuntimeError: Expected all tensors to be on the same device, but found"},
      {"shm_full", kResources, worker + "is killed by signal: Bus error. It is possible that dataloader's workers are out of shared memory."},
      {"shm_full_for_locks", kResources, "    sl = _multiprocessing.SemLock(\nOSError: [Errno 28] No space left on device"},
      {"disk_quota", kResources, "OSError: [Errno 122] Disk quota exceeded"},
      {"disk_full", kResources, "OSError: [Errno 28] No space left on device"},
      {"write_failed", kResources, "RuntimeError: [enforce fail at inline_container.cc:603] . unexpected pos 704 vs 598"},
      {"open_files", kResources, "RuntimeError: received 0 items of ancdata"},
      {"threads", kResources, "RuntimeError: can't start new thread"},
      {"processes", kResources, "BlockingIOError: [Errno 11] Resource temporarily unavailable", "popen_fork.py _launch"},
      {"host_memory", kResources, "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes."},
      {"file_system_fault", kUnknown, "OSError: [Errno 116] Stale file handle"},
      {"already_exists", kCode, "FileExistsError: [Errno 17] File exists: 'out'"},
      {"garbled_data", kData, "zipfile.BadZipFile: Caught BadZipFile" + caught},
      {"damaged_checkpoint", kData, "RuntimeError: PytorchStreamReader failed reading zip archive"},
      {"damaged_pickle", kData, "EOFError: Ran out of input", "serialization.py load"},
      {"worker_killed", kResources, worker + "is killed by signal: Killed. "},
      {"worker_crashed", kCode, worker + "is killed by signal: Segmentation fault. "},
      {"worker_gone", kUnknown, "RuntimeError: DataLoader worker (pid(s) 7, 8) exited unexpectedly"},
      {"lost_batch", kUnknown, "ConnectionResetError: [Errno 104] Connection reset by peer", "reductions.py rebuild_storage_fd"},
      {"loader_timeout", kData, "RuntimeError: DataLoader timed out after 5 seconds"},
      {"port_in_use", kCode, "torch.distributed.DistNetworkError: The server socket has failed to listen on any local network address."},
      {"watchdog_stuck", kUnknown, "[F101 ProcessGroupNCCL.cpp:1] ProcessGroupNCCL's watchdog got stuck for 480 seconds"},
      {"never_met", kVictim, "torch.distributed.DistStoreError: Timed out after 31 seconds waiting for clients.", "c10d.py init_process_group"},
      {"collective_timeout", kVictim, "RuntimeError: [gloo/unbound_buffer.cc:81] Timed out waiting 10000ms for recv operation to complete"},
      {"rdma_failure", kVictim, nccl + "NET/IB : Got completion from peer 10.0.0.2<4> with status=12"},
      {"lost_store", kVictim, "torch.distributed.DistNetworkError: Failed to recv, got 0 bytes."},
      {"lost_peer", kVictim, nccl + "socketProgress: Connection closed by remote peer node2<4>"},
      {"communicator_aborted", kVictim, "RuntimeError: NCCL communicator was aborted on rank 3."},
      {"peer_never_came", kVictim, "torch.distributed.elastic.rendezvous.api.RendezvousTimeoutError"},
      {"nccl_misuse", kCode, "RuntimeError: NCCL error\nncclInvalidUsage: This usually reflects invalid usage of NCCL library."},
      {"nccl_failure", kUnknown, nccl},
      {"broken_heap", kCode, "free(): double free detected in tcache 2"},
      {"missing_library", kCode, "ImportError: libcudnn.so.8: cannot open shared object file"},
      {"remote_failure", kNetwork, "requests.exceptions.HTTPError: 503 Server Error: Service Unavailable"},
      {"usage_error", kCode, "train.py: error: unrecognized arguments: --lr"},
      {"dataset_error", kData, "KeyError: Caught KeyError" + caught},
      {"missing_file", kCode, "FileNotFoundError: [Errno 2] No such file or directory: 'a'"},
      {"python_error", kCode, "KeyError: 'target'"},
      // clang-format on
  };
  std::set<std::string_view> tested;
  for (const auto& [row, of, error, place] : kCases) {
    const Cause cause = Explain({.traceback = RaisedIn(place, error), .status = {{.code = 1}}});
    const Account account = AccountOf(Decoded<Cause>(Encode(cause)));
    EXPECT_EQ(account.known_as, row) << error;
    EXPECT_EQ(NameOf(account.failure_class), NameOf(of)) << row;
    EXPECT_EQ(cause.blames_peer, of == kVictim) << row;
    EXPECT_THAT(ClosingBlock("", account, {}), HasSubstr(std::string(KnownFailureNamed(row)->why)));
    tested.insert(row);
  }
  for (const KnownFailure& row : KnownFailures())
    EXPECT_TRUE(tested.contains(row.name)) << row.name;
  EXPECT_EQ(tested.size(), KnownFailures().size());
}

TEST(KnownFailures, EachXidHasItsClass) {
  using enum FailureClass;
  const std::pair<int, FailureClass> kCases[] = {{31, kCode}, {109, kUnknown}, {48, kNode},
                                                 {64, kNode}, {63, kUnknown},  {74, kNode},
                                                 {79, kNode}, {119, kNode},    {9999, kUnknown}};
  std::set<const KnownXid*> tested;
  for (const auto& [number, of] : kCases) {
    EXPECT_EQ(KnownXidNumbered(number).of, of) << number;
    tested.insert(&KnownXidNumbered(number));
  }
  EXPECT_EQ(tested.size(), KnownXids().size());
}

TEST(Recognise, OnlyMessagesCountAndOfThoseTheLastUnlessTheGpuHasFaulted) {
  const std::string handled =
      "\n\nDuring handling of the above exception, another exception occurred:\n\n";
  const std::string key_error = RaisedIn("a.py f", "KeyError: 1");
  const std::pair<std::string, const char*> kCases[] = {
      {RaisedIn("a.py f", "    if 'CUDA out of memory' in text:\nRuntimeError: odd"), ""},
      {RaisedIn("a.py f", "RuntimeError: CUDA out of memory.") + handled + key_error,
       "python_error"},
      {RaisedIn("a.py f", "RuntimeError: CUDA error: misaligned address") + handled + key_error,
       "illegal_access"},
      {RaisedIn("a.py f", "ConnectionResetError: [Errno 104] Connection reset by peer"),
       "remote_failure"},
      {key_error + handled + RaisedIn("a.py f", "RuntimeError: Connection closed by peer"),
       "python_error"},
      {RaisedIn("a.py f", "FileNotFoundError: a") + handled +
           RaisedIn("a.py f", "RuntimeError: Connection closed by peer"),
       "lost_peer"},
      {RaisedIn("a.py f", "requests.HTTPError: the server is busy or unavailable"), ""}};
  for (const auto& [traceback, row] : kCases)
    EXPECT_EQ(RowOf(Recognise(traceback)), row) << traceback;
}

TEST(Recognise, LastWordsExplainOnlyADeathThatFollowsFromThem) {
  const Instant end(1h);
  const char* skipped = "CUDA out of memory. Skipping this batch";
  const char* fault =
      "[rank1]:[E101 a.cpp:2] terminated with exception: CUDA error: uncorrectable ECC error "
      "encountered";
  const struct {
    StderrLines lines;
    ExitStatus status;
    const char* row;
  } kCases[] = {
      {{{1, end, skipped}}, {.code = 1}, "cuda_oom"},
      {{{1, end - 1s, skipped}}, {.signal = SIGABRT}, ""},
      {{{1, end, skipped}, {1, end, "double free"}}, {.signal = SIGABRT}, "broken_heap"},
      {{{1, end - 1min, "double free"}, {1, end - 1min, "Fatal Python error: Aborted"}},
       {.signal = SIGABRT},
       "broken_heap"},
      {{{1, end - 1min, skipped}}, {.code = 1}, ""},
      {{{1, end, skipped}}, {.signal = SIGKILL}, ""},
      {{{1, end, skipped}}, {.signal = SIGSEGV}, ""},
      {{{1, end - 1s, skipped}, {1, end, "terminate called"}, {1, end, "  what():  odd"}},
       {.signal = SIGABRT},
       ""},
      {{{1, end - 2min, "terminate called"}, {1, end - 2min, "  what():  std::bad_alloc"}},
       {.signal = SIGABRT},
       "host_memory"},
      {{{1, end - 2min, fault}}, {.signal = SIGKILL}, "ecc_error"}};
  for (const auto& [lines, status, row] : kCases) {
    FailureFacts facts{.status = status};
    AddLastWords(lines, end, facts);
    EXPECT_EQ(RowOf(Recognise(facts)), row) << lines[0].text;
  }
}

}  // namespace
}  // namespace rankrun
