#include "tests/simgpu/nccl/warnings.h"

#include <cuda.h>
#include <dlfcn.h>
#include <strings.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <ctime>

#include "tests/simgpu/cuda/context.h"

namespace simgpu {
namespace {

char last_warning[1024];

bool PrintsWarnings() {
  const char* level = getenv("NCCL_DEBUG");
  for (const char* name : {"WARN", "INFO", "TRACE"}) {
    if (level != nullptr && strcasecmp(level, name) == 0) return true;
  }
  return false;
}

}  // namespace

ncclResult_t Warn(ncclResult_t result, const char* place, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(last_warning, sizeof last_warning, format, arguments);
  va_end(arguments);
  if (!PrintsWarnings()) return result;
  char host[256] = {};
  gethostname(host, sizeof host - 1);
  char stamp[32] = {};
  const time_t now = time(nullptr);
  if (tm local{}; NcclVersion() >= NCCL_VERSION(2, 26, 0))
    strftime(stamp, sizeof stamp, "[%F %T] ", localtime_r(&now, &local));
  printf("\n%s%s:%d:%d [%d] %s:1 NCCL WARN %s\n", stamp, host, getpid(), gettid(), CurrentDevice(),
         place, last_warning);
  fflush(stdout);
  return result;
}

ncclResult_t CheckCuda(cudaError_t error) {
  if (error == cudaSuccess) return ncclSuccess;
  const char* text = nullptr;
  cuGetErrorString(static_cast<CUresult>(error), &text);
  return Warn(ncclUnhandledCudaError, "enqueue.cc", "Cuda failure '%s'", text ? text : "");
}

int NcclVersion() {
  int version = NCCL_VERSION_CODE;
  if (void* library = dlopen("libnccl.so.2", RTLD_LAZY | RTLD_NOLOAD))
    reinterpret_cast<decltype(&ncclGetVersion)>(dlsym(library, "ncclGetVersion"))(&version);
  return version;
}

}  // namespace simgpu

const char* ncclGetLastError(ncclComm_t /*communicator*/) { return simgpu::last_warning; }
