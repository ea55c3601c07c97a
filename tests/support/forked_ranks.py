"""Starts a job's ranks after one import of torch, which is most of what a small job costs.

`plain_ranks` runs this as `python -c`, so that its frame is not taken for the job's own code.
Its arguments are the modules to import first, the program, and the program's arguments.
"""

import gc
import importlib
import os
import sys
import types


def fork_ranks():
    """Returns in each rank. The parent ends as a shell would, with the last status that is not 0."""
    pids = []
    for rank in range(int(os.environ["WORLD_SIZE"])):
        os.environ["RANK"] = str(rank)  # before the fork, since the agent reads it as the child begins
        pids.append(os.fork())
        if pids[-1] == 0:
            return
    status = 0
    for pid in pids:
        ending = os.waitpid(pid, 0)[1]
        status = (128 + os.WTERMSIG(ending) if os.WIFSIGNALED(ending) else os.WEXITSTATUS(ending)) or status
    os._exit(status)


_, modules, *sys.argv = sys.argv
sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
gc.disable()  # collecting is a fifth of the import's cost
for name in modules.split(","):
    importlib.import_module(name)
gc.freeze()  # else each rank copies every page of the heap when it first collects
gc.enable()
fork_ranks()

# Fresh processes would not share their seeds.
sys.modules["torch"].default_generator.seed()
if "numpy.random" in sys.modules:
    sys.modules["numpy.random"].seed()
launcher, main = sys.modules["__main__"], types.ModuleType("__main__")
main.__file__, sys.modules["__main__"] = sys.argv[0], main
with open(sys.argv[0], "rb") as file:
    code = compile(file.read(), sys.argv[0], "exec")
exec(code, vars(main))
