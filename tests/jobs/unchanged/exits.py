import atexit
import code
import inspect
import pickle
import sys
import traceback

from asking import while_asked


class Application:
    quit = sys.exit


class Console(code.InteractiveConsole):
    def write(self, text):
        print("the console shows", text.splitlines()[-1])


print(sys.exit, inspect.signature(sys.exit), sys.exit.__doc__, sys.exit.__self__.__name__)
print(pickle.loads(pickle.dumps(sys.exit)) is sys.exit, sys.excepthook is sys.__excepthook__)
print(len(sys.meta_path), sys.path)
for arguments, keywords in [([], {}), ([3], {}), (["no"], {}), ([1, 2], {}), ([], {"status": 1})]:
    try:
        Application().quit(*arguments, **keywords)
    except BaseException:
        traceback.print_exc()
Console().push("1 / 0")
atexit.register(print, "last")
atexit.register(lambda: list(while_asked()))
atexit.register(print, "first")
sys.exit("the loss is not finite")
