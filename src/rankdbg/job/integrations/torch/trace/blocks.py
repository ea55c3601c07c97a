"""What a rank holds of a parameter or its gradient, and where that lies in the whole."""

from __future__ import annotations

import math
import sys
from functools import lru_cache
from typing import Any, Iterator, NamedTuple, Sequence

from rankdbg.job.integrations.torch import sharding
from rankdbg.job.integrations.torch.trace.projections import Span, first_column_dim
from rankdbg.job.integrations.torch.training import plain_tensor
from rankdbg.job.values.viewers import TensorPart

_HOMES = ("tensor", "_tensor")  # of DTensor, since torch 2.5 and before
_MOST_TO_MAKE_DENSE = 1 << 24


class Where(NamedTuple):
    shape: tuple[int, ...]
    rows: Span
    columns: Span
    term: int = 0  # of a partial sum
    terms: int = 1
    is_guessed: bool = False


class Block(NamedTuple):
    tensor: Any
    where: Where


class Parameter(NamedTuple):
    tensor: Any
    flat_index: int | None = None  # under FSDP, `tensor` is the flat parameter that has it

    def weights(self) -> list[Block]:
        tensor = self.tensor
        if self.flat_index is not None:
            return self._of_fsdp(getattr(tensor, "_local_shard", tensor))  # set by the first forward
        if getattr(tensor, "ds_tensor", None) is not None:
            return self._of_zero_3(sharding.own_part(tensor))
        return _of_any(tensor)

    def gradients(self) -> list[Block]:
        tensor = self.tensor
        if self.flat_index is not None:
            gradient = tensor.grad if tensor.grad is not None else getattr(tensor, "_saved_grad_shard", None)
            is_reduced = gradient is not None and gradient.numel() == tensor._local_shard.numel()
            return self._of_fsdp(gradient) if is_reduced else []
        if getattr(tensor, "ds_tensor", None) is not None:
            return self._of_zero_3(sharding.own_gradient(tensor))
        if hasattr(tensor, "_hp_mapping"):  # ZeRO 1 and 2
            if (mapping := tensor._hp_mapping) is None:
                return []
            fragment = mapping.get_lp_grad_fragment(tensor._index_in_param_group)
            address = mapping.lp_fragment_address
            return list(_of_a_range(fragment.flatten()[: address.numel], tuple(tensor.shape), address.start))
        is_sparse = (
            tensor.grad is not None and tensor.grad.is_sparse and tensor.numel() <= _MOST_TO_MAKE_DENSE
        )
        return _of_any(tensor.grad.to_dense() if is_sparse else tensor.grad)

    def _of_fsdp(self, shard: Any) -> list[Block]:
        info = self.tensor._shard_param_infos[self.flat_index]
        if not info.in_shard:
            return []
        part = shard[info.offset_in_shard :][: info.numel_in_shard]
        return list(
            _of_a_range(part, tuple(self.tensor._shapes[self.flat_index]), info.intra_param_start_idx)
        )

    def _of_zero_3(self, part: TensorPart | str | None) -> list[Block]:
        if not isinstance(part, TensorPart):
            return []
        start = part.place * self.tensor.ds_tensor.numel()
        return list(_of_a_range(part.tensor, tuple(self.tensor.ds_shape), start))


def as_chunks(block: Block, rank: int, size: int) -> Iterator[Block]:
    """Hand-written tensor parallelism does not say how it has cut a weight, so each usual way is offered."""
    local = block.where.shape
    for dim in range(min(len(local), 2)):
        shape = tuple(each * size if at == dim else each for at, each in enumerate(local))
        starts = tuple(each * rank if at == dim else 0 for at, each in enumerate(local))
        yield Block(block.tensor, _box(shape, starts, local)._replace(is_guessed=True))


def _of_any(tensor: Any) -> list[Block]:
    local = plain_tensor(tensor)
    if local is None or local.is_complex() or not local.numel():
        return []
    shape = tuple(tensor.shape)
    if local is tensor:
        return [Block(local, _box(shape, (0,) * len(shape), shape))]
    mesh, term, terms = tensor.device_mesh, 0, 1
    for placement, size, at in zip(tensor.placements, mesh.shape, mesh.get_coordinate()):
        if placement.is_partial():
            term, terms = term * size + at, terms * size
            local = local / size if placement.reduce_op == "avg" else local
    starts = _starts_of(shape, mesh, tuple(tensor.placements))
    return [Block(local, _box(shape, starts, tuple(local.shape))._replace(term=term, terms=terms))]


@lru_cache(maxsize=256)
def _starts_of(shape: tuple[int, ...], mesh: Any, placements: tuple[Any, ...]) -> tuple[int, ...]:
    utilities = next(filter(None, (sys.modules.get(f"torch.distributed.{each}._utils") for each in _HOMES)))
    return tuple(utilities.compute_local_shape_and_global_offset(shape, mesh, placements)[1])


@lru_cache(maxsize=256)
def _box(shape: tuple[int, ...], starts: tuple[int, ...], sizes: tuple[int, ...]) -> Where:
    at = first_column_dim(shape)
    return Where(shape, Span(shape[:at], starts[:at], sizes[:at]), Span(shape[at:], starts[at:], sizes[at:]))


def _of_a_range(part: Any, shape: Sequence[int], start: int) -> Iterator[Block]:
    """Consecutive elements are the end of a row, whole rows, and the beginning of one."""
    at = first_column_dim(shape)
    height, width = math.prod(shape[:at]), math.prod(shape[at:])
    while part.numel():
        row, column = divmod(start, width)
        rows = 1 if column else max(1, part.numel() // width)
        columns = min(width - column, part.numel())
        spans = Span((height,), (row,), (rows,)), Span((width,), (column,), (columns,))
        yield Block(part[: rows * columns], Where(tuple(shape), *spans))
        part, start = part[rows * columns :], start + rows * columns
