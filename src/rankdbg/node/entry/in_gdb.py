"""Runs in gdb's own Python, attached to a rank. It starts a thread there, and has that run some Python.

The job's threads may be anywhere, even inside `malloc` or the loader. So one of them is used only where it
can hold neither's lock, and only to start ours. The others run on during each call.
"""

from __future__ import annotations

import os
from typing import Any

_PROC = "/proc/{pid}/task/{thread}/{name}"
_NAME = "rankdbg-entry"
# For each machine: the number of `futex`, and those of the calls that sleep, poll or wait for a child.
# Among those is `restart_syscall`, which goes on with one that an earlier attach has interrupted.
_SYSTEM_CALLS = {
    "x86_64": (202, (7, 23, 34, 35, 61, 219, 230, 232, 247, 270, 271, 281)),
    "aarch64": (98, (22, 72, 73, 95, 101, 115, 128, 260)),
}
_WAIT_BITSET = 9  # condition variables and semaphores wait so, and the locks of `malloc` do not
_TRIES_FOR_OUR_THREAD = 500


def enter(gdb: Any, source: str) -> None:
    def call(function: str, *arguments: object, result: str = "int") -> int:
        parameters = ", ".join("char *" if isinstance(each, str) else "long" for each in arguments)
        words = ", ".join(f'"{each}"' if isinstance(each, str) else str(each) for each in arguments)
        return int(gdb.parse_and_eval(f"(({result} (*)({parameters or 'void'})) {function})({words})"))

    gdb.execute("set language c", to_string=True)
    for library in ("/libc[.-]", "/libpthread", "/libpython"):
        gdb.execute(f"sharedlibrary {library}", to_string=True)
    job = gdb.selected_inferior()
    wait = int(gdb.parse_and_eval("(long) &sem_wait"))
    gdb.parse_and_eval("&PyGILState_Ensure")  # so that we fail before we have changed anything
    if (host := _safe_thread(gdb, job)) is None:
        print("RANKDBG busy")
        return
    host.switch()
    handle = call("calloc", 1, 128, result="long")
    semaphore = handle + 64
    call("sem_init", semaphore, 0, 0)
    if call("pthread_create", handle, 0, wait, semaphore):
        raise RuntimeError("the process cannot start another thread")
    thread = int(gdb.parse_and_eval(f"*(long *) {handle}"))
    try:
        call("pthread_setname_np", thread, _NAME)
        call("pthread_detach", thread)
        for _ in range(_TRIES_FOR_OUR_THREAD):
            ours = [each for each in job.threads() if _read(job, each, "comm") == [_NAME]]
            if ours and _waits_for(job, ours[-1], semaphore):
                break
            call("usleep", 1000)
        else:
            raise RuntimeError("our thread has not started")
        ours[-1].switch()
        state = call("PyGILState_Ensure")
        call("PyRun_SimpleStringFlags", source, 0)
        call("PyGILState_Release", state)
        print("RANKDBG entered")
    finally:
        call("sem_post", semaphore)


def _safe_thread(gdb: Any, job: Any) -> Any:
    """One that waits, or else one that stands in the interpreter's own code."""
    futex, sleeps = _SYSTEM_CALLS.get(os.uname().machine, (None, ()))
    calls = [(each, _read(job, each, "syscall")) for each in job.threads()]
    waiting = [
        each for each, call in calls if call[:1] == [str(futex)] and int(call[2], 16) & 0x7F == _WAIT_BITSET
    ]
    waiting += [each for each, call in calls if call and call[0] in map(str, sleeps)]
    for thread in waiting or job.threads():
        thread.switch()
        if waiting or _is_in_the_interpreter(gdb, job):
            return thread
    return None


def _is_in_the_interpreter(gdb: Any, job: Any) -> bool:
    """Whether the selected thread stands in libpython, or in the program itself."""
    address = gdb.newest_frame().pc()
    if library := gdb.solib_name(address):
        return "libpython" in library
    with open(f"/proc/{job.pid}/maps") as maps:
        for line in maps:
            start, stop = (int(each, 16) for each in line.split()[0].split("-"))
            if start <= address < stop and line.rstrip().endswith(os.readlink(f"/proc/{job.pid}/exe")):
                return True
    return False


def _waits_for(job: Any, thread: Any, semaphore: int) -> bool:
    return _read(job, thread, "syscall")[1:2] == [hex(semaphore)]


def _read(job: Any, thread: Any, name: str) -> list[str]:
    try:
        with open(_PROC.format(pid=job.pid, thread=thread.ptid[1], name=name)) as file:
            return file.read().split()
    except OSError:
        return []
