"""A rank with no torch, which starts in milliseconds."""

import json
import os

RANK_HERE = int(os.environ.get("RANK", "0"))


def double(value):
    result = value * 2  # @inside
    return result  # @return


def main():
    total, seen = 0, {"steps": []}
    for step in range(5):  # @loop
        total += double(step + RANK_HERE)  # @call
        seen["steps"].append(step)  # @append
        json.dumps(seen)  # @library
    print(f"rank {RANK_HERE} total {total}\n", end="", flush=True)  # @end


main()  # @main
