// The linker sends all of this program's calls of aligned_alloc here, Asio's and libstdc++'s too.
// Some allocators that jobs preload lack it, such as conda-forge's jemalloc. glibc's would then
// answer, and theirs would crash on freeing the block.

#include <stdlib.h>

void* __wrap_aligned_alloc(size_t alignment, size_t size) {
  void* block = NULL;
  return posix_memalign(&block, alignment < sizeof block ? sizeof block : alignment, size) == 0
             ? block
             : NULL;
}
