#include "gpucheck/cuda_libraries.h"

#include <dlfcn.h>
#include <fnmatch.h>

#include <algorithm>

#include "base/files.h"
#include "base/text.h"
#include "host/process/command.h"

namespace rankrun {

namespace {

// It finds PyTorch without importing it, which would take seconds.
constexpr const char* kListFolders = R"py(
import glob, importlib.util, os, sys
torch = importlib.util.find_spec("torch")
origin = os.path.dirname(torch.origin) if torch and torch.origin else ""
places = [(origin, "lib"), (os.path.dirname(origin), "nvidia/*/lib")]
places += [(entry, "nvidia/*/lib") for entry in sys.path]
for prefix in sys.prefix, sys.base_prefix:
    places += [(prefix, "lib"), (prefix, "targets/*/lib")]
for top, pattern in places:
    print(*(glob.glob(glob.escape(top) + "/" + pattern) if top else []), sep="\n")
)py";

std::vector<std::string> FoldersToSearch(const std::string& python,
                                         const Environment& environment) {
  std::string listed = OutputOf({python, "-c", kListFolders}, environment, 1min).value_or("");
  listed += ReplaceAll(Lookup(environment, "LD_LIBRARY_PATH").value_or(""), ":", "\n");
  for (const char* name : {"CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH", "NCCL_ROOT"}) {
    if (const auto prefix = LookupNonEmpty(environment, name))
      listed += fmt::format("\n{0}/lib\n{0}/lib64", *prefix);
  }
  const std::vector<std::string_view> folders = Split(listed, '\n');
  return {folders.begin(), folders.end()};
}

// `names` are for the system's own search. Some wheels put a hash after the `stem`.
Status LoadLibrary(const std::vector<std::string>& folders, const std::string& stem,
                   std::vector<std::string> names) {
  for (const std::string& folder : folders) {
    std::vector<std::string> files = ListFolder(folder);
    std::erase_if(files, [&](const std::string& file) {
      return !file.starts_with(stem + ".so.") &&
             fnmatch((stem + "-????????.so*").c_str(), file.c_str(), 0) != 0;
    });
    if (files.empty()) continue;
    // No other is tried, as it would not be the one that the job uses.
    const std::string path = folder + "/" + std::ranges::max(files, NaturalLess);
    if (dlopen(path.c_str(), RTLD_LAZY | RTLD_GLOBAL) != nullptr) return kOk;
    return Fail("cannot load {}", Printable(dlerror()));
  }
  names.push_back(fmt::format("/usr/local/cuda/lib64/{}.so", stem));
  for (const std::string& name : names) {
    if (dlopen(name.c_str(), RTLD_LAZY | RTLD_GLOBAL) != nullptr) return kOk;
  }
  return Fail(
      "{} is not with the job's PyTorch, nor on the system; install a PyTorch with CUDA, or add "
      "its folder to LD_LIBRARY_PATH",
      stem);
}

// As for the job, a library in LD_PRELOAD comes first. That is how people swap in another NCCL.
template <typename Function>
Status Bind(Function& function, const char* name) {
  function = reinterpret_cast<Function>(dlsym(RTLD_DEFAULT, name));
  return function != nullptr ? Status(kOk) : Fail("the job's CUDA and NCCL have no {}", name);
}

template <typename Function>
std::string LibraryOf(Function function) {
  Dl_info symbol{};
  return dladdr(reinterpret_cast<void*>(function), &symbol) != 0 ? symbol.dli_fname : "";
}

}  // namespace

#define BIND(library, function) RANKRUN_TRY(Bind(found.library.function, #function))

Result<CudaLibraries> LoadCudaLibraries(const std::string& python, const Environment& environment) {
  const std::vector<std::string> folders = FoldersToSearch(python, environment);
  RANKRUN_TRY(LoadLibrary(folders, "libcudart",
                          {"libcudart.so.13", "libcudart.so.12", "libcudart.so.11.0"}));
  RANKRUN_TRY(LoadLibrary(folders, "libnccl", {"libnccl.so.2"}));
  CudaLibraries found;
  BIND(cuda, cudaRuntimeGetVersion);
  BIND(cuda, cudaGetErrorString);
  BIND(cuda, cudaGetDeviceCount);
  BIND(cuda, cudaDeviceGetPCIBusId);
  BIND(cuda, cudaDeviceGetAttribute);
  BIND(cuda, cudaSetDevice);
  BIND(cuda, cudaMemGetInfo);
  BIND(cuda, cudaMalloc);
  BIND(cuda, cudaMallocHost);
  BIND(cuda, cudaFree);
  BIND(cuda, cudaFreeHost);
  BIND(cuda, cudaMemcpy);
  BIND(cuda, cudaDeviceSynchronize);
  BIND(nccl, ncclGetErrorString);
  BIND(nccl, ncclGetLastError);
  BIND(nccl, ncclGetUniqueId);
  BIND(nccl, ncclCommInitRank);
  BIND(nccl, ncclCommDestroy);
  BIND(nccl, ncclAllReduce);
  found.cuda_path = LibraryOf(found.cuda.cudaMalloc);
  found.nccl_path = LibraryOf(found.nccl.ncclAllReduce);
  return found;
}

}  // namespace rankrun
