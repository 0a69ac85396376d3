// A rank that starts in a millisecond and leaves all it can: a helper, a detached orphan and shared
// memory. It exits 0 once the file `end` exists.

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/shm.h>
#include <unistd.h>

static void Leak(const char* role) {
  char name[32];
  prctl(PR_SET_NAME, role);
  snprintf(name, sizeof name, "/chaos-%d", getpid());  // NOLINT
  close(shm_open(name, O_CREAT | O_RDWR, 0600));
  shmget(getpid(), 4096, IPC_CREAT | 0600);
}

int main(void) {
  if (fork() == 0) {
    if (fork() == 0) setsid();
    Leak("chaos-helper");
    for (;;) pause();
  }
  Leak("chaos-rank");
  while (access("end", F_OK) != 0) {
    dprintf(STDOUT_FILENO, "step\n");
    usleep(1000);
  }
  return 0;
}
