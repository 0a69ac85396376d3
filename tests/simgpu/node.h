#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

// One node's GPUs, as the files in $SIMGPU describe them. README.md lists the facts.
namespace simgpu {

inline constexpr int64_t kMiB = 1 << 20;
inline constexpr int kFirstPciBus = 0xa0;

struct Gpu {
  int64_t total = 0;  // negative if it has no memory of its own
  int minor = 0;
  unsigned throttle_reasons = 0;
  int clock_percent = 100;
  int error_of_kernels = 0;
  int xid_of_kernels = 0;
  bool is_exclusive = false;
  bool flips_bits = false;
};

struct Use {
  int gpu = 0;
  unsigned pid = 0;
  int64_t bytes = 0;  // negative if the driver cannot tell
  std::string list;   // empty if it is on none
};

struct Xid {
  int gpu = 0;
  int number = 0;

  auto operator<=>(const Xid&) const = default;
};

struct Node {
  std::vector<Gpu> gpus;
  std::vector<int> cuda_order;
  std::vector<Use> uses;
  std::map<Xid, int> xid_counts;
  std::map<std::string, int> quirks;  // of the driver

  int64_t UsedOn(int gpu) const;
  // The code that this call of the driver returns, if it returns.
  int Enter(const std::string& call);
};

std::string NodeFolder();
Node ReadNode();

// The file's size is what this process holds on that GPU. It counts for as long as any process has
// the descriptor, because a forked child keeps a real context's memory too.
int OpenContextFile(int gpu);
void RaiseXid(Xid xid);

std::array<unsigned char, 16> UuidOf(int gpu);
std::string UuidText(const char* prefix, int gpu);
std::string ModelOf(const Gpu& gpu);

}  // namespace simgpu
