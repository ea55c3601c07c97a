"""Under a framework all ranks stand in one line of the user's, such as `trainer.fit()`. This looks inside."""

from __future__ import annotations

from collections.abc import Sequence

from rankdbg.analysis import stacktree
from rankdbg.analysis.snapshot_index import history_of, line_of
from rankdbg.analysis.ties import Side
from rankdbg.analysis.wording import frameworks as words
from rankdbg.common.formats.snapshots import Line, users_frames
from rankdbg.common.protocol.messages import Frame

_MAX_SIDES = 3


def explain(sides: Sequence[Side]) -> tuple[list[str], list[Line]]:
    """The callbacks that asked for the sides' calls, and the frames at which their stacks part."""
    sentences, lines = [], list[Line]()
    for ranks, cohort, op in sides[:_MAX_SIDES]:
        purpose = op.get("purpose", "") if op else ""
        if stack := history_of(cohort)["asked_at"].get(purpose):
            sentences.append(words.asked_for(ranks, purpose, stack[0]))
            lines.append(stack[0])
    return [*sentences, _parting(sides[:_MAX_SIDES])], lines


def _parting(sides: Sequence[Side]) -> str:
    stacks = [side.cohort["stack"] for side in sides]
    if not all(stack and stack[0]["library"] for stack in stacks):
        return ""
    node = stacktree.merge(enumerate(stacks))
    while len(node.children) == 1 and not node.ends:
        (node,) = node.children.values()
    firsts = [child.frame for child in node.children.values() if child.frame]
    if len(firsts) < 2 or not all(frame["library"] for frame in firsts):
        return ""
    if "/torch/" in firsts[0]["file"] and all(side.op and "purpose" in side.op for side in sides):
        return ""  # the purposes say more
    if len({str(list(map(line_of, users_frames(stack)[-1:]))) for stack in stacks}) > 1:
        return ""
    ways = [
        (
            {rank for at in child.members for rank in sides[at].ranks},
            _from(child.frame, stacks[child.members[0]]),
        )
        for child in node.children.values()
    ]
    return words.parting(ways)


def _from(frame: Frame | None, stack: list[Frame]) -> list[Frame]:
    """That frame and those that it has called, outermost first."""
    at = next(at for at, each in enumerate(stack) if each is frame)
    return stack[at::-1]
