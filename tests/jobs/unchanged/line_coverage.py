import os
import sys

import coverage
from asking import while_asked

measure = coverage.Coverage(data_file=None)
measure.start()
for _ in while_asked():
    import colorsys  # noqa: F401
if not os.fork():
    os._exit(0)
try:
    sys.exit("enough")
except SystemExit:
    measure.stop()
print(sorted(measure.get_data().measured_files()))
