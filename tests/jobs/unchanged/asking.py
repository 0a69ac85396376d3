"""Lets a program go on while the test has rankrun ask it. Its output must not count the rounds."""

import os
import time

ballast = []


def while_asked():
    """Holds a MiB for each byte of "asked", since growth is what makes rankrun take a census."""
    while True:
        yield
        while len(ballast) < os.path.getsize("asked"):
            ballast.append(b"x" * (1 << 20))
        if os.path.exists("enough"):
            return
        time.sleep(0.002)
