// cuBLAS and cuDNN, as far as PyTorch's training calls them: each computation is one kernel. Their
// headers come only with the 10 GB environment, so unused trailing arguments are left out.

#include "tests/simgpu/cuda/kernels.h"

namespace simgpu {
namespace {

struct Handle {
  cudaStream_t stream = nullptr;
};

// From cublas_api.h and cudnn_graph.h.
constexpr int kBlasNotInitialized = 1;
constexpr int kBlasExecutionFailed = 13;
constexpr int kDnnInternalError = 4000;
constexpr int kDnnExecutionFailed = 5000;

int CreateHandle(Handle** handle, int failure) {
  if (UseContext() != cudaSuccess) return failure;
  *handle = new Handle;
  return 0;
}

int Compute(cudaStream_t stream, int failure) {
  return LaunchKernel(stream) == cudaSuccess ? 0 : failure;
}

}  // namespace
}  // namespace simgpu

using namespace simgpu;

#define SUCCEEDS(name) \
  int name() { return 0; }
#define DESCRIBES(name)               \
  int name(void** descriptor) {       \
    *descriptor = &Lasting<Handle>(); \
    return 0;                         \
  }
#define COMPUTES(name, failure) \
  int name(Handle* handle) { return Compute(handle->stream, failure); }

extern "C" {

int cublasCreate_v2(Handle** handle) { return CreateHandle(handle, kBlasNotInitialized); }
int cublasLtCreate(Handle** handle) { return CreateHandle(handle, kBlasNotInitialized); }

int cublasSetStream_v2(Handle* handle, cudaStream_t stream) {
  handle->stream = stream;
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* count) {
  *count = 1;
  return 0;
}

int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                   void*, void*, void*, size_t, cudaStream_t stream) {
  return Compute(stream, kBlasExecutionFailed);
}

DESCRIBES(cublasLtMatmulDescCreate)
DESCRIBES(cublasLtMatmulPreferenceCreate)
DESCRIBES(cublasLtMatrixLayoutCreate)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasGetMathMode)
SUCCEEDS(cublasGetPointerMode_v2)
SUCCEEDS(cublasLtDestroy)
SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutDestroy)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetWorkspace_v2)
COMPUTES(cublasDgemm_v2, kBlasExecutionFailed)
COMPUTES(cublasDotEx, kBlasExecutionFailed)
COMPUTES(cublasGemmEx, kBlasExecutionFailed)
COMPUTES(cublasGemmStridedBatchedEx, kBlasExecutionFailed)
COMPUTES(cublasSdot_v2, kBlasExecutionFailed)
COMPUTES(cublasSgemm_v2, kBlasExecutionFailed)
COMPUTES(cublasSgemmEx, kBlasExecutionFailed)
COMPUTES(cublasSgemmStridedBatched, kBlasExecutionFailed)
COMPUTES(cublasSgemv_v2, kBlasExecutionFailed)

int cudnnCreate(Handle** handle) { return CreateHandle(handle, kDnnInternalError); }
int cudnnSetStream(Handle* handle, cudaStream_t stream) {
  return cublasSetStream_v2(handle, stream);
}

int cudnnGetStream(Handle* handle, cudaStream_t* stream) {
  *stream = handle->stream;
  return 0;
}

int cudnnBackendCreateDescriptor(int /*type*/, void** descriptor) {
  *descriptor = &Lasting<Handle>();
  return 0;
}

// There is one engine for everything. It has no notes or knobs, and needs no workspace.
int cudnnBackendGetAttribute(void* /*descriptor*/, int /*name*/, int type, int64_t room,
                             int64_t* count, int64_t* values) {
  constexpr int kInt64 = 3;
  constexpr int kDescriptor = 15;
  if (count != nullptr) *count = type == kInt64 || type == kDescriptor ? 1 : 0;
  if (type == kInt64 && room > 0) *values = 0;
  return 0;
}

SUCCEEDS(cudnnBackendDestroyDescriptor)
SUCCEEDS(cudnnBackendFinalize)
SUCCEEDS(cudnnBackendSetAttribute)
SUCCEEDS(cudnnDestroy)
COMPUTES(cudnnBackendExecute, kDnnExecutionFailed)
COMPUTES(cudnnBatchNormalizationBackwardEx, kDnnExecutionFailed)
COMPUTES(cudnnBatchNormalizationForwardInference, kDnnExecutionFailed)
COMPUTES(cudnnBatchNormalizationForwardTrainingEx, kDnnExecutionFailed)

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(void*, int, int, void*, void*, void*,
                                                             void*, void*, size_t* bytes) {
  return *bytes = 0;
}

int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(void*, int, int, void*, void*,
                                                         size_t* bytes) {
  return *bytes = 0;
}

int cudnnGetBatchNormalizationBackwardExWorkspaceSize(void*, int, int, void*, void*, void*, void*,
                                                      void*, void*, void*, size_t* bytes) {
  return *bytes = 0;
}
}
