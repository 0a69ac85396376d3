"""The launcher's end of the agent's socket.

conftest.py gives each test a process and namespaces of its own. OpenMP cannot be forked into those,
so tests import PyTorch and NumPy themselves, and go through their cases in one process.
"""

import json
import os
import socket
import types

from harness import BUILD, PATIENCE, WORK

FOLDER = BUILD / "lib/rankrun/python"
VARIABLES = {"PYTHONPATH": str(FOLDER), "RANKRUN_AGENT": f"{FOLDER}:0:{WORK}"}


class Launcher:
    def __init__(self):
        self.listener = socket.create_server(str(WORK / "agents"), family=socket.AF_UNIX)
        self.listener.settimeout(PATIENCE)

    def accept(self):
        self.link = self.listener.accept()[0]
        self.link.settimeout(PATIENCE)
        self.lines = self.link.makefile("rb")
        self.hello = self.receive("hello")
        return self

    def receive(self, kind):
        """Passes over messages of other kinds."""
        while True:
            line = self.lines.readline()
            assert line.startswith(b"\x1e")
            if (message := json.loads(line[1:]))["kind"] == kind:
                return message

    def send(self, question):
        self.link.sendall(f"{question}\n".encode())

    def ask(self, question):
        self.send(question)
        return self.receive(question.split()[0])


def start_agent():
    """In this process, as a warm start does."""
    launcher = Launcher()
    os.environ.update(VARIABLES)
    starter = types.ModuleType("starter")
    starter.__file__ = str(FOLDER / "sitecustomize.py")
    exec(compile((FOLDER / "sitecustomize.py").read_text(), "<starter>", "exec"), vars(starter))
    starter.start(hides_another=False)
    return launcher.accept()
