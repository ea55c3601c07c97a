"""Lines up the ranks' latest collectives, so that the same position of the same group shares a row."""

from __future__ import annotations

from rankdbg.analysis.mismatch import signatures_of
from rankdbg.analysis.waits import Position, logged_position
from rankdbg.common.protocol.messages import LoggedOp


def align(logs: list[list[LoggedOp]]) -> list[list[LoggedOp | None]]:
    """Rows from oldest to newest, with one cell for each log."""
    order: list[Position] = []
    for log in logs:
        before = len(order)
        for position in map(logged_position, reversed(log)):
            if position not in order:
                order.insert(before, position)
            before = order.index(position)
    columns = [{logged_position(op): op for op in log} for log in logs]
    return [[column.get(position) for column in columns] for position in order]


def is_mismatched(row: list[LoggedOp | None]) -> bool:
    return len(set(signatures_of([op for op in row if op and op["track"]]))) > 1
