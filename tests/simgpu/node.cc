#include "tests/simgpu/node.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <set>
#include <sstream>

namespace simgpu {
namespace {

bool Lives(int pid) {
  std::string stat;
  std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/stat"), stat);
  return !stat.empty() && stat.find(") Z") == std::string::npos;
}

void ReadFact(const std::string& line, Node& node) {
  std::istringstream words(line);
  const auto number = [&] {
    int64_t value = 0;
    return words >> value ? value : 0;
  };
  const auto word = [&] {
    std::string text;
    return words >> text ? text : "";
  };
  const std::string fact = word();
  if (fact == "gpu") {
    node.gpus.push_back({number() * kMiB, static_cast<int>(number())});
  } else if (fact == "process") {
    const Use use{static_cast<int>(number()), static_cast<unsigned>(number()), number() * kMiB,
                  word()};
    if (const int life = number(); life == 0 || Lives(life)) node.uses.push_back(use);
  } else if (fact == "used") {
    node.uses.push_back({.gpu = static_cast<int>(number()), .bytes = number() * kMiB});
  } else if (fact == "xid") {
    ++node.xid_counts[{static_cast<int>(number()), static_cast<int>(number())}];
  } else if (fact == "throttled") {
    Gpu& gpu = node.gpus.at(number());
    words >> gpu.throttle_reasons >> gpu.clock_percent;
  } else if (fact == "broken") {
    Gpu& gpu = node.gpus.at(number());
    words >> gpu.error_of_kernels >> gpu.xid_of_kernels;
  } else if (fact == "exclusive") {
    node.gpus.at(number()).is_exclusive = true;
  } else if (fact == "flips") {
    node.gpus.at(number()).flips_bits = true;
  } else if (fact == "order") {
    for (int gpu = 0; words >> gpu;) node.cuda_order.push_back(gpu);
  } else if (fact == "hang") {
    node.quirks["hang " + word()] = 1;
  } else if (fact == "mig" || fact == "integrated") {
    node.quirks[fact] = 1;
  } else if (std::set<std::string>{"init", "list", "cuda", "stride", "grow"}.contains(fact)) {
    node.quirks[fact] = number();
  } else if (!fact.empty()) {
    fprintf(stderr, "simgpu: there is no fact \"%s\"\n", fact.c_str());
    abort();
  }
}

void ReadFacts(const std::string& path, Node& node) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) ReadFact(line, node);
}

void ReadContext(const std::string& path, Use use, Node& node) {
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  struct flock lock = {.l_type = F_RDLCK};
  struct stat file = {};
  if (fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK && fstat(fd, &file) == 0) {
    use.bytes = file.st_size;
    node.uses.push_back(use);
  }
  close(fd);
}

}  // namespace

int64_t Node::UsedOn(int gpu) const {
  int64_t used = 0;
  for (const Use& use : uses) used += use.gpu == gpu && use.bytes > 0 ? use.bytes : 0;
  return used;
}

int Node::Enter(const std::string& call) {
  if (quirks.contains("hang " + call)) {
    std::ofstream(NodeFolder() + ".hung") << getpid() << "\n";
    for (;;) pause();
  }
  return quirks[call];
}

std::string NodeFolder() {
  const char* folder = getenv("SIMGPU");
  return folder != nullptr ? folder : "/nonexistent";
}

Node ReadNode() {
  Node node;
  const std::string facts = NodeFolder() + "/facts";
  ReadFacts(facts, node);  // first, because the other files speak of its GPUs
  if (access(facts.c_str(), F_OK) != 0) {
    for (int minor = 0; minor < 4; ++minor) node.gpus.push_back({16384 * kMiB, minor});
  }
  std::error_code no_folder;
  for (const auto& entry : std::filesystem::directory_iterator(NodeFolder(), no_folder)) {
    Use use{.list = "compute"};
    if (sscanf(entry.path().filename().c_str(), "context.%d.%u", &use.gpu, &use.pid) == 2) {
      ReadContext(entry.path(), use, node);
    } else if (entry.path().filename() != "facts") {
      ReadFacts(entry.path(), node);
    }
  }
  if (node.cuda_order.empty()) {
    node.cuda_order.resize(node.gpus.size());
    std::iota(node.cuda_order.begin(), node.cuda_order.end(), 0);
  }
  return node;
}

int OpenContextFile(int gpu) {
  const std::string path =
      NodeFolder() + "/context." + std::to_string(gpu) + "." + std::to_string(getpid());
  const int fd = open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
  struct flock lock = {.l_type = F_WRLCK};
  fcntl(fd, F_OFD_SETLK, &lock);
  return fd;
}

void RaiseXid(Xid xid) {
  std::ofstream(NodeFolder() + "/xids", std::ios::app)
      << "xid " << xid.gpu << " " << xid.number << "\n";
}

std::array<unsigned char, 16> UuidOf(int gpu) {
  std::array<unsigned char, 16> uuid = {static_cast<unsigned char>(gpu << 4 | 0xa), 0x1b, 0x2c,
                                        0x3d};
  const size_t of_node = std::hash<std::string>()(NodeFolder());
  std::memcpy(&uuid[8], &of_node, sizeof of_node);
  return uuid;
}

std::string UuidText(const char* prefix, int gpu) {
  std::string text = prefix;
  int at = 0;
  for (const unsigned char byte : UuidOf(gpu)) {
    if (at == 0 || at == 4 || at == 6 || at == 8 || at == 10) text += '-';
    text += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
    ++at;
  }
  return text;
}

std::string ModelOf(const Gpu& gpu) { return "Simulated " + std::to_string(gpu.total / kMiB); }

}  // namespace simgpu
