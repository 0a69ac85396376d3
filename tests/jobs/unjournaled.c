// Linked statically, so that no library can be preloaded. With an argument, it then waits.
#include <fcntl.h>
#include <stdio.h>
#include <sys/shm.h>
#include <unistd.h>

int main(int argc, char** argv) {
  char path[64];
  snprintf(path, sizeof path, "/dev/shm/torch_%d_123_0", getpid());
  close(open(path, O_CREAT | O_RDWR, 0600));
  close(open("/dev/shm/unprovable", O_CREAT | O_RDWR, 0600));
  if (shmget(IPC_PRIVATE, 4096, IPC_CREAT | 0600) < 0) return 1;
  if (argc == 1) return 0;
  dprintf(open(argv[1], O_CREAT | O_WRONLY, 0666), "%d\n", getpid());
  pause();
}
