#pragma once

// What an agent answers when it is asked what grows in its process, and what that explains.

#include "base/json_fields.h"

namespace rankrun {

// A container, tensor or cache, and the variable that leads to it.
struct Holder {
  enum class Form { kItems, kCache, kChain, kElements, kContents };
  std::string path;
  std::string type;
  std::string owner;  // the class that it is an attribute of, if any
  std::string file;
  int line = 0;
  Form form = Form::kItems;
  int64_t count = 0;
  int64_t capacity = 0;  // 0 if it has no bound
  // Since that census. If it is 0, the holder does not grow, and the sizes are of all of it.
  int64_t added = 0;
  int since = 0;
  Bytes ram = 0;
  Bytes objects = 0;  // the part of `ram` that has reference counts in its pages
  Bytes shared = 0;
  Bytes pinned = 0;
  Bytes device = 0;
  bool has_tensors = false;
  bool has_graphs = false;
  bool is_unweighed = false;  // its graphs may hold much more
  bool is_metric = false;     // of torchmetrics
};
RANKRUN_FIELDS(Holder, path, type, owner, file, line, form, count, capacity, added, since, ram,
               objects, shared, pinned, device, has_tensors, has_graphs, is_unweighed, is_metric)

struct Census {
  int number = 0;
  bool is_whole = false;  // it has been through all of the user's own objects
  std::vector<Holder> holders;
  Bytes resident = 0;
  Bytes writable = 0;              // all that it has mapped for itself, touched or not
  std::optional<Bytes> heap_used;  // by malloc's count
  std::optional<Bytes> heap_free;
  std::optional<Bytes> gpu_allocated;  // by PyTorch's
  std::optional<Bytes> gpu_reserved;
};

// One variable, in all the processes that have it.
struct Grower {
  Holder holder;                // of the first of them
  int workers = 0;              // 0 if it is in the rank itself
  double bytes_per_second = 0;  // of all together
  double share = 0;             // of the measured growth
};
RANKRUN_FIELDS(Grower, holder, workers, bytes_per_second, share)

struct GrowthCause {
  enum class Kind {
    kHolders,
    kUnweighedGraphs,  // nothing else explains it, but their size is unknown
    kCopiedAfterFork,  // the holder itself does not grow
    kKeptByAllocator,  // a holder is given if its small tensors may be the reason
    kOutsideContainers
  };
  Kind kind = Kind::kHolders;
  std::vector<Grower> growers;
  double bytes_per_second = 0;  // as measured
  Bytes room = 0;               // at the census
  std::optional<Bytes> gpu_allocated;
  std::optional<Bytes> gpu_reserved;
};
RANKRUN_FIELDS(GrowthCause, kind, growers, bytes_per_second, room, gpu_allocated, gpu_reserved)

}  // namespace rankrun
