"""Cheap looks at parameters and their gradients."""

from __future__ import annotations

import sys
from typing import Any, Dict, Iterable, Iterator, Sequence, Tuple, TypeVar

from rankdbg.job.integrations.torch.raw import has_memory
from rankdbg.job.integrations.torch.training import nodes_behind, parameters_of, tensors_in

T = TypeVar("T")
# By a parameter's id, its gradient's id and version. Autograd and nearly all else that writes changes these.
Stamps = Dict[int, Tuple[int, int]]

_ELEMENTS_OF_AN_EXCERPT = 64
_MOST_EXCERPTS = 16


def stamps(parameters: Iterable[Any]) -> Stamps:
    gradients = ((id(each), each.grad) for each in parameters if each.is_leaf)
    return {key: (id(gradient), gradient._version) for key, gradient in gradients if gradient is not None}


def written(before: Stamps, after: Stamps) -> set[int]:
    return {key for key, stamp in after.items() if before.get(key) != stamp}


def untouched(parameters: list[Any], earlier: Stamps) -> Stamps:
    """Those of the earlier gradients that nothing has cleared or changed."""
    now = stamps(each for each in parameters if id(each) in earlier)
    kept = [each for each in parameters if id(each) in now and now[id(each)] == earlier[id(each)]]
    # Clearing through `.data`, or a buffer of which they are views, leaves no trace but the zeros.
    are_zero = not any(any(read(excerpt(each.grad))) for each in some_of(kept))
    return {} if are_zero else stamps(kept)


def ids_in(owner: Any) -> set[int]:
    """Of a parameter, of several, or of those of a module or an optimizer."""
    torch = sys.modules["torch"]
    if isinstance(owner, torch.Tensor):
        return {id(owner)}
    if isinstance(owner, torch.optim.Optimizer):
        return set(map(id, parameters_of(owner)))
    return set(map(id, owner.parameters() if isinstance(owner, torch.nn.Module) else owner))


def some_of(items: Sequence[T]) -> Sequence[T]:
    return items[:: len(items) // _MOST_EXCERPTS + 1]


def excerpt(value: Any) -> Any:
    """A copy of a few elements of what this rank holds, taken without waiting for a device. Or None."""
    torch, tensor = sys.modules["torch"], next(tensors_in(value, depth=0), None)
    if tensor is None or not tensor.is_floating_point() or tensor.element_size() < 2:
        return None
    if not (size := tensor.numel()) or not has_memory(tensor):
        return None
    stride = (size // _ELEMENTS_OF_AN_EXCERPT) | 1  # an odd one does not stay in one column
    return tensor.detach().take(torch.arange(0, size, stride, device=tensor.device))


def read(excerpt: Any) -> list[float]:
    """This waits for the device."""
    return [] if excerpt is None else list(excerpt.tolist())


def leaves_of(tensors: Iterable[Any]) -> Iterator[Any]:
    """What a backward pass from these would give gradients to."""
    return (each.variable for each in nodes_behind(tensors) if type(each).__name__ == "AccumulateGrad")
