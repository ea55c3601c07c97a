"""Lines up the ranks' latest collectives, so that the same position of the same group shares a row."""

from __future__ import annotations

from collections.abc import Hashable

from rankdbg.analysis.mismatch import signatures_of
from rankdbg.analysis.waits import logged_position
from rankdbg.common.protocol.messages import LoggedOp


def align(logs: list[list[LoggedOp]]) -> list[list[LoggedOp | None]]:
    """Rows from oldest to newest, with one cell for each log. An uncounted call has a row of its own."""
    columns: list[dict[Hashable, LoggedOp]] = [
        {logged_position(op) if op["track"] else object(): op for op in log} for log in logs
    ]
    order: list[Hashable] = []
    for column in columns:
        before = len(order)
        for position in reversed(column):
            if position not in order:
                order.insert(before, position)
            before = order.index(position)
    return [[column.get(position) for column in columns] for position in order]


def label_of(op: LoggedOp) -> str:
    group = f"mesh dimension {op['mesh_dimension']}" if "mesh_dimension" in op else op["group"]
    return f"call {op['seq']} of {group}" if op["track"] else f"a call of {group}"


def is_mismatched(row: list[LoggedOp | None]) -> bool:
    return len(set(signatures_of([op for op in row if op and op["track"]]))) > 1
