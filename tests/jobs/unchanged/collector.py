import gc
import threading
import time
import weakref

from asking import while_asked

threads, seen = set(), set()


class Cycle:
    def __init__(self):
        self.me = self

    def __del__(self):
        threads.add(threading.get_ident())


class Batch:
    pass


def train():
    for _ in while_asked():
        for enable in (gc.enable, gc.disable):
            enable()
            batch = Batch()
            is_alive = weakref.ref(batch)
            time.sleep(0.002)
            del batch
            seen.add((enable.__name__, gc.isenabled(), gc.get_threshold()[0], is_alive()))
        # With no tuple left to reuse, whichever thread makes the next one starts a collection.
        kept = [(number,) * length for number in range(2100) for length in (1, 3)]
        gc.enable()
        time.sleep(0.01)
        del kept
        Cycle()


gc.callbacks.append(lambda *_: threads.add(threading.get_ident()))
gc.set_threshold(20)
train()
gc.collect()
print(sorted(seen), threads == {threading.get_ident()})
