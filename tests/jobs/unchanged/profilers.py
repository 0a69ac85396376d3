import cProfile
import pstats
import sys
import tracemalloc

from asking import while_asked

files = set()
if hasattr(sys, "monitoring"):
    started = sys.monitoring.events.PY_START
    sys.monitoring.use_tool_id(3, "files")
    sys.monitoring.register_callback(3, started, lambda code, _: files.add(code.co_filename))
    sys.monitoring.set_events(3, started)
tracemalloc.start()
with cProfile.Profile() as profile:
    for _ in while_asked():
        sorted(range(9))
if hasattr(sys, "monitoring"):
    sys.monitoring.set_events(3, 0)
print(tracemalloc.is_tracing(), sorted(files))
called = {name for _, _, name in pstats.Stats(profile).stats}
print(sorted(name for name in called if "sleep" not in name and "append" not in name))
