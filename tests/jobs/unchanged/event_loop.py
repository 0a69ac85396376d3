import asyncio
import os
import signal

from asking import while_asked


async def main():
    signalled, results = asyncio.Event(), set()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, signalled.set)
    for _ in while_asked():
        child = await asyncio.create_subprocess_exec("echo", "hi", stdout=asyncio.subprocess.PIPE)
        os.kill(os.getpid(), signal.SIGUSR1)
        results.add(repr(await asyncio.gather(child.communicate(), signalled.wait())))
        signalled.clear()
    print(results)
    raise LookupError("no more batches")


asyncio.run(main())
