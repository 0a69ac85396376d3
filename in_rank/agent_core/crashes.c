#include "in_rank/agent_core/crashes.h"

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

static void (*HandlerOf(int number))(int) {
  struct sigaction action = {0};
  sigaction(number, NULL, &action);
  return action.sa_handler;
}

static void OnCrash(int number) {
  const int saved_errno = errno;
  sigaction(number, &next_actions[number], NULL);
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
  }
  const struct sigaction action = {.sa_handler = OnCrash, .sa_flags = SA_NODEFER | SA_ONSTACK};
  for (int number = 0; number < kSignals; ++number) {
    if (kHeadlines[number] != NULL && HandlerOf(number) != OnCrash && HandlerOf(number) != SIG_IGN)
      sigaction(number, &action, &next_actions[number]);
  }
  return NONE();
}
