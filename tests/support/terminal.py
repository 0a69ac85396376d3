"""A person at a real terminal, with a real interactive shell."""

import fcntl
import os
import select
import termios

from harness import UID, Process, until


class Terminal:
    def __init__(self):
        self.master, slave = os.openpty()
        os.fchown(slave, UID, -1)
        self.unread = ""
        self.shell = Process(
            *("bash", "--norc", "--noediting", "-i"),
            env={"PS1": "$ ", "TERM": "dumb"},
            **dict.fromkeys(("stdin", "stdout", "stderr"), slave),
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        self.expect("$ ")

    def type(self, keys):
        os.write(self.master, keys.encode())

    def expect(self, text):
        def shown():
            while select.select([self.master], [], [], 0)[0]:
                self.unread += os.read(self.master, 65536).decode()
            return text in self.unread

        try:
            until(shown, text)
        except AssertionError as error:
            raise AssertionError(f"{error}; the screen has {self.unread!r}") from None
        before, _, self.unread = self.unread.partition(text)
        return before

    def expect_status(self, status):
        self.expect("$ ")
        self.type("echo status=$?\n")
        self.expect(f"status={status}")
