"""JAX's arrays and tracers. They are read through NumPy, since any operation of JAX's would compile."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from rankdbg.common.system import signal_errors
from rankdbg.job.engine import frame_locals
from rankdbg.job.integrations.jax import readiness
from rankdbg.job.integrations.jax.shards import Shards
from rankdbg.job.integrations.ndarrays import NumpyArray
from rankdbg.job.values.array import Array
from rankdbg.job.values.viewers import Viewer, is_a

_MAX_BYTES_FETCHED = 1 << 28  # from an accelerator, whose shards can only be copied whole
_HOW_TO_SEE_VALUES = (
    "To run it eagerly, start the job with JAX_DISABLE_JIT=1, or call it inside `with jax.disable_jit():`. "
    "Under vmap or shard_map, use jax.debug.print."
)


def _is_a_tracer(value: object) -> bool:
    return is_a(value, "jax._src.core", "Tracer")


def _is_a_key(value: object) -> bool:
    return type(value).__name__ == "PRNGKeyArray" and type(value).__module__.startswith("jax.")


def _concrete(value: Any) -> Any:
    """What a tracer stands for, which is known under `grad` alone. Or None."""
    while _is_a_tracer(value):
        value = getattr(value, "primal", None)
    return value


class JaxViewer(Viewer):
    def is_array(self, value: object) -> bool:
        if _is_a_tracer(value):
            return hasattr(value.aval, "shape")  # type: ignore[attr-defined]
        return is_a(value, "jax._src.array", "ArrayImpl") or type(value) is Shards or _is_a_key(value)

    def view(self, value: Any) -> Array:
        if type(value) is Shards:  # a row of one
            array = JaxArray("Array", value.shape, value.dtype)
            array.data = value
            return array
        if not _is_a_tracer(value):
            return _view_of("Array", value)
        concrete = _concrete(value)
        if self.is_array(concrete):
            return _view_of("Tracer", concrete)
        array = JaxArray("Tracer", value.aval.shape, value.aval.dtype)
        array.unreadable = "being traced, so it has no value"
        return array

    def slow_reprs(self) -> list[type]:
        kind = getattr(sys.modules.get("jax._src.array"), "ArrayImpl", None)
        return [kind] if kind and "__repr__" in vars(kind) else []

    def remark_at_a_stop(self, frame: FrameType) -> str | None:
        has_tracers = any(
            _is_a_tracer(each) and _concrete(each) is None for each in frame_locals.read(frame).values()
        )
        if not (has_tracers or _is_compiling()):
            return None
        return (
            f"JAX is tracing {frame.f_code.co_name}, so its arrays are tracers, which have no values. "
            f"Its lines do not run again once it is compiled. {_HOW_TO_SEE_VALUES}"
        )


def _is_compiling() -> bool:
    """Also where the frame has its tracers only inside containers."""
    context = getattr(sys.modules.get("jax._src.core"), "trace_ctx", None)
    trace = getattr(context, "trace", None)
    while trace is not None and type(trace).__name__ != "DynamicJaxprTrace":
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


class JaxArray(NumpyArray):
    about_shards = "arrays that are sharded across processes on purpose"

    def __init__(self, kind: str, shape: tuple[int, ...], dtype: Any, device: str = "") -> None:
        super().__init__(kind, shape, dtype, device)
        self.can_be_indexed = False  # that would compile, and may start a collective

    def on_host(self, part: Any) -> Any:
        return part.assemble() if type(part) is Shards else part


def _view_of(kind: str, value: Any) -> Array:
    if _is_a_key(value):
        array = _view_of(kind, value._base_array)
        array.remarks.append(f"of {value.dtype}")
        return array
    sharding = value.sharding
    devices = sharding.device_set
    array = JaxArray(kind, value.shape, value.dtype, next(iter(devices)).platform)
    array.facts["sharding"] = str(sharding)
    if len(devices) > 1:
        array.remarks.append(_layout_of(sharding, len(devices)))
    try:
        array.unreadable = _why_unreadable(value, array.device)
        if not array.unreadable:
            array.data = Shards.of(value)
    except (RuntimeError, ValueError) as error:  # its computation has failed, as when a peer has died
        signal_errors.pass_on(error)
        array.unreadable = str(error).partition("\n")[0][:200]
    if array.data is not None and array.data.shape != array.shape:
        array.is_shard = True
        array.remarks.append(f"local shard {list(array.data.shape)}:")
    return array


def _why_unreadable(value: Any, platform: str) -> str:
    if value.is_deleted():
        return "deleted, as after being donated to a jitted function"
    if not value.sharding.addressable_devices:
        return "no shard of it is in this process"
    if getattr(getattr(value.sharding, "spec", None), "unreduced", None):
        return "not reduced yet"
    if not readiness.becomes_ready(value):
        return readiness.PENDING
    is_too_large = platform != "cpu" and sum(each.nbytes for each in value._arrays) > _MAX_BYTES_FETCHED
    return "too large to fetch from its device" if is_too_large else ""


def _layout_of(sharding: Any, devices: int) -> str:
    if sharding.is_fully_replicated:
        return f"replicated on {devices} devices"
    if not hasattr(sharding, "spec"):
        return f"sharded over {devices} devices"
    axes = ", ".join(f"{name}={size}" for name, size in sharding.mesh.shape.items())
    return f"P({', '.join(map(repr, sharding.spec))}) over mesh({axes})"
