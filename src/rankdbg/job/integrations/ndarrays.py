"""NumPy's arrays, and for `compare` all others that NumPy can read."""

from __future__ import annotations

import math
import sys
from typing import Any

from rankdbg.common.system import signal_errors
from rankdbg.job.agent.host import Host
from rankdbg.job.integrations import tables
from rankdbg.job.runtime.errors import describe_error
from rankdbg.job.values import exact, parts, viewers
from rankdbg.job.values.array import PIECE, Array, Difference, Moments, UnreadableError, flat_views
from rankdbg.job.values.viewers import Unread, Viewer, is_a

_MAX_OBJECTS = 1 << 22  # in an array that is compared as a list of them
_MAX_CONVERTED = 1 << 26  # elements of an array that cannot be read in pieces


def install(host: Host) -> None:
    host.add_viewer(NumpyViewer())


def _has(value: object, method: str) -> bool:
    return any(vars(kind).get(method) is not None for kind in type(value).__mro__)


def _is_convertible(value: object) -> bool:
    return (_has(value, "__array__") or _has(value, "__dlpack__")) and not is_a(value, "numpy", "generic")


def _is_narrow(dtype: Any) -> bool:
    """bfloat16 and its kin, which NumPy does not know for numbers."""
    return bool(dtype.type.__module__ == "ml_dtypes")


class NumpyViewer(Viewer):
    def is_array(self, value: object) -> bool:
        return is_a(value, "numpy", "ndarray")

    def view(self, value: Any) -> Array:
        array = NumpyArray(type(value).__name__, value.shape, value.dtype)
        array.data = sys.modules["numpy"].asarray(value)
        if is_a(value, "numpy.ma", "MaskedArray"):
            array.companions["mask"] = sys.modules["numpy.ma"].getmaskarray(value)
        return array

    def content(self, value: object) -> Array | None:
        if not self.is_array(value):
            return _converted(value) if _is_convertible(value) and not tables.reader_of(value) else None
        if self._is_of_objects(value):
            return None
        array = self.view(value)
        array.companions.update(_added_by_a_subclass(value))
        return array

    def state(self, value: Any) -> dict[str, Any] | None:
        if self._is_of_objects(value):
            return {"shape": value.shape, "flat": value.ravel().tolist(), **_added_by_a_subclass(value)}
        if _is_convertible(value) and (read := tables.reader_of(value)):
            try:
                return read(value)
            except Exception as error:
                signal_errors.pass_on(error)
                return {"values": Unread("...", describe_error(error))}
        if is_a(value, "numpy.random", "Generator"):
            return {"state": value.bit_generator.state}
        return {"state": value.get_state(False)} if is_a(value, "numpy.random", "RandomState") else None

    def _is_of_objects(self, value: Any) -> bool:
        return self.is_array(value) and value.dtype.kind == "O" and value.size <= _MAX_OBJECTS


