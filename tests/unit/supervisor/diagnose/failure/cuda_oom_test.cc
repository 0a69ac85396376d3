#include "supervisor/diagnose/failure/cuda_oom.h"

#include <gmock/gmock.h>

namespace rankrun {
namespace {

// tests/cuda has the real messages of PyTorch 2.1 and 2.10. These are the forms that it cannot get.
TEST(CudaOom, OlderAndNewerFormsOfTheMessageAreRead) {
  const std::string head =
      "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 500.00 MiB. GPU 1 has a total "
      "capacity of 8.00 GiB of which 392.00 MiB is free. ";
  const struct {
    const char* form;
    std::string text;
    std::optional<Bytes> in_use;
    const char* variable;
  } kCases[] = {
      {"2.0",
       "RuntimeError: CUDA out of memory. Tried to allocate 500.00 MiB (GPU 1; 8.00 GiB total "
       "capacity; 7.00 GiB already allocated; 392.00 MiB free; 7.25 GiB reserved in total by "
       "PyTorch)",
       std::nullopt, "PYTORCH_CUDA_ALLOC_CONF"},
      {"without NVML",
       head + "Of the allocated memory 7.00 GiB is allocated by PyTorch, and 256.00 MiB is "
              "reserved by PyTorch but unallocated.",
       std::nullopt, "PYTORCH_CUDA_ALLOC_CONF"},
      {"2.14",
       head + "Including non-PyTorch memory, this process has 7.50 GiB memory in use. Of the "
              "allocated memory 7.00 GiB is allocated by PyTorch, with 24.00 MiB allocated in "
              "private pools (e.g., CUDA Graphs), and 256.00 MiB is reserved by PyTorch but "
              "unallocated. If reserved but unallocated memory is large try setting "
              "PYTORCH_ALLOC_CONF=expandable_segments:True",
       7680 * kMiB, "PYTORCH_ALLOC_CONF"}};
  for (const auto& [form, text, in_use, variable] : kCases) {
    SCOPED_TRACE(form);
    const CudaOomMessage read = ParseCudaOom(text).value();
    EXPECT_EQ(std::tie(read.gpu, read.requested, read.free, read.capacity),
              std::tuple(1, 500 * kMiB, 392 * kMiB, 8 * kGiB));
    EXPECT_EQ(std::tie(read.allocated, read.unallocated, read.in_use, read.variable),
              std::tuple(7 * kGiB, 256 * kMiB, in_use, variable));
    EXPECT_EQ(Diagnose({.message = read}).value().kind, CudaOom::Kind::kNeverFitted);
    const GpuTenant outsider{GpuTenant::Kind::kOutsider, 7, 5 * kGiB};
    EXPECT_EQ(Diagnose({.message = read, .tenants = {outsider}}).value().kind,
              CudaOom::Kind::kOutsiders);
  }
}

}  // namespace
}  // namespace rankrun
