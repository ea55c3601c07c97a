"""Who waits for whom, laid out in columns: each box stands left of those that it waits for."""

from __future__ import annotations

from dataclasses import dataclass

from rankdbg.analysis.snapshot_index import SnapshotIndex, top_of
from rankdbg.analysis.waits import ranks_in
from rankdbg.analysis.wording.phrases import spot, who
from rankdbg.report.view import state_of

BOX_WIDTH, BOX_HEIGHT = 230, 66
_GAP_X, _GAP_Y, _MARGIN = 70, 22, 12
_MAX_BOXES, _MAX_COLUMNS = 12, 4


@dataclass(eq=False)
class Box:
    ranks: set[int]
    doing: str
    place: str
    missing: set[int]
    x: int = 0
    y: int = 0

    @property
    def name(self) -> str:
        name = who(self.ranks)
        return name if len(name) < 28 else f"rank {min(self.ranks)} and {len(self.ranks) - 1} more"


@dataclass
class Picture:
    boxes: list[Box]
    arrows: list[str]  # SVG paths
    width: int
    height: int
    left_out: int  # ranks


def draw(index: SnapshotIndex, culprits: set[int]) -> Picture | None:
    everybody = _boxes(index)
    if len(everybody) < 2:
        return None
    # From the culprits outwards, so that a large job shows the part that matters.
    boxes = [box for box in everybody if box.ranks & culprits][:1] or everybody[:1]
    depths = {boxes[0]: 0}
    for box in boxes:
        for other in everybody:
            if (
                other not in depths
                and len(boxes) < _MAX_BOXES
                and (other.missing & box.ranks or box.missing & other.ranks)
            ):
                depths[other] = min(depths[box] + bool(other.missing & box.ranks), _MAX_COLUMNS - 1)
                boxes.append(other)
    deepest, filled = max(depths.values()), [0] * _MAX_COLUMNS
    for box in boxes:
        box.x = _MARGIN + (deepest - depths[box]) * (BOX_WIDTH + _GAP_X)
        box.y = _MARGIN + filled[depths[box]] * (BOX_HEIGHT + _GAP_Y)
        filled[depths[box]] += 1
    arrows = [
        _arrow(box, other)
        for box in boxes
        for other in boxes
        if other is not box and box.missing & other.ranks
    ]
    width, height = max(box.x for box in boxes) + BOX_WIDTH, max(box.y for box in boxes) + BOX_HEIGHT
    return Picture(
        boxes,
        arrows,
        width + _GAP_X,
        height + _GAP_X,
        sum(len(box.ranks) for box in everybody if box not in depths),
    )


def _boxes(index: SnapshotIndex) -> list[Box]:
    groups = [group for world in index.by_world() for group in world.graph.groups]
    found: dict[tuple[int, str, str], Box] = {}
    for number, group in enumerate(groups):
        for ranks, cohort in index.cohorts_of(group.ranks):
            place = cohort["wait"] and (cohort["wait"]["called_at"] or cohort["wait"]["place"])
            key = (number, state_of(cohort), spot(place) if place else "")
            found.setdefault(key, Box(set(), *key[1:], set(group.missing))).ranks.update(ranks)
    calls: dict[int, list[Box]] = {}
    for (number, _, _), box in found.items():
        calls.setdefault(number, []).append(box)
    for boxes in calls.values():  # different calls in one position wait for each other
        for box in boxes:
            box.missing = box.missing | {
                rank for other in boxes if other.doing != box.doing for rank in other.ranks
            }
    awaited = {rank for group in groups for rank in group.missing} - ranks_in(groups)
    for ranks, cohort in index.cohorts_of(awaited):
        top = top_of(cohort["stack"])
        key = (-1, state_of(cohort), spot(top) if top else "")
        found.setdefault(key, Box(set(), *key[1:], set())).ranks.update(ranks)
    absent = awaited - index.of_rank.keys()
    return [*found.values(), *([Box(absent, "never started", "", set())] if absent else [])]


def _arrow(start: Box, end: Box) -> str:
    right, from_y, to_y = start.x + BOX_WIDTH, start.y + BOX_HEIGHT // 2, end.y + BOX_HEIGHT // 2
    if start.x < end.x:
        bend = (right + end.x) // 2
        return f"M{right},{from_y} C{bend},{from_y} {bend},{to_y} {end.x - 2},{to_y}"
    if start.x == end.x:
        return f"M{right},{from_y} C{right + 45},{from_y} {right + 45},{to_y} {right + 2},{to_y}"
    from_x, to_x, low = (
        start.x + BOX_WIDTH // 2,
        end.x + BOX_WIDTH // 2,
        max(start.y, end.y) + BOX_HEIGHT + 55,
    )
    return f"M{from_x},{start.y + BOX_HEIGHT} C{from_x},{low} {to_x},{low} {to_x},{end.y + BOX_HEIGHT + 2}"
