#include "supervisor/model/known_failures.h"

#include <algorithm>

namespace rankrun {

namespace {

constexpr std::string_view kAsserted = "hit a device-side assert";
constexpr std::string_view kFaulted = "had a kernel fault on its GPU";
constexpr std::string_view kFindKernel = "run with CUDA_LAUNCH_BLOCKING=1 to get the true line";
constexpr std::string_view kTellAdmin =
    "keep the job off this GPU, and show this to the node's admin";
constexpr std::string_view kDebugNccl = "run with NCCL_DEBUG=INFO, and read its first WARN line";
constexpr std::string_view kMoreShm =
    "fewer loader workers or smaller batches, or a larger /dev/shm (docker run --shm-size=8g)";
constexpr std::string_view kDamaged =
    "the file that it loads is damaged: its save was cut off or is still going on, or several "
    "ranks wrote it at once";
constexpr std::string_view kSaveOnOne =
    "load an earlier one; save on one rank, under another name first, and call barrier() before "
    "loading";
constexpr std::string_view kFindCulprit =
    "look at the other ranks, and if none failed by itself, at the network between the nodes";

}  // namespace

std::span<const KnownFailure> KnownFailures() {
  using enum FailureClass;
  using enum KnownFailure::Role;
  // clang-format off
  static const std::vector<KnownFailure> kRows = {
    // Faults of a GPU, or of a kernel on it.
    {"ecc_error", kNode, {"uncorrectable ECC error encountered"},
     "the GPU's memory had an uncorrectable ECC error; this is hardware, not your code",
     kTellAdmin, "lost its GPU", kGpuFault},
    {"nvlink_error", kNode, {"uncorrectable NVLink error detected"},
     "the GPU had an uncorrectable NVLink error; this is hardware, not your code",
     kTellAdmin, "lost its GPU", kGpuFault},
    {"index_assert", kData, {"thread: [ ... srcIndex < srcSelectDimSize", "thread: [ ... dstIndex < dstAddDimSize", "thread: [ ... index out of bounds"},
     "an index is out of range, such as a token or a position that its embedding has no row for",
     "compare the batch's smallest and largest index with the size of what it indexes",
     kAsserted, kGpuFault},
    {"label_assert", kData, {"thread: [ ... < n_classes"},
     "a label is out of range: it is negative, or not below the number of classes",
     "compare the labels with the size of the model's output, and check ignore_index",
     kAsserted, kGpuFault},
    {"probability_assert", kCode, {"thread: [ ... probability tensor contains", "thread: [ ... input_val >= zero", "thread: [ ... invalid multinomial distribution"},
     "a probability is NaN or out of range, which usually means that the model's output has diverged",
     "look for the first NaN in the logits; try a lower learning rate, or bfloat16 for float16",
     kAsserted, kGpuFault},
    {"device_assert", kCode, {"thread: [ ... Assertion `", "device-side assert triggered"},
     "a check in a kernel failed, most often for an index or a label that is out of range",
     "run the same batch on the CPU, which names the value, or with CUDA_LAUNCH_BLOCKING=1",
     kAsserted, kGpuFault},
    {"illegal_access", kCode, {"an illegal memory access was encountered", "CUDA ... misaligned address", "Cuda ... misaligned address", "an illegal instruction was encountered"},
     "a kernel made a bad access, usually by a bug in it or a wrong shape; suspect the GPU only if this keeps to one",
     kFindKernel, kFaulted, kGpuFault},
    {"launch_failure", kUnknown, {"unspecified launch failure", "CUDA error: hardware stack error", "CUDA error: unknown error"},
     "either a kernel has a bug, or the GPU is failing",
     "run again on another GPU, and look for an Xid in dmesg: a bug follows the job, and a bad GPU does not",
     kFaulted, kGpuFault},
    {"kernel_timeout", kCode, {"the launch timed out and was terminated"},
     "a kernel ran for longer than the driver allows, as on a GPU that drives a display",
     "use a GPU without a display, or less work in one kernel", kFaulted, kGpuFault},
    {"peer_gpu_fault", kVictim, {"Invalid access of peer GPU memory"},
     "an access over NVLink failed: a peer's GPU or process went away, or the link is failing",
     "look at the other ranks, and for an Xid in dmesg", "", kGpuFault},

    // CUDA and its libraries.
    {"cuda_oom", kResources, {"CUDA out of memory", "CUDA error: out of memory", "would exceed allowed memory"},
     "the GPU's memory ran out", "use a smaller batch, mixed precision or activation checkpointing",
     "ran out of GPU memory"},
    {"nccl_oom", kResources, {"Failed to CUDA calloc", "Cuda failure ... out of memory"},
     "the GPU was out of memory for NCCL's buffers, which PyTorch's cache does not give way to",
     "leave more of the GPU free, or call torch.cuda.empty_cache() before a group's first collective"},
    {"invalid_ordinal", kCode, {"invalid device ordinal"},
     "it asked for a GPU that it cannot see: the node has more ranks than GPUs, or the number is not LOCAL_RANK",
     "give --nproc-per-node no more than the visible GPUs, and call torch.cuda.set_device(LOCAL_RANK)"},
    {"duplicate_gpu", kCode, {"Duplicate GPU detected", "Multiple Ranks are using the same GPU"},
     "several ranks use the same GPU, which NCCL refuses",
     "call torch.cuda.set_device(LOCAL_RANK) first, and give --nproc-per-node no more than the visible GPUs"},
    {"gpu_busy", kResources, {"CUDA-capable ... busy or unavailable"},
     "the GPU takes no further process: it is in exclusive mode and in use, or it needs a reset",
     "see who has it with nvidia-smi, and check that each rank calls torch.cuda.set_device(LOCAL_RANK)"},
    {"wrong_build", kCode, {"no kernel image is available", "compiled with an unsupported toolchain"},
     "PyTorch or an extension was not built for this GPU or this driver",
     "install a build for it; torch.cuda.get_arch_list() shows what this one has"},
    {"old_driver", kCode, {"driver version is insufficient", "driver on your system is too old"},
     "the NVIDIA driver is too old for this build of PyTorch",
     "install a build for the CUDA version that nvidia-smi shows, or have the driver updated"},
    {"driver_mismatch", kNode, {"unsupported display driver", "forward compatibility was attempted", "Driver/library version mismatch"},
     "the driver's libraries do not match its kernel module, as after an update without a reboot",
     "have the node rebooted; in a container, take cuda/compat off LD_LIBRARY_PATH"},
    {"fabric_down", kNode, {"system not yet initialized", "Failed to bind NVLink SHARP"},
     "the node's Fabric Manager or NVSwitch is not ready",
     "have the node's admin check nvidia-fabricmanager, and use another node"},
    {"no_gpu", kUnknown, {"No CUDA GPUs are available", "no CUDA-capable device is detected", "Found no NVIDIA driver", "CUDA unknown error", "CUDA driver initialization failed", "no GPUs found"},
     "it sees no GPU that it can use: either the job was given none, or the node's driver is down",
     "run nvidia-smi in the same place, and check CUDA_VISIBLE_DEVICES, --gres or docker's --gpus"},
    {"cuda_after_fork", kCode, {"Cannot re-initialize CUDA in forked subprocess", "CUDA error: initialization error"},
     "a forked process, such as a loader worker, cannot use CUDA once its parent has",
     "keep the dataset's tensors on the CPU, or start the workers with spawn"},
    {"broken_capture", kCode, {"not permitted when stream is capturing", "previous error during capture"},
     "a call that waits for the GPU or allocates was made during the capture of a CUDA graph",
     "move .item(), copies to the CPU and first uses out of the captured code"},
    {"library_setup", kResources, {"CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED", "_STATUS_NOT_INITIALIZED", "CUDNN_STATUS_INTERNAL_ERROR"},
     "cuBLAS or cuDNN found no memory for itself on the GPU, or an earlier fault in a kernel shows here",
     "use a smaller batch; if that changes nothing, run with CUDA_LAUNCH_BLOCKING=1"},
    {"library_launch", kUnknown, {"_STATUS_EXECUTION_FAILED", "CUBLAS_STATUS_INTERNAL_ERROR"},
     "cuBLAS or cuDNN could not run, which is usually an earlier fault in another kernel", kFindKernel},
    {"library_unsupported", kCode, {"_STATUS_NOT_SUPPORTED", "unable to find an engine", "Unable to find a valid cuDNN algorithm"},
     "cuBLAS or cuDNN has no way to do this: the shape or type is unsupported, or the GPU has no room for its workspace",
     "try a smaller or contiguous input, and check that LD_LIBRARY_PATH has no second cuDNN"},

    // NCCL.
    {"nccl_shm", kResources, {"Error while ... shared memory segment", "/dev/shm/nccl"},
     "NCCL could not get shared memory in /dev/shm", "a larger /dev/shm (docker run --shm-size=8g)"},
    {"locked_memory", kResources, {"ibv_reg_mr", "ibv_create_qp", "ibv_create_cq"},
     "InfiniBand could not register memory, most often for the limit on locked memory",
     "set ulimit -l unlimited on the nodes (docker run --ulimit memlock=-1)"},
    {"no_interface", kCode, {"no socket interface found", "Unable to find address for:"},
     "the network interface that it was told to use is not on this node",
     "compare NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME with ip -br addr"},
    {"adapter_fault", kNetwork, {"async fatal event"},
     "the InfiniBand adapter reported a fatal error", "have the node's admin check its ports with ibstat"},
    {"message_truncated", kCode, {"essage truncated ... bytes instead of"},
     "a peer sent more than this rank expected: their tensors' sizes, or their NCCL settings, differ",
     "run with TORCH_DISTRIBUTED_DEBUG=DETAIL, and compare the NCCL_ variables of the nodes"},
    {"nccl_cuda_failure", kUnknown, {"Cuda failure", "ncclUnhandledCudaError"},
     "a CUDA call failed inside NCCL", kDebugNccl},

    // DDP and autograd.
    {"unused_parameters", kCode, {"Expected to have finished reduction"},
     "some parameters got no gradient in the step before, and DDP waited for them",
     "freeze or remove them, or pass find_unused_parameters=True; TORCH_DISTRIBUTED_DEBUG=DETAIL names them"},
    {"ready_twice", kCode, {"mark a variable ready only once"},
     "DDP got two gradients for one parameter in a step, as from reentrant checkpointing or two backward passes",
     "give checkpoint() use_reentrant=False, or give DDP static_graph=True"},
    {"models_differ", kCode, {"DDP expects same model", "appears not to match sizes of the same param"},
     "the ranks gave DDP different models, or one had not built its own yet",
     "build the same model on every rank before wrapping it"},
    {"collectives_differ", kCode, {"mismatch between collectives"},
     "the ranks made different collective calls", "look for a call that only some ranks make, or make with other sizes"},
    {"mixed_devices", kCode, {"Expected all tensors to be on the same device"},
     "one call got tensors from different devices", "move the batch and any new tensor to this rank's GPU"},

    // Limits of the system.
    {"shm_full", kResources, {"Unexpected bus error", "out of shared memory", "unable to allocate shared memory", "unable to write to file </torch_", "/torch_ ... No space left on device", "No space left on device ... /dev/shm"},
     "a loader worker could not use shared memory, most often as /dev/shm is full", kMoreShm},
    {"shm_full_for_locks", kResources, {"No space left on device"},
     "/dev/shm had no room for a lock", kMoreShm, "", kError, "SemLock("},
    {"disk_quota", kResources, {"Disk quota exceeded"},
     "a disk quota is used up", "see quota -s, and remove old checkpoints or save elsewhere"},
    {"disk_full", kResources, {"No space left on device"},
     "a file system ran out of space", "see df -h and df -i, and remove old checkpoints or save elsewhere"},
    {"write_failed", kResources, {"unexpected pos", "PytorchStreamWriter failed writing", "basic_ios::clear: iostream error"},
     "a file could not be written, and PyTorch does not say why; most often the disk is full or a quota is used up",
     "see df -h and quota -s where it saves"},
    {"open_files", kResources, {"Too many open files", "received 0 items of ancdata"},
     "it reached the limit on open files; each tensor that is kept from a loader worker holds one",
     "raise ulimit -n, and clone the batches that are kept or close what is opened in each step"},
    {"threads", kResources, {"can't start new thread", "pthread_create failed", "Thread creation failed", "fork: Resource temporarily unavailable", "RuntimeError: Resource temporarily unavailable", "what(): ... Resource temporarily unavailable"},
     "it could not start a thread or a process, for the limit on their number or for want of memory",
     "raise ulimit -u or the container's limit on pids, or lower num_workers and OMP_NUM_THREADS"},
    {"processes", kResources, {"BlockingIOError: [Errno 11]"},
     "it could not start a process, for the limit on their number",
     "raise ulimit -u or the container's limit on pids, or lower num_workers", "", kError, "fork"},
    {"host_memory", kResources, {"DefaultCPUAllocator: ... memory", "std::bad_alloc", "Cannot allocate memory", "_ArrayMemoryError", "^MemoryError"},
     "the machine refused it memory: the request was huge, or it is past ulimit -v or vm.max_map_count",
     "check the size of that request, and the limits"},
    {"file_system_fault", kUnknown, {"Stale file handle", "[Errno 5] Input/output error", "Cannot send after transport endpoint shutdown"},
     "a read or write failed: the disk or its server has a fault, another node replaced the file, or its terminal was closed",
     "check that the file can be read from this node, and run again"},

    // Files and the loader.
    {"already_exists", kCode, {"FileExistsError"},
     "it was already there: another rank made it first, or an earlier run left it",
     "make folders with exist_ok=True, or on one rank before a barrier"},
    {"garbled_data", kData, {"UnpicklingError", "BadZipFile", "zlib.error", "BadGzipFile", "tarfile.ReadError", "JSONDecodeError", "UnicodeDecodeError", "struct.error", "UnidentifiedImageError", "file is truncated", "EOFError"},
     "what it read is not what it expected: the file is damaged, or the workers share one that was opened before they forked",
     "run with num_workers=0; if that works, open the file in each worker", "", kError, "in DataLoader worker process"},
    {"damaged_checkpoint", kData, {"PytorchStreamReader failed", "deserializing header"}, kDamaged, kSaveOnOne},
    {"damaged_pickle", kData, {"^OSError: [Errno 22]", "^EOFError", "invalid load key", "pickle data was truncated"},
     kDamaged, kSaveOnOne, "", kError, ", in load\n"},
    {"worker_killed", kResources, {"DataLoader worker ... killed by signal: Killed"},
     "a loader worker got SIGKILL, most often from the kernel when the node or the job is out of memory",
     "lower num_workers or prefetch_factor, or ask for more memory"},
    {"worker_crashed", kCode, {"DataLoader worker ... killed by signal: Segm", "DataLoader worker ... killed by signal: Abort", "DataLoader worker ... killed by signal: Float", "DataLoader worker ... killed by signal: Illegal"},
     "native code crashed in a loader worker", "run with num_workers=0 and PYTHONFAULTHANDLER=1 to see where"},
    {"worker_gone", kUnknown, {"DataLoader worker ... exited unexpectedly", "DataLoader worker ... killed by signal", "Pin memory thread exited unexpectedly"}},
    {"lost_batch", kUnknown, {"^Connection", "^EOFError", "^BrokenPipeError", "^FileNotFoundError"},
     "a loader worker did not hand over its batch: it was killed or exited, or its temp folder was removed",
     "", "", kError, ", in rebuild_storage_fd\n"},
    {"loader_timeout", kData, {"DataLoader timed out"},
     "no batch came within the DataLoader's timeout", "look for a slow or dead source of data, or raise the timeout"},

    // Peers that went away or never came.
    {"port_in_use", kCode, {"server socket has failed to listen", "EADDRINUSE", "RuntimeError: Address already in use"},
     "the port is in use, by another job or by what is left of an earlier run",
     "give --master-port another, or use --standalone on one node"},
    {"watchdog_stuck", kUnknown, {"watchdog got stuck", "Heartbeat monitor timed out"},
     "NCCL's watchdog was itself blocked, by a CUDA call that never returned or by a thread that kept the GIL",
     "look for an Xid in dmesg; if the job only computes for long, raise TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"},
    {"never_met", kVictim, {"DistNetworkError", "DistStoreError", "imed out", "Socket Timeout", "wait timeout", "connectFullMesh", "onnection "},
     "its process group never formed: not all ranks reached the store and each other",
     "", "", kError, "in init_process_group"},
    {"collective_timeout", kVictim, {"caught collective operation timeout", "Received a dump signal", "Timed out waiting ... operation to complete", "RuntimeError ... operation to complete", "failed to pass monitoredBarrier", "timed out in monitoredBarrier", "Operation timed out!", "got error: wait timeout", "got error: Socket Timeout"},
     "it timed out waiting for a peer, so it is probably a victim", "", "", kTimeout},
    {"rdma_failure", kVictim, {"Got completion from peer", "Got completion with error", "exceeded error retry count"},
     "a transfer over InfiniBand got no answer: the peer went away, or the network between them failed", kFindCulprit},
    {"lost_store", kVictim, {"DistNetworkError", "Failed to recv, got 0 bytes", "RendezvousConnectionError", "client socket has timed out"},
     "it lost its store or never reached it, so it is probably a victim: the node that serves it is gone or out of reach",
     "check that --master-addr or --rdzv-endpoint names a node of the job, and what became of that node"},
    {"lost_peer", kVictim, {"remote process exited", "ncclRemoteError", "Connection closed by remote", "RuntimeError ... Connection closed by peer", "RuntimeError ... Connection reset by peer", "torch.distributed. ... Connection closed by peer", "torch.distributed. ... Connection reset by peer", "gloo ... Connection closed by peer", "gloo ... Connection reset by peer", "Gloo connectFullMesh failed"},
     "it lost a peer, so it is probably a victim: another rank closed its connections"},
    {"communicator_aborted", kVictim, {"NCCL communicator was aborted"},
     "its communicator was aborted after an earlier error or a timeout, so it is probably a victim", kFindCulprit},
    {"peer_never_came", kVictim, {"DistStoreError", "RendezvousTimeoutError", "RendezvousClosedError", "retrieving ncclUniqueId", "clients joined"},
     "it waited at the store for a rank or a node that never came, so it is probably a victim",
     "see that every node has started, with the same address, port and number of nodes"},

    // Those that only say where to look.
    {"nccl_misuse", kCode, {"ncclInvalidUsage", "ncclInvalidArgument"},
     "NCCL was called in a way that it does not allow", kDebugNccl},
    {"nccl_failure", kUnknown, {"ncclSystemError", "ncclInternalError"},
     "NCCL failed, and this message alone does not say whether the network, the node or a peer is why", kDebugNccl},
    {"broken_heap", kCode, {"double free", "free(): invalid", "malloc(): ", "corrupted size vs", "corrupted double-linked list", "munmap_chunk(): ", "stack smashing detected"},
     "native code has damaged its own memory, often an extension that was built for another version",
     "rebuild the extensions; PYTHONMALLOC=debug may catch it sooner"},
    {"missing_library", kCode, {"Could not load library", "undefined symbol: ", "cannot open shared object file"},
     "a native library is missing, or is of another version than the one that its user was built for",
     "look in LD_LIBRARY_PATH for a second CUDA or cuDNN, and rebuild extensions for this PyTorch"},
    {"remote_failure", kNetwork, {"^Connection", "^TimeoutError", "HTTPError: 5", "HTTPError: 429", "HTTP Error 5", "HTTP Error 429", "URLError", "exceptions.ConnectionError", "exceptions.ChunkedEncodingError", "ReadTimeout", "ConnectTimeout", "EndpointConnectionError", "IncompleteRead", "RemoteDisconnected", "socket.gaierror", "socket.timeout"}},
    {"usage_error", kCode, {": error: unrecognized arguments", ": error: the following arguments", ": error: argument "}},
    {"dataset_error", kData, {"Caught ... in DataLoader worker process"}},
    {"missing_file", kCode, {"FileNotFoundError", "PermissionError", "NotADirectoryError", "IsADirectoryError"}},
    {"python_error", kCode, {"^AssertionError", "^AttributeError", "^ImportError", "^IndentationError", "^IndexError", "^KeyError", "^ModuleNotFoundError", "^NameError", "^NotImplementedError", "^SyntaxError", "^TypeError", "^UnboundLocalError", "^ValueError", "^ZeroDivisionError", "shapes cannot be multiplied", "must match the size of tensor", "Error(s) in loading state_dict"}},
  };
  // clang-format on
  return kRows;
}

const KnownFailure* KnownFailureNamed(std::string_view name) {
  const std::span<const KnownFailure> rows = KnownFailures();
  const auto row = std::ranges::find(rows, name, &KnownFailure::name);
  return row == rows.end() ? nullptr : &*row;
}

std::span<const KnownXid> KnownXids() {
  using enum FailureClass;
  // clang-format off
  static const std::vector<KnownXid> kRows = {
    {{11, 13, 25, 31, 32, 43, 68, 69, 80}, kCode, "a program faulted, as by a failed assert or a bad memory access in a kernel"},
    {{109}, kUnknown, "a context could not be switched in time, which a program or the GPU can cause"},
    {{48, 94, 95, 140}, kNode, "its memory has an error that ECC cannot correct; the hardware is suspect"},
    {{64}, kNode, "it could not retire bad memory; the hardware is suspect"},
    {{63, 92}, kUnknown, "it is retiring or correcting bad memory, which harms no job by itself"},
    {{74, 144, 145, 146, 147, 148, 149, 150}, kNode, "an NVLink error; the hardware is suspect"},
    {{79}, kNode, "it has fallen off the bus; the node needs attention"},
    {{46, 62, 110, 119, 120, 136, 143, 158}, kNode, "it or its firmware does not answer; the node needs attention"},
    {{}, kUnknown, "see NVIDIA's list of Xid errors"},
  };
  // clang-format on
  return kRows;
}

const KnownXid& KnownXidNumbered(int number) {
  return *std::ranges::find_if(KnownXids(), [&](const KnownXid& row) {
    return row.numbers.empty() || std::ranges::count(row.numbers, number) > 0;
  });
}

}  // namespace rankrun
