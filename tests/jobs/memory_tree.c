// memory_tree SEED CGROUP BUDGET_MIB: builds a random tree of processes and memory in that cgroup.
// By the cgroup's own counters, it then stays 2 MiB under the budget for a while, and goes 8 MiB
// over. It leaves out what escapes a budget, and freed pages that are written again or were already
// shared, because the cgroup's counters misreport those.

#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/wait.h>
#include <unistd.h>

enum { kMiB = 1 << 20, kPage = 4096, kLargest = 24 * kMiB, kMostAreas = 64 };

struct Area {
  char* start;
  size_t size;
  int is_heap;  // and of this process alone
};

static struct Area areas[kMostAreas];
static int area_count;
static long budget;
static int stat_fd;

static size_t Pick(size_t below) { return (size_t)random() % below; }

static long Counter(const char* text, const char* key) {
  return strtol(strstr(text, key) + strlen(key), NULL, 10);
}

// What the kernel could not drop without swap. Lazily freed pages are on its file lists, though
// they are no file's.
static long KernelsFigure(void) {
  char text[8192] = "\n";
  if (pread(stat_fd, text + 1, sizeof text - 2, 0) <= 0) abort();
  const long cache = Counter(text, "\nfile ") - Counter(text, "\nshmem ");
  const long freed = Counter(text, "\nactive_file ") + Counter(text, "\ninactive_file ") - cache;
  return Counter(text, "\nanon ") + Counter(text, "\nshmem ") - freed;
}

static void Touch(volatile char* start, size_t size, int writes) {
  for (size_t at = 0; at < size; at += kPage) writes ? (void)(start[at] = 1) : (void)start[at];
}

static char* Map(size_t size, int flags, int fd) {
  char* start =
      mmap(NULL, size, PROT_READ | PROT_WRITE, flags | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0);
  if (start == MAP_FAILED) abort();
  if (area_count < kMostAreas)
    areas[area_count++] = (struct Area){start, size, fd < 0 && flags == MAP_PRIVATE};
  return start;
}

static struct Area PartOf(struct Area area) {
  const size_t pages = area.size / kPage;
  const size_t first = Pick(pages);
  return (struct Area){area.start + first * kPage, (1 + Pick(pages - first)) * kPage, area.is_heap};
}

static void Free(struct Area* area) {
  const struct Area part = PartOf(*area);
  madvise(part.start, part.size, MADV_FREE);
  *area = areas[--area_count];  // the counters would not show a write until the next reclaim
}

static void FillFile(int fd, size_t size) {
  if (fd < 0 || ftruncate(fd, (off_t)size) != 0) abort();
  const size_t how = Pick(3);
  if (how != 0) posix_fallocate(fd, 0, (off_t)size);
  if (how == 1) return;
  Touch(Map(size, MAP_SHARED, fd), how == 0 ? size : size / 2, 1);
  if (how == 0 && Pick(2) == 0) close(fd);
}

static void Allocate(size_t kind) {
  const size_t size = (1 + Pick(kLargest / kMiB)) * kMiB;
  char name[64];
  snprintf(name, sizeof name, "/dev/shm/tree-%ld", random());  // NOLINT
  if (kind <= 1) {
    char* heap = Map(size, MAP_PRIVATE, -1);
    if (kind == 1) madvise(heap, size, MADV_HUGEPAGE);
    Touch(heap, size, 1);
    if (area_count < kMostAreas && Pick(3) == 0) Free(&areas[area_count - 1]);
  } else if (kind == 2) {  // as torch.load(mmap=True)
    const struct Area file = {Map(kLargest, MAP_PRIVATE, open("/dataset", O_RDONLY)), kLargest};
    const struct Area written = PartOf(file);
    Touch(file.start, size, 0);
    Touch(written.start, written.size, 1);
  } else if (kind == 3) {
    Touch(Map(size, MAP_SHARED, -1), size, 1);
  } else if (kind == 4) {
    FillFile(memfd_create("tree", 0), size);
  } else if (kind == 5) {
    const int fd = open(name, O_CREAT | O_RDWR, 0600);
    unlink(name);
    FillFile(fd, size);
  } else if (kind == 6) {
    FillFile(shm_open(strrchr(name, '/'), O_CREAT | O_RDWR, 0600), size);
  } else if (kind == 7) {
    Touch(shmat(shmget(IPC_PRIVATE, size, 0600), NULL, 0), size, 1);
  } else {
    Touch(Map(size, MAP_SHARED, open("/dev/shm/of-another-job", O_RDWR)), size, 0);
  }
}

static void Reuse(size_t kind) {
  struct Area* area = &areas[Pick((size_t)area_count)];
  const struct Area part = PartOf(*area);
  if (kind == 2 && part.is_heap) {
    Free(area);
  } else {
    Touch(part.start, part.size, kind == 1);
  }
}

// One process acts at a time, so the tree is the same for each seed.
static void Grow(int steps) {  // NOLINT(misc-no-recursion)
  for (; steps > 0; --steps) {
    const size_t kind = Pick(19);
    if (kind < 15 && KernelsFigure() + kLargest + 4L * kMiB > budget) continue;
    if (kind < 9) Allocate(kind);
    if (kind >= 9 && kind < 15 && area_count > 0) Reuse(kind % 3);
    if (kind < 15) continue;
    // The counters would call a shared page free although another process still needs it.
    for (int at = 0; at < area_count; ++at) areas[at].is_heap = 0;
    int done[2];
    const unsigned seed = (unsigned)random();
    if (pipe(done) != 0) abort();
    if (fork() == 0) {
      srandom(seed);
      Grow(steps / 2);
      if (write(done[1], "", 1) == 1) pause();
    }
    if (read(done[0], &(char){0}, 1) != 1) abort();
  }
}

static void FillUpTo(long figure) {
  for (long missing = 0; (missing = (figure - KernelsFigure()) / kMiB * kMiB) > 0;)
    Touch(Map((size_t)missing, MAP_PRIVATE, -1), (size_t)missing, 1);
}

int main(int argc, char** argv) {
  if (argc != 4 || chdir(argv[2]) != 0 || write(open("cgroup.procs", O_WRONLY), "0", 1) != 1)
    return 2;
  srandom((unsigned)strtoul(argv[1], NULL, 10));
  budget = strtol(argv[3], NULL, 10) * kMiB;
  stat_fd = open("memory.stat", O_RDONLY);
  Grow(14);
  dprintf(STDOUT_FILENO, "tree %ld\n", KernelsFigure());
  FillUpTo(budget - 2L * kMiB);
  usleep(600000);
  dprintf(STDOUT_FILENO, "survived %ld\n", KernelsFigure());
  FillUpTo(budget + 8L * kMiB);
  sleep(30);
  return 0;
}
