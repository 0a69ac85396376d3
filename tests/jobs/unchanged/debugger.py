import pdb
import sys

from asking import while_asked


class Keyboard:
    commands = ["!rate = 2", "p rate", *["step"] * 4, "continue"]

    def readline(self):
        if self.commands[0] == "p rate":
            list(while_asked())
        return self.commands.pop(0) + "\n"


def train():
    rate = 1
    pdb.Pdb(stdin=Keyboard(), stdout=sys.stdout, readrc=False).set_trace()
    print("the rate is", rate)
    sys.exit(rate)


train()
