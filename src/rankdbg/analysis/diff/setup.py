"""What differs in how two runs were set up."""

from __future__ import annotations

import math
from collections.abc import Iterator

from rankdbg.analysis.diff.runs import Run, Step
from rankdbg.common.formats.snapshots import SetupDifference
from rankdbg.common.protocol.trace import Group, ModuleCall

# If these are equal too, two runs of one layout make the same calls, and round alike.
_OF_THE_ARITHMETIC = ("version", "dtype", "hardware", "variable", "source")
_OF_NO_MEANING = ("initial_lr", "foreach", "capturable", "differentiable")


def is_alike(reference: Run, run: Run) -> bool:
    return reference.size == run.size and reference.facts["layout"] == run.facts["layout"]


def is_exact(reference: Run, run: Run) -> bool:
    is_the_same = all(reference.facts[topic] == run.facts[topic] for topic in _OF_THE_ARITHMETIC)
    return is_the_same and is_alike(reference, run) and reference.is_deterministic and run.is_deterministic


def changed_in(
    first: ModuleCall | Group | None, second: ModuleCall | Group | None
) -> dict[str, tuple[object, object]]:
    """Of the settings that both have."""
    theirs, ours = (each["settings"] if each else {} for each in (first, second))
    both = {name: (theirs[name], value) for name, value in ours.items() if name in theirs}
    return {name: values for name, values in both.items() if not _are_equal(*values)}


def _are_equal(first: object, second: object) -> bool:
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-7)
    return first == second


def changed_in_a_module(reference: Run, run: Run, module: str) -> dict[str, tuple[object, object]]:
    """But for sizes, which tensor parallelism changes."""
    changed = changed_in(reference.call(module), run.call(module))
    return {name: values for name, values in changed.items() if not _are_sizes(values)}


def _are_sizes(values: tuple[object, object]) -> bool:
    return (
        all(isinstance(each, float) and each.is_integer() and each > 0 for each in values)
        or str(values[0])[0] == "("
    )


def of_facts(reference: Run, run: Run) -> Iterator[SetupDifference]:
    for topic in dict.fromkeys([*reference.facts, *run.facts]):
        theirs, ours = reference.facts[topic], run.facts[topic]
        for name in dict.fromkeys([*theirs, *ours]):
            is_in_both = name in theirs and name in ours
            if theirs.get(name) != ours.get(name) and (is_in_both or topic not in ("seed", "version")):
                yield {"topic": topic, "name": name, "values": [theirs.get(name), ours.get(name)]}


def of_modules(reference: Run, run: Run, modules: list[str]) -> Iterator[SetupDifference]:
    for module in modules:
        for name, values in changed_in_a_module(reference, run, module).items():
            yield _difference("module", f"{module}.{name}".lstrip("."), values)


def of_optimizers(reference: Step, step: Step) -> Iterator[SetupDifference]:
    theirs, ours = (each.updates[min(each.updates)]["groups"] for each in (reference, step))
    for first, second in zip(theirs, ours, strict=False) if len(theirs) == len(ours) else ():
        if first["optimizer"] != second["optimizer"]:
            yield _difference("optimizer", "class", (first["optimizer"], second["optimizer"]))
        for name, values in changed_in(first, second).items():
            if name not in _OF_NO_MEANING:
                yield _difference("optimizer", name, values)


def _difference(topic: str, name: str, values: tuple[object, object]) -> SetupDifference:
    return {
        "topic": topic,
        "name": name,
        "values": [f"{each:g}" if isinstance(each, float) else str(each) for each in values],
    }
