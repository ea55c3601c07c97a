"""Of the model's inputs."""

from __future__ import annotations

from collections.abc import Sequence

from rankdbg.analysis.wording.diff.common import in_each, some_of

WHAT = "the batch"
UNSEEN = "a compiled function hides them in one run"
UNLIKE = "their rows have other shapes"
_NOT_THE_SAME = "The global batches are not the same"


def counts(theirs: int, ours: int, shared: int, names: Sequence[str]) -> str:
    each = f"{names[0]} has {_rows(theirs)} and {names[1]} has {ours}"
    return f"{_NOT_THE_SAME}: {each}, and they share {shared or 'none'}."


def unmatched(count: int, among: int, names: Sequence[str]) -> str:
    return f"{_NOT_THE_SAME}: of the {_rows(among)} in a pass, {names[0]} lacks {count} in this step."


def _rows(count: int) -> str:
    return f"{count} row{'s' * (count != 1)}"


def other_forms(forms: Sequence[Sequence[str]], names: Sequence[str]) -> str:
    shapes = [some_of([each[each.index("[") :] for each in side]) for side in forms]
    return (
        f"A row's shape is {in_each(shapes, names)}. "
        "If only the padding or the order of dimensions differs, the cause lies later."
    )


def changed(first: str, names: Sequence[str]) -> str:
    return (
        f"A row with the same {_named(first)} has another {some_of(list(map(_named, names)))}."
        if names
        else ""
    )


def _named(key: str) -> str:
    return f"argument {key}" if key[:1].isdigit() else f"`{key}`"


def shared(run: str) -> str:
    return f"Several ranks of {run} have the same rows."


def advice(differ_in_size: bool, share_rows: bool) -> str:
    if differ_in_size:
        return "Make the batch size, times the ranks, times the accumulated passes, equal in both runs."
    return (
        ""
        if share_rows
        else "Give both runs the same data in the same order, as with one seed for the sampler."
    )
