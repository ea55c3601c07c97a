"""Descriptors of ours in the job's process. It may close them all, and then reuse their numbers."""

from __future__ import annotations

import fcntl
import mmap
import os

from rankdbg.common.system import signal_errors


def move_up(descriptor: int) -> int:
    """To far above the numbers that the job's files get."""
    lowest = min(os.sysconf("SC_OPEN_MAX"), 1024) * 15 // 16
    try:
        return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, lowest)
    finally:
        os.close(descriptor)


def map_file(descriptor: int, size: int) -> mmap.mmap:
    """For good, and without the low descriptor that a mapping takes and does not need."""
    memory = mmap.mmap(descriptor, size)
    # If it were ever freed, it would close that number, which is the job's by then.
    # The collector does not look for cycles through code objects.
    cycle: list[object] = [memory]
    cycle.append(map_file.__code__.replace(co_consts=(cycle,)))
    with signal_errors.suppress(OSError):
        _close_the_copy_of(descriptor)
    return memory


def _close_the_copy_of(descriptor: int) -> None:
    """It is known by its file, and not by its number: the job's threads may open and close meanwhile."""
    file = os.readlink(f"/proc/self/fd/{descriptor}")
    for number in range(descriptor):
        with signal_errors.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{number}") == file:
                os.close(number)
                return


class OwnDescriptor:
    def __init__(self, descriptor: int) -> None:
        self.number = move_up(descriptor)
        self._file = os.fstat(self.number)

    @property
    def is_still_ours(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self.number), self._file)
        except OSError as error:
            signal_errors.pass_on(error)
            return False
