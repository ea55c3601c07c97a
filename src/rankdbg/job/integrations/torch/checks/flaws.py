"""Whether tensors hold a NaN or an Inf. On a device, each answer costs a sync, so they are asked together."""

from __future__ import annotations

import math
import sys
from typing import Any, Callable, Iterable, NamedTuple

from rankdbg.job.integrations.torch.device.registry import devices
from rankdbg.job.integrations.torch.raw import has_memory
from rankdbg.job.integrations.torch.training import tensors_in

_TESTS = {"NaN": "isnan", "Inf": "isposinf", "-Inf": "isneginf"}


def floats_in(values: list[Any]) -> list[Any]:
    return [
        tensor.detach() if tensor.requires_grad else tensor
        for value in values
        for tensor in tensors_in(value)
        if tensor.is_floating_point() and has_memory(tensor)
    ]


def is_on_a_device(tensors: list[Any]) -> bool:
    return bool(tensors) and (devices.of(tensors[0].device) or devices.of(tensors[-1].device)) is not None


def total(tensor: Any) -> Any:
    return tensor.sum(dtype=sys.modules["torch"].float32) if tensor.element_size() < 4 else tensor.sum()


def bounds(tensors: list[Any]) -> list[Any]:
    """A few numbers with the same flaws as `tensors`, which need not be kept alive then."""
    return [bound for tensor in tensors if tensor.numel() for bound in tensor.aminmax()]


def flaw_in(values: list[Any]) -> str:
    tensors = floats_in(values)
    if are_finite(tensors):
        return ""
    return next(
        (flaw for flaw, test in _TESTS.items() if any(getattr(each, test)().any() for each in tensors)), ""
    )


def may_have_a_flaw(tensors: list[Any]) -> bool:
    """A device's always may, since it is not asked."""
    if is_on_a_device(tensors):
        return True
    # A selective checkpoint counts the operations, and would miss ours when it computes again.
    with sys.modules["torch"]._C._DisableTorchDispatch():
        return not are_finite(
            [each.detach() if each.dim() and each.requires_grad else each for each in tensors]
        )


def worst(flaws: Iterable[str]) -> str:
    found = set(flaws)
    return next((flaw for flaw in _TESTS if flaw in found), "")


def are_finite(tensors: list[Any]) -> bool:
    """A sum is the quickest look. It may overflow by itself, so a bad one is only a reason to look closer."""
    numbers = [total(each) if each.dim() else each for each in tensors]
    if len(numbers) < 2:
        return not numbers or math.isfinite(numbers[0].item())
    by_device: dict[object, list[Any]] = {}
    for number in numbers:
        by_device.setdefault(number.device, []).append(number)
    stack = sys.modules["torch"].stack
    return all(math.isfinite(stack(each).sum().item()) for each in by_device.values())


class _Question(NamedTuple):
    numbers: list[Any]
    is_computed: Callable[[], bool]
    on_flaw: Callable[[str], None]


class Questions:
    """Those about the host's tensors are answered at once, and those about a device's at `answer`."""

    def __init__(self) -> None:
        self.are_put_off = False
        self._open: list[_Question] = []

    def ask(self, values: list[Any], on_flaw: Callable[[str], None]) -> None:
        tensors = floats_in(values)
        device = devices.of(tensors[0].device) if tensors else None
        if device is not None:
            self.are_put_off = True
            self._open.append(_Question(bounds(tensors), device.mark(), on_flaw))
        elif flaw := flaw_in(tensors):
            on_flaw(flaw)

    def answer(self, last_values: list[Any], on_flaw: Callable[[str], None]) -> None:
        """Asks one more, and answers all in their order."""
        if not (self._open or last_values):
            return
        questions, self._open = self._open, []
        numbers = [number for each in questions for number in each.numbers]
        if are_finite(numbers + floats_in(last_values)):
            return
        for each in questions:
            # One from a stream that ours has not waited for may not be there yet.
            if each.is_computed() and (flaw := flaw_in(each.numbers)):
                each.on_flaw(flaw)
        if flaw := flaw_in(last_values):
            on_flaw(flaw)
