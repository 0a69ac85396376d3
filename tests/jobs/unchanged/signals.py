import ctypes
import faulthandler
import os
import signal

from asking import while_asked

print([signal.getsignal(number) for number in sorted(signal.valid_signals())])
print(faulthandler.is_enabled())
handled, cut_short = [], 0
for number in (signal.SIGURG, signal.SIGUSR1):
    signal.signal(number, lambda got, _: handled.append(got))
wakeups, writer = os.pipe2(os.O_NONBLOCK)
signal.set_wakeup_fd(writer)
# A blocked signal stays pending only if no thread takes it.
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
os.kill(os.getpid(), signal.SIGUSR1)
for _ in while_asked():
    cut_short += ctypes.CDLL(None).usleep(20_000) != 0
print(handled, cut_short, signal.sigpending())
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])
print(handled, os.read(wakeups, 99), flush=True)
os.kill(os.getpid(), signal.SIGTERM)