class NumpyArray(Array):
    """Its `data` is an ndarray, or anything with a shape whose slices `on_host` makes into one."""

    def __init__(self, kind: str, shape: tuple[int, ...], dtype: Any, device: str = "") -> None:
        super().__init__(kind, tuple(shape), str(dtype), device)
        self._numpy = numpy = sys.modules["numpy"]
        self.is_numeric = isinstance(dtype, numpy.dtype) and (dtype.kind in "biufc" or _is_narrow(dtype))

    def moments(self, piece: Any, with_spread: bool) -> Moments:
        numpy = self._numpy
        with numpy.errstate(all="ignore"):
            piece = self.on_host(piece)
            piece = piece.astype("float32") if _is_narrow(piece.dtype) else piece
            piece = abs(piece) if piece.dtype.kind == "c" else piece
            nan = inf = 0
            if piece.dtype.kind == "f" and not (finite := numpy.isfinite(piece)).all():
                nan, inf = int(numpy.isnan(piece).sum()), int(numpy.isinf(piece).sum())
                piece = piece[finite]
            if piece.size == 0:
                return Moments(0, nan, inf)
            spread = float(piece.var(dtype="float64")) * piece.size if with_spread else 0.0
            total = float(piece.sum(dtype="float64"))
            return Moments(piece.size, nan, inf, piece.min().item(), piece.max().item(), total, spread)

    def flat_bytes(self, start: int, stop: int) -> bytes:
        flat = self._flat(start, stop)
        if not flat.dtype.hasobject:
            return bytes(flat.tobytes())
        texts = [exact.plain_texts([each]) for each in flat.tolist()]
        if None in texts:
            raise UnreadableError("it holds objects")
        return exact.encoded(repr(texts))

    def difference(self, start: int, stop: int, theirs: bytes) -> Difference:
        numpy = self._numpy
        ours = self._flat(start, stop)
        other = numpy.frombuffer(theirs, ours.dtype)
        differs = (ours.view("uint8") != other.view("uint8")).reshape(len(ours), -1).any(axis=1)
        wide = "complex128" if ours.dtype.kind == "c" else "float64"
        with numpy.errstate(all="ignore"):
            gaps = abs(ours.astype(wide) - other.astype(wide))
        if ours.dtype.kind in "iu":  # float64 cannot tell large neighbours apart
            high, low = numpy.maximum(ours, other), numpy.minimum(ours, other)
            gaps = (high.astype("uint64") - low.astype("uint64")).astype(wide)
        gaps[numpy.isnan(gaps)] = numpy.inf
        gaps[~differs] = -1
        at = int(gaps.argmax())
        return Difference(int(differs.sum()), float(gaps[at]), start + at, other[at].item(), ours[at].item())

    def _flat(self, start: int, stop: int) -> Any:
        data = self.data
        if isinstance(data, self._numpy.ndarray):
            flat = data.reshape(-1)[start:stop] if data.flags.c_contiguous else data.flat[start:stop]
            return self._numpy.ascontiguousarray(flat)
        views = flat_views(data, start, min(stop, self.size))
        return self._numpy.concatenate([self.on_host(each).reshape(-1) for each in views])


class _SlicedArray(NumpyArray):
    """Another library's large array, which may be on a disk, or not computed yet."""

    def _flat(self, start: int, stop: int) -> Any:
        try:
            flat = super()._flat(start, stop)
        except Exception as error:
            signal_errors.pass_on(error)
            raise UnreadableError(describe_error(error)) from None
        if len(flat) != min(stop, self.size) - start:
            raise UnreadableError("its slices do not fit its shape")
        return flat

    def on_host(self, part: Any) -> Any:
        return _as_ndarray(part)


def _added_by_a_subclass(array: object) -> dict[str, Any]:
    """NumPy's own subclasses keep only their workings in attributes."""
    return {} if type(array).__module__.partition(".")[0] == "numpy" else parts.attributes_of(array)


def _converted(value: Any) -> Array:
    """Of an unknown type, whose conversion may round its elements or leave something out."""
    kind = type(value).__name__
    try:
        array = _read(kind, value)
    except Exception as error:  # it is the job's code
        signal_errors.pass_on(error)
        array = NumpyArray(kind, (), "")
        array.unreadable = str(error) if isinstance(error, UnreadableError) else describe_error(error)
    array.is_whole = False
    # What else is private is taken for the means by which it gets at its elements.
    array.companions = {
        name: each
        for name, each in parts.attributes_of(value).items()
        if (viewers.is_array(each) or type(each) in exact.SCALARS or not name.startswith("_"))
        and not _is_the_same(each, array.data)
    }
    return array


def _is_the_same(one: Any, other: Any) -> bool:
    are_arrays = is_a(one, "numpy", "ndarray") and is_a(other, "numpy", "ndarray")
    return are_arrays and one.__array_interface__ == other.__array_interface__


def _read(kind: str, value: Any) -> Array:
    shape = getattr(value, "shape", None)
    size = math.prod(shape) if isinstance(shape, tuple) and all(type(each) is int for each in shape) else 0
    if size > PIECE:
        with signal_errors.suppress(Exception):
            array: Array = _SlicedArray(kind, value.shape, _as_ndarray(next(flat_views(value, 0, 1))).dtype)
            array.data = value
            return array
    if size > _MAX_CONVERTED and not _has(value, "__dlpack__"):
        raise UnreadableError("it is large, and cannot be read in pieces")
    data = _as_ndarray(value)
    array = NumpyArray(kind, data.shape, data.dtype)
    array.data = data
    return array


def _as_ndarray(value: Any) -> Any:
    """DLPack comes first, since it never copies."""
    numpy = sys.modules["numpy"]
    if not _has(value, "__array__"):
        return numpy.from_dlpack(value)
    if _has(value, "__dlpack__"):
        with signal_errors.suppress(Exception):
            return numpy.from_dlpack(value)
    return numpy.asarray(value.__array__())
