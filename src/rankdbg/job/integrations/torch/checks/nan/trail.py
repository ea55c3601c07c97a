"""What is noted of a forward pass, so that a NaN can be traced back once it shows."""

from __future__ import annotations

import math
import weakref
from collections import deque
from types import CodeType
from typing import Any, Iterator, Tuple

from rankdbg.common.protocol.messages import Place
from rankdbg.job.integrations.torch.checks import flaws
from rankdbg.job.integrations.torch.device.registry import devices
from rankdbg.job.integrations.torch.raw import has_memory
from rankdbg.job.integrations.torch.training import tensors_in

ELEMENTS_WORTH_KEEPING = 1 << 22  # in one pass. Of the tensors beyond that, only the bounds are kept.
_MAX_NOTES = 16384
_MAX_KEPT_REGARDLESS = 4

# The module, its arguments and keywords, its output, and the caller's code and offset.
ModuleCall = Tuple[Any, Any, Any, Any, CodeType, int]


class Seen:
    """A tensor as it was at one moment: itself, its bounds, or both."""

    __slots__ = ("_tensor", "_version", "address", "bounds", "dtype", "identity", "shape")

    def __init__(self, tensor: Any, *, keeps: bool, bounds: list[Any] | None = None) -> None:
        self.identity, self.address = id(tensor), address_of(tensor)
        self.shape, self.dtype, self.bounds = tensor.shape, tensor.dtype, bounds
        self._tensor = tensor.detach() if keeps else None  # detached, or it would hold the graph
        self._version = _version_of(tensor)

    @property
    def tensor(self) -> Any:
        """None unless it was kept, and still is what it was."""
        tensor = self._tensor
        is_intact = tensor is not None and _version_of(tensor) == self._version and has_memory(tensor)
        return tensor if is_intact else None

    @property
    def flaw(self) -> str:
        return flaws.flaw_in(self.bounds or [self._tensor])


class Note:
    """A call of a module or, if it has a `name`, of a function in that module."""

    __slots__ = ("arguments", "code", "module", "name", "offset", "outputs")

    def __init__(self, module: Any, name: str, code: CodeType, offset: int) -> None:
        self.module, self.name, self.code, self.offset = module, name, code, offset
        self.arguments: dict[int | str, Any] = {}  # by place or keyword, a Seen or a number
        self.outputs: list[Seen] = []

    @property
    def inputs(self) -> list[Seen]:
        return [each for each in self.arguments.values() if isinstance(each, Seen)]

    @property
    def flaw(self) -> str:
        return flaws.worst(each.flaw for each in self.outputs)


class Trail:
    """Of one pass. On the host, a call whose output is finite needs no note. A device cannot be asked."""

    def __init__(self) -> None:
        self.calls: deque[Note | ModuleCall] = deque(maxlen=_MAX_NOTES)
        self.model_inputs: deque[tuple[Any, list[Any], Place | None]] = deque(maxlen=16)
        self.elements = self.input_elements = 0
        self.keeps_devices_tensors = False  # that memory is scarce
        self._kept_elements = self._kept_regardless = 0
        self._measured: dict[int, tuple[weakref.ref[Any], int, list[Any]]] = {}

    @property
    def last_call(self) -> object:
        return self.calls[-1] if self.calls else None

    def notes_until(self, last: object) -> list[Note]:
        """`last` is one of `calls`, or None."""
        calls = list(self.calls)
        count = next((place + 1 for place, each in enumerate(calls) if each is last), 0)
        return [each if isinstance(each, Note) else _look_at(each) for each in calls[:count]]

    def add(self, note: Note, arguments: dict[int | str, Any], outputs: list[Any]) -> None:
        """For a call that has a flaw, or may turn out to have one."""
        is_on_host = devices.of(outputs[0].device) is None
        # The memory that the first few NaNs hold is no loss: the job is most likely spoilt.
        regardless = is_on_host and self._kept_regardless < _MAX_KEPT_REGARDLESS
        regardless = regardless and flaws.flaw_in(outputs) == "NaN"
        self._kept_regardless += regardless
        note.arguments = self.see_all(arguments, measures=True, regardless=regardless)
        note.outputs = [self.see(each, measures=True, regardless=regardless) for each in outputs]
        self.calls.append(note)

    def see_all(self, arguments: dict[int | str, Any], **how: bool) -> dict[int | str, Any]:
        return {
            key: each if isinstance(each, (Seen, int, float)) else self.see(each, **how)
            for key, each in arguments.items()
        }

    def see(self, tensor: Any, *, measures: bool = False, regardless: bool = False) -> Seen:
        if type(tensor).__name__ == "Parameter":  # it lives on anyway, and stays as it is until the step
            return Seen(tensor, keeps=True)
        size, is_on_host = tensor.numel(), devices.of(tensor.device) is None
        has_room = self._kept_elements + size <= ELEMENTS_WORTH_KEEPING
        keeps = regardless or (has_room and (is_on_host or self.keeps_devices_tensors))
        self._kept_elements += size * keeps
        return Seen(tensor, keeps=keeps, bounds=self.bounds_of(tensor) if measures or not keeps else None)

    def bounds_of(self, tensor: Any) -> list[Any]:
        """One call's output is the next one's input, and is measured once."""
        base = tensor._base
        whole = base if base is not None and base.numel() == tensor.numel() else tensor
        version, known = _version_of(whole), self._measured.get(id(whole))
        if known is None or known[0]() is not whole or known[1] != version:
            if len(self._measured) > _MAX_NOTES:
                self._measured.clear()
            known = self._measured[id(whole)] = (weakref.ref(whole), version, flaws.bounds([tensor.detach()]))
        return known[2]


def address_of(tensor: Any) -> int:
    """The same for all views of a tensor."""
    return int(tensor.untyped_storage().data_ptr())


def floats_among(value: Any) -> list[Any]:
    return [each for each in tensors_in(value) if each.is_floating_point() and each.numel()]


def arguments_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[int | str, Any]:
    """The float tensors, and the numbers. Places count from 1."""
    return dict(_arguments_in([*enumerate(args, 1), *kwargs.items()]))


def _arguments_in(pairs: list[tuple[int | str, Any]]) -> Iterator[tuple[int | str, Any]]:
    for key, value in pairs:
        if type(value) in (int, float):
            yield key, value
        else:
            for place, tensor in enumerate(floats_among(value)):
                yield (key if tensor is value or not place else f"{key}[{place}]"), tensor


def is_infinite(number: object) -> bool:
    return isinstance(number, float) and math.isinf(number)


def _look_at(call: ModuleCall) -> Note:
    module, args, kwargs, output, code, offset = call
    note = Note(module, "", code, offset)
    note.outputs = [Seen(each, keeps=True) for each in floats_among(output)]
    note.arguments = {
        key: each if isinstance(each, (int, float)) else Seen(each, keeps=True)
        for key, each in arguments_of(args, kwargs).items()
    }
    return note


def _version_of(tensor: Any) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)
