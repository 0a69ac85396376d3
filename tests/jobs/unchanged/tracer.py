import os
import sys
import threading
import time

from asking import while_asked

seen = set()


def note(frame, event, argument):
    name = argument.__name__ if event.startswith("c_") else frame.f_code.co_name
    if not frame.f_code.co_filename.endswith("asking.py"):
        seen.add((os.path.basename(frame.f_code.co_filename), name))
    if frame.f_code is work.__code__:
        time.sleep(0.001)  # so that most questions come while Python keeps a copy of its variables
    return note


def work(first):
    kept, shared = [], 2
    for _ in while_asked():
        kept[:] = [(lambda: shared + first)()]
    try:
        sys.exit(3)
    except SystemExit:
        import colorsys  # noqa: F401
    return kept


threading.settrace(note)
threading.setprofile(note)
sys.settrace(note)
sys.setprofile(note)
result = work(1)
sys.setprofile(None)
sys.settrace(None)
print(result, *sorted(seen), sep="\n")
