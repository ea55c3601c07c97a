"""This rank's side of `params`: statistics of the parts that it holds, with no collective."""

from __future__ import annotations

import math
import time
from types import FrameType
from typing import TYPE_CHECKING

from rankdbg.job.engine import frame_locals
from rankdbg.job.values import inspection, viewers
from rankdbg.job.values.array import UnreadableError, pieces, thinned
from rankdbg.job.values.viewers import Parameter, TensorPart

if TYPE_CHECKING:
    from rankdbg.common.protocol.requests import ParameterRow, Share

_EXACT_SECONDS = 15.0  # after that, samples
_SAMPLE_ELEMENTS = 1 << 16


def of_the_largest_model(frames: list[FrameType]) -> list[Parameter]:
    found = max((viewers.parameters(each) or [] for each in _candidates(frames)), key=len, default=[])
    if not found:
        raise LookupError("no frame of this rank has a model. Name it, as in `params trainer.model`")
    return found


def module_paths(frames: list[FrameType]) -> list[str]:
    """Of all the models in sight."""
    tables = (viewers.paths_in(each) or {} for each in _candidates(frames))
    return sorted({path for table in tables for path in table.values() if path})


def _candidates(frames: list[FrameType]) -> list[object]:
    """What may be a model, each once."""
    found: list[object] = []
    for frame in frames:
        for name, value in frame_locals.read(frame).items():
            found.append(value)
            if name in ("self", "trainer"):
                found.append(inspection.attributes(value).get("model"))
    return list({id(each): each for each in found}.values())


def of(model: object) -> list[Parameter]:
    found = viewers.parameters(model)
    if found is None:
        raise TypeError(f"a {type(model).__name__} is not a model")
    return found


def rows(parameters: list[Parameter]) -> list[ParameterRow]:
    deadline = time.monotonic() + _EXACT_SECONDS
    found: list[ParameterRow] = []
    for each in parameters:
        whole, is_hurried = viewers.array_view(each.whole), time.monotonic() > deadline
        assert whole is not None
        found.append(
            {
                "name": each.name,
                "shape": list(whole.shape),
                "dtype": whole.dtype,
                "trainable": each.is_trainable,
                "value": _share(each.value, is_hurried),
                "gradient": None if each.gradient is None else _share(each.gradient, is_hurried),
            }
        )
    return found


def _share(part: TensorPart | str, is_hurried: bool) -> Share | str:
    if isinstance(part, str):
        return part
    array = viewers.array_view(part.tensor)
    if array is None or array.data is None:
        return array.unreadable if array else "no array"
    sample = thinned(array.data, _SAMPLE_ELEMENTS) if is_hurried else array.data
    try:
        with viewers.untouched():
            moments = [array.moments(piece, True) for piece in pieces(sample)] if array.size else []
    except UnreadableError as error:
        return str(error)
    squares = sum(
        each.squared_deviations + each.total * each.total / each.finite for each in moments if each.finite
    )
    return {
        "index": part.place,
        "count": part.places,
        "squares": min(squares * array.size / max(math.prod(sample.shape), 1), 1e308),  # JSON has no Inf
        "non_finite": sum(each.nan + each.inf for each in moments),
        "is_sampled": sample is not array.data,
    }
