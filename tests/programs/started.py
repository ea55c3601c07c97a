import json
import os
import sys

variables = {name: value for name, value in os.environ.items() if name.startswith(("MY_", "CUDA_"))}
start = {"args": sys.argv[1:], "cwd": os.getcwd(), "env": variables}  # @start
os.write(1, f"STARTED {json.dumps(start, sort_keys=True)}\n".encode())
