import contextlib
import sys
from unittest import mock

from asking import while_asked


class LoudError(Exception):
    def __str__(self):
        print("somebody wanted the message")
        return "loud"


def exit_and_go_on():
    with contextlib.suppress(SystemExit):
        try:
            raise LoudError
        except LoudError:
            sys.exit(2)


names = "builtins.open", "os.getpid", "os.open", "os.sysconf", "time.monotonic", "time.thread_time"
with contextlib.ExitStack() as patches:
    mocks = [patches.enter_context(mock.patch(name)) for name in names]
    exit_and_go_on()
    list(while_asked())
print([one.mock_calls for one in mocks])
