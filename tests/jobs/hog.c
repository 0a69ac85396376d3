// The guest has no Python. Usage: hog MIB [PAUSE_MS]; it takes that much, a MiB at a time.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int argc, char** argv) {
  for (long left = strtol(argv[1], NULL, 10); left > 0; --left) {
    memset(mmap(NULL, 1 << 20, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1, 1 << 20);
    if (argc > 2) usleep(1000 * strtol(argv[2], NULL, 10));
  }
  return 0;
}
