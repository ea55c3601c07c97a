"""A tensor's bytes, out and in, unseen by autograd."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import zlib
from typing import Any, Callable, Iterator, NamedTuple

from rankdbg.job.integrations.torch.device.registry import devices

_BYTES_QUICKER_TO_COPY = 1 << 16


@contextlib.contextmanager
def bytes_of(tensor: Any) -> Iterator[memoryview]:
    """No copy is made of a contiguous tensor on the CPU."""
    if tensor.is_sparse:
        raise TypeError("sparse tensors are not supported")
    plain = tensor if tensor.is_cpu and tensor.is_contiguous() else tensor.detach().cpu().contiguous()
    size = plain.numel() * plain.element_size()
    yield memoryview((ctypes.c_char * size).from_address(plain.data_ptr()) if size else b"").cast("B")


class Copies(NamedTuple):
    """Tensors as they are at one point of the job. From a device, they are taken without waiting for it."""

    tensors: list[Any]
    is_ready: Callable[[], bool]
    are_the_jobs: bool  # on the host, no copy is made, and they must be read at once


def copies(tensors: list[Any]) -> Copies:
    device = devices.of(tensors[0].device) if tensors else None
    if device is None:
        return Copies(tensors, lambda: True, True)
    return Copies([device.begin_copy(each) for each in tensors], device.mark(), False)


def fill(tensor: Any, data: memoryview) -> None:
    if data:
        tensor.data.copy_(sys.modules["torch"].frombuffer(data, dtype=tensor.dtype).view(tensor.shape))


def describe(tensors: list[Any]) -> list[str]:
    return [f"{list(tensor.shape)} {dtype_of(tensor)}" for tensor in tensors]


def checksum(tensors: list[Any], start: int = 0) -> int:
    for tensor in tensors:
        is_plain = tensor.is_cpu and not tensor.is_sparse and tensor.is_contiguous()
        if is_plain and 0 < (size := tensor.numel() * tensor.element_size()) <= _BYTES_QUICKER_TO_COPY:
            start = zlib.crc32(ctypes.string_at(tensor.data_ptr(), size), start)
        else:
            with bytes_of(tensor) as data:
                start = zlib.crc32(data, start)
    return start


def dtype_of(tensor: Any) -> str:
    return dtype_name(tensor.dtype)


def dtype_name(dtype: object) -> str:
    return str(dtype).rpartition(".")[2]


def has_memory(tensor: Any) -> bool:
    """FSDP frees the storage under a live tensor, and reading that would crash the process."""
    return bool(tensor.untyped_storage().nbytes())
