"""A terminal for the job, so that the prompt can own the real one."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
import termios


class JobTerminal:
    def __init__(self) -> None:
        self.master, self.slave = os.openpty()
        os.set_blocking(self.master, False)
        # The relay leads the session. If the user's script did, its end would hang up on its background jobs.
        with contextlib.suppress(OSError):
            os.setsid()
        with contextlib.suppress(OSError):
            fcntl.ioctl(self.slave, termios.TIOCSCTTY, 0)
        attributes = termios.tcgetattr(self.slave)
        attributes[1] &= ~termios.OPOST  # the real terminal translates line ends
        termios.tcsetattr(self.slave, termios.TCSANOW, attributes)

    def resize(self, columns: int, rows: int) -> None:
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))
