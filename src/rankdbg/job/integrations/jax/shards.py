"""The shards that this process holds, as one array. Only the slice that is being read is ever copied."""

from __future__ import annotations

import math
import sys
from typing import Any, Sequence, Tuple, Union

Corner = Tuple[int, ...]
Axis = Union[int, range]  # what a slice has kept of it


class Shards:
    def __init__(self, blocks: dict[Corner, Any], axes: Sequence[Axis]) -> None:
        self._blocks = blocks
        self._axes = axes
        self.shape = tuple(len(each) for each in axes if isinstance(each, range))
        self.dtype = next(iter(blocks.values())).dtype

    @classmethod
    def of(cls, array: Any) -> Any:
        """An ndarray if there is one shard. Gaps for other processes' shards are closed up."""
        numpy = sys.modules["numpy"]
        shards = {tuple(each.start or 0 for each in shard.index): shard for shard in array.addressable_shards}
        starts = [sorted(set(each)) for each in zip(*shards)]
        if len(shards) == 1 or len(shards) != math.prod(map(len, starts)):  # then they make no box
            return numpy.asarray(shards[min(shards)].data)
        sizes = array.sharding.shard_shape(array.shape)
        blocks = {}
        for corner, shard in shards.items():
            closed_up = tuple(axis.index(at) * size for at, axis, size in zip(corner, starts, sizes))
            blocks[closed_up] = numpy.asarray(shard.data)
        return cls(blocks, [range(len(axis) * size) for axis, size in zip(starts, sizes)])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Shards:
        left = iter(index if isinstance(index, tuple) else (index,))
        axes = [each[next(left, slice(None))] if isinstance(each, range) else each for each in self._axes]
        return Shards(self._blocks, axes)

    def assemble(self) -> Any:
        ranges = [each if isinstance(each, range) else range(each, each + 1) for each in self._axes]
        whole = sys.modules["numpy"].empty(list(map(len, ranges)), self.dtype)
        for corner, block in self._blocks.items():
            targets, sources = zip(*map(_overlap, ranges, corner, block.shape))
            whole[targets] = block[sources]
        return whole.reshape(self.shape)


def _overlap(wanted: range, start: int, size: int) -> tuple[slice, slice]:
    """Along one axis: the places among the wanted that a block holds, and where they are in that block."""
    first, last = (
        len(range(wanted.start, min(edge, wanted.stop), wanted.step)) for edge in (start, start + size)
    )
    held = wanted[first:last]
    return slice(first, last), slice(held[0] - start, held[-1] - start + 1, held.step) if held else slice(0)
