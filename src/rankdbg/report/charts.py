"""Lays out the flame graph, the chart of memory, and the errors between two runs."""

from __future__ import annotations

import math
from dataclasses import dataclass

from rankdbg.analysis.wording.phrases import spot
from rankdbg.common.domain.sizes import duration, size
from rankdbg.common.formats.snapshots import ErrorRow, Finding
from rankdbg.common.protocol.memory import HOST, MemorySeries
from rankdbg.common.protocol.pace import FlameBox

WIDTH, HEIGHT = 720, 180
_TICKS = 4
_DECADES = 8  # of relative error, from no colour to the full one at 1
_MOST_STEPS = 60


@dataclass
class Flame:
    left: float  # this and the width in percent
    width: float
    depth: int
    label: str
    title: str
    is_library: bool


@dataclass
class Curve:
    name: str
    points: str
    last: str


@dataclass
class Chart:
    place: str
    curves: list[Curve]
    sizes: list[tuple[float, str]]  # each tick with its y
    steps: list[tuple[float, int]]  # each tick with its x


@dataclass
class ErrorCell:
    error: float
    share: int  # of the full colour, in percent
    is_first: bool  # the first difference


@dataclass
class ErrorMap:
    phase: str
    steps: list[int]
    rows: dict[str, list[ErrorCell | None]]


def flames(boxes: list[FlameBox]) -> list[Flame]:
    whole = max((each["start_ms"] + each["ms"] for each in boxes), default=0) or 1
    return [
        Flame(
            round(100 * each["start_ms"] / whole, 2),
            round(100 * each["ms"] / whole, 2),
            each["depth"],
            f"{each['frame']['function']} ({spot(each['frame'])}) {duration(each['ms'])}",
            f"{each['frame']['file']}:{each['frame']['line']}, {duration(each['ms'])}",
            each["frame"]["library"],
        )
        for each in boxes
    ]


def memory_charts(series: list[MemorySeries]) -> list[Chart]:
    """One for the hosts, and one for the devices."""
    curves: dict[str, list[tuple[str, list[tuple[int, int]]]]] = {}
    for each in series:
        for place, sizes in each["sizes"].items():
            if points := list(zip(each["steps"], sizes, strict=False)):
                curves.setdefault("the host" if place == HOST else "the device", []).append(
                    (each["ranks"], points)
                )
    return [_chart(place, some) for place, some in curves.items()]


def _chart(place: str, curves: list[tuple[str, list[tuple[int, int]]]]) -> Chart:
    last, most = (max(1, *(point[axis] for _, points in curves for point in points)) for axis in (0, 1))
    shares = [tick / _TICKS for tick in range(_TICKS + 1)]
    return Chart(
        place,
        [
            Curve(
                f"rank {ranks}",
                " ".join(
                    f"{WIDTH * step / last:.1f},{HEIGHT * (1 - used / most):.1f}" for step, used in points
                ),
                size(points[-1][1]),
            )
            for ranks, points in curves
        ],
        [(HEIGHT * (1 - share), size(share * most)) for share in shares],
        [(WIDTH * round(share * last) / last, round(share * last)) for share in shares],
    )


def error_maps(rows: list[ErrorRow], findings: list[Finding]) -> list[ErrorMap]:
    """One for each phase."""
    steps = sorted({step for row in rows for step in row["steps"]})[:_MOST_STEPS]
    maps: dict[str, ErrorMap] = {}
    firsts = [(_row_of(each, rows), each.get("step")) for each in findings]
    for row in rows:
        marked = [step for its_row, step in firsts if its_row is row]
        cells = {
            step: ErrorCell(error, _share_of(error), step in marked)
            for step, error in zip(row["steps"], row["errors"], strict=False)
        }
        of_the_phase = maps.setdefault(row["phase"], ErrorMap(row["phase"], steps, {}))
        of_the_phase.rows[row["name"] or "the model"] = list(map(cells.get, steps))
    return list(maps.values())


def error_scale() -> list[tuple[str, int]]:
    return [(f"1e-{each}" if each else "1", _share_of(0.1**each)) for each in range(_DECADES, -1, -1)]


def _share_of(error: float) -> int:
    return round(100 * max(0, 1 + math.log10(min(error, 1)) / _DECADES)) if error > 0 else 0


def _row_of(finding: Finding, rows: list[ErrorRow]) -> ErrorRow | None:
    """That of its name, or else the nearest that holds it: a large model's layers share rows."""
    name = f"{finding.get('name')}."
    holding = [
        row
        for row in rows
        if row["phase"] == finding.get("phase") and (not row["name"] or name.startswith(f"{row['name']}."))
    ]
    return max(holding, key=lambda row: len(row["name"]), default=None)
