"""Under `rankdbg run`: prints the seconds and bytes that the agent adds to a Python's start."""

import os
import statistics
import subprocess
import sys
import time

# Its argument names the modules that the program imports.
PROGRAM = (
    f"import {sys.argv[1]}; " + "print(open('/proc/self/status').read().partition('VmRSS:')[2].split()[0])"
)


def start(environment):
    began = time.perf_counter()
    kilobytes = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment)
    return time.perf_counter() - began, int(kilobytes) * 1024


bare = {name: value for name, value in os.environ.items() if "RANKDBG" not in name and name != "PYTHONPATH"}
pairs = [(start(os.environ), start(bare)) for _ in range(20)]
print(*(statistics.median(ours[at] - theirs[at] for ours, theirs in pairs) for at in (0, 1)))
