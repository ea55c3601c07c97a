import os
import sys

# `python -m` puts the working folder first, where a project's `types.py` or `rich/` would hide ours.
if sys.path[:1] == [os.getcwd()]:
    del sys.path[0]

from rankdbg.cli.main import main

main()
