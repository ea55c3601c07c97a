"""Reads the options of torchrun, DeepSpeed and accelerate from their command lines."""

from __future__ import annotations

import re

_SWITCHES = re.compile(
    r"-[mq]|--(standalone|module|run_path|virtual_local_rank|no_\w+|use_\w+|enable_cpu_affinity|force_multi"
    r"|save_pid|quiet|debug|elastic_training|bind_cores_to_rank|cpu|multi_gpu|tpu|ipex|same_network|dynamo_use_\w+)"
)


def split(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """The launcher's own options, spelled with underscores, and the words after them."""
    options, rest = {}, list(words)
    while rest and rest[0].startswith("-"):
        name, equals, value = rest.pop(0).partition("=")
        name = name[:2] + name[2:].replace("-", "_")
        if name == "--":
            break
        takes_a_value = not equals and not _SWITCHES.fullmatch(name)
        if takes_a_value and rest and not rest[0].startswith("--") and not rest[0].endswith(".py"):
            value = rest.pop(0)
        options[name] = value
    return options, rest[:1] + rest[1 + (rest[1:2] == ["--"]) :]


def number(options: dict[str, str], name: str, default: int = 0) -> int:
    """A range such as `2:4` gives its least number, and a word such as `gpu` gives 0."""
    values = [value for typed, value in options.items() if name.startswith(typed)]  # as argparse abbreviates
    if not values:
        return default
    least = values[-1].partition(":")[0]
    return int(least) if least.isdecimal() else 0
