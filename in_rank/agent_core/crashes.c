#include "in_rank/agent_core/crashes.h"

#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <string.h>

#include "in_rank/agent_core/link.h"

// In faulthandler's words.
static const char* const kHeadlines[] = {
    [SIGILL] = "Fatal Python error: Illegal instruction\n\n",
    [SIGABRT] = "Fatal Python error: Aborted\n\n",
    [SIGBUS] = "Fatal Python error: Bus error\n\n",
    [SIGFPE] = "Fatal Python error: Floating-point exception\n\n",
    [SIGSEGV] = "Fatal Python error: Segmentation fault\n\n",
};
enum { kSignals = sizeof kHeadlines / sizeof *kHeadlines };

static struct sigaction next_actions[kSignals];
static void (*dump_stack)(int);
// glibc prints a broken heap or stack past every hook, and keeps that text for core dumps.
static struct {
  unsigned size;
  char text[];
} * *abort_message;
static void (*copy_stderr)(const char*, size_t);

static void (*HandlerOf(int number))(int) {
  struct sigaction action = {0};
  sigaction(number, NULL, &action);
  return action.sa_handler;
}

static void OnCrash(int number) {
  const int saved_errno = errno;
  sigaction(number, &next_actions[number], NULL);
  if (copy_stderr != NULL) {
    if (abort_message != NULL && *abort_message != NULL)
      copy_stderr((*abort_message)->text, strlen((*abort_message)->text));
    // It shows the moment of the crash, from which the process may take long to end.
    copy_stderr("\n", 1);
    copy_stderr(kHeadlines[number], strlen(kHeadlines[number]));
  }
  // When Python exits, faulthandler gives up the signal and frees what its handler needs.
  if (IsLinkConnected() && HandlerOf(SIGURG) == dump_stack) {
    SendOnLink(kHeadlines[number], strlen(kHeadlines[number]));
    dump_stack(SIGURG);
  }
  errno = saved_errno;
  raise(number);
}

// faulthandler moves all handlers to a stack of 16 KiB. With AMX one signal's frame takes 11, and
// the kernel kills a process whose next frame does not fit.
static void EnlargeSignalStack(void) {
  static char room[1 << 20];
  sigaltstack(&(stack_t){.ss_sp = room, .ss_size = sizeof room}, NULL);
}

PYTHON_FUNCTION(CatchCrashes) {
  if (dump_stack == NULL) {  // the first call is on the main thread, and forks inherit its work
    dump_stack = HandlerOf(SIGURG);
    EnlargeSignalStack();
    abort_message = dlsym(RTLD_DEFAULT, "__abort_msg");
    *(void**)&copy_stderr = dlsym(RTLD_DEFAULT, "rankrun_copy_stderr");
  }
  const struct sigaction action = {.sa_handler = OnCrash, .sa_flags = SA_NODEFER | SA_ONSTACK};
  for (int number = 0; number < kSignals; ++number) {
    if (kHeadlines[number] != NULL && HandlerOf(number) != OnCrash && HandlerOf(number) != SIG_IGN)
      sigaction(number, &action, &next_actions[number]);
  }
  return NONE();
}
