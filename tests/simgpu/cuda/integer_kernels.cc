#include "tests/simgpu/cuda/integer_kernels.h"

#include <array>
#include <mutex>
#include <string_view>

#include "tests/simgpu/cuda/memory.h"

// The arguments are laid out as in CUDALoops.cuh, Reduce.cuh and CompareKernels.cu, which are under
// ATen/native/cuda in PyTorch's source.
namespace simgpu {
namespace {

constexpr int kMostIntegers = 4096;

using Decoder = Work (*)(void** arguments);

struct Decoders {
  std::mutex lock;
  std::map<const void*, Decoder> by_kernel;
};

int64_t& Integer(const char* address) { return *reinterpret_cast<int64_t*>(Contents(address)); }

template <typename Functor>
Work Elementwise(void** arguments) {
  const int count = *static_cast<int*>(arguments[0]);
  const auto functor = *static_cast<Functor*>(arguments[1]);
  const auto tensors = *static_cast<typename Functor::Tensors*>(arguments[2]);
  if (count > kMostIntegers) return {};
  return [=] {
    for (int at = 0; at < count; ++at) functor(tensors, at);
  };
}

struct AddScalar {
  using Tensors = std::array<char*, 2>;
  int64_t scalar;
  int64_t alpha;
  void operator()(const Tensors& tensors, int at) const {
    Integer(tensors[0] + 8 * at) = Integer(tensors[1] + 8 * at) + alpha * scalar;
  }
};

struct Compare {
  using Tensors = std::array<char*, 3>;
  int relation;
  void operator()(const Tensors& tensors, int at) const {
    const int64_t left = Integer(tensors[1] + 8 * at);
    const int64_t right = Integer(tensors[2] + 8 * at);
    const std::array holds = {left >= right, left > right, left <= right, left < right};
    *reinterpret_cast<bool*>(Contents(tensors[0] + at)) = holds.at(relation);
  }
};

template <int kTensors>
struct OffsetCalculator {
  int dimensions;
  uint32_t dividers[25][3];
  uint32_t strides[25][kTensors];
};

struct Reduction {
  char functor;
  int64_t identity;
  int element_size, inputs, outputs, rest_of_config[13];
  OffsetCalculator<1> input;
  OffsetCalculator<2> output;
  const char* source;
  const char* target;
};

Work Sum(void** arguments) {
  const auto sum = *static_cast<Reduction*>(arguments[0]);
  if (sum.outputs != 1 || sum.input.dimensions > 1 || sum.inputs > kMostIntegers) return {};
  return [=] {
    int64_t total = 0;
    for (int64_t at = 0; at < sum.inputs; ++at)
      total += Integer(sum.source + at * sum.input.strides[0][0]);
    Integer(sum.target) = total;
  };
}

// The names are mangled, and "l" is a long.
Decoder DecoderOf(std::string_view name) {
  const auto has = [&](std::string_view part) { return name.find(part) != name.npos; };
  if (has("13reduce_kernelI") && has("11sum_functorIlllE")) return Sum;
  const bool is_dense = has("29vectorized_elementwise_kernelI") ||
                        (has("27unrolled_elementwise_kernelI") && has("15LoadWithoutCast"));
  if (is_dense && has("21CUDAFunctorOnSelf_addIlE")) return Elementwise<AddScalar>;
  if (is_dense && has("14CompareFunctorIlE")) return Elementwise<Compare>;
  return nullptr;
}

}  // namespace

Work IntegerWork(const void* kernel, void** arguments) {
  auto& decoders = Lasting<Decoders>();
  const std::lock_guard held(decoders.lock);
  const auto found = decoders.by_kernel.find(kernel);
  return found == decoders.by_kernel.end() ? Work() : found->second(arguments);
}

}  // namespace simgpu

// nvcc has each library announce its kernels when it is loaded.
extern "C" void __cudaRegisterFunction(void** /*module*/, const void* kernel, const char* name) {
  using namespace simgpu;
  if (const Decoder decoder = DecoderOf(name)) {
    const std::lock_guard held(Lasting<Decoders>().lock);
    Lasting<Decoders>().by_kernel[kernel] = decoder;
  }
}
