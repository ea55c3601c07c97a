"""Reads tensors without starting a collective, waiting for one, or touching autograd."""

from __future__ import annotations

import contextlib
import ctypes
import math
import sys
from typing import Any, Iterator

from rankdbg.job.integrations.torch import raw, sharding
from rankdbg.job.integrations.torch.device import reading
from rankdbg.job.integrations.torch.device.base import DeviceError
from rankdbg.job.integrations.torch.device.registry import devices
from rankdbg.job.values.array import Array, Difference, Moments, UnreadableError, flat_views

_PLAIN_DTYPES = ("float32", "float64", "int8", "uint8", "int16", "int32", "int64", "bool")


@contextlib.contextmanager
def untouched() -> Iterator[None]:
    """Keep our reads from autograd, and from the job's modes (fake tensors, FLOP counters, checkpoints)."""
    torch = sys.modules.get("torch")
    with contextlib.ExitStack() as stack:
        if hasattr(torch, "no_grad") and torch is not None:
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch._C.DisableTorchFunction())
            if hasattr(torch._C._DisableTorchDispatch, "__enter__"):
                stack.enter_context(torch._C._DisableTorchDispatch())
        yield


class TensorArray(Array):
    def __init__(self, tensor: Any) -> None:
        self._torch = torch = sys.modules["torch"]
        has_shape = not getattr(tensor, "is_nested", False) and not torch.nn.parameter.is_lazy(tensor)
        shape = tuple(tensor.shape) if has_shape else ()
        super().__init__(type(tensor).__name__, shape, raw.dtype_of(tensor), str(tensor.device))
        if not has_shape:
            self.unreadable = "nested" if tensor.is_nested else "not initialized"
            return
        self._note_autograd(tensor)
        local = sharding.local_part(tensor, self)
        if type(local).__name__ == "AsyncCollectiveTensor" and local.completed:
            local = local.elem
        self.can_be_indexed = local is tensor
        self.unreadable = self._why_unreadable(local)
        self._device = None if self.unreadable else devices.of(local.device)
        try:
            if not self.unreadable:
                self.data = self._dense(self._settled(local.detach()))
        except DeviceError as error:
            self.unreadable = str(error)

    def _note_autograd(self, tensor: Any) -> None:
        self.facts["requires_grad"] = tensor.requires_grad
        if tensor.is_leaf or tensor.retains_grad:  # torch warns about any other's grad
            self.facts["grad"] = tensor.grad
        if tensor.grad_fn is not None:
            self.facts["grad_fn"] = tensor.grad_fn.name()

    def _why_unreadable(self, tensor: Any) -> str:
        torch = self._torch
        if type(tensor).__name__ == "AsyncCollectiveTensor":
            return "pending: its collective has not been waited for. Its .wait() gives the result"
        if tensor.is_meta or torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
            return "no data" if tensor.is_meta else "a subclass whose data is not read"
        if tensor.layout == torch.strided and tensor.numel() and not raw.has_memory(tensor):
            return "its storage has been freed"
        return ""

    def _settled(self, tensor: Any) -> Any:
        """Reading through the job's stream would block for as long as a stuck collective does."""
        device = self._device
        if device is None:
            return tensor
        is_plain = tensor.layout == self._torch.strided and not tensor.is_quantized
        if reading.is_held_up(device):
            if not (is_plain and device.can_read_while_busy):
                raise DeviceError("the device is busy")
            self.remarks.append(f"({reading.MAY_BE_STALE})")
        if is_plain:
            return tensor
        self._device = None
        return tensor.cpu()

    def on_host(self, part: Any) -> Any:
        try:
            with untouched():
                return part if self._device is None else self._device.fetch(part)
        except DeviceError as error:
            raise UnreadableError(str(error)) from None

    def _dense(self, tensor: Any) -> Any:
        torch = self._torch
        if tensor.is_quantized:
            return tensor.dequantize()
        if tensor.layout == torch.strided:
            return tensor
        self.can_be_indexed = False
        is_coo = tensor.layout == torch.sparse_coo
        stored = tensor.coalesce() if is_coo else tensor.to_sparse_coo().coalesce()
        self.remarks.append(f"{str(tensor.layout).replace('torch.', '')}, {stored._nnz()} stored:")
        self.facts["indices"] = self.companions["indices"] = stored.indices()
        return stored.values()

    def moments(self, piece: Any, with_spread: bool) -> Moments:
        torch, piece = self._torch, self.on_host(piece)
        if piece.is_complex():
            piece = piece.to(torch.complex128).abs()
        elif self.dtype not in _PLAIN_DTYPES:
            piece = piece.to(torch.float32 if piece.is_floating_point() else torch.float64)
        low, high = (bound.item() for bound in torch.aminmax(piece))
        nan = inf = 0
        if not (math.isfinite(low) and math.isfinite(high)):
            nan, inf = int(piece.isnan().sum()), int(piece.isinf().sum())
            piece = piece[piece.isfinite()]
            if piece.numel() == 0:
                return Moments(0, nan, inf)
            low, high = (bound.item() for bound in torch.aminmax(piece))
        size = piece.numel()
        spread = piece.double().var(unbiased=False).item() * size if with_spread else 0.0
        return Moments(size, nan, inf, low, high, piece.sum(dtype=torch.float64).item(), spread)

    def flat_bytes(self, start: int, stop: int) -> bytes:
        flat = self._flat(start, stop)
        return ctypes.string_at(flat.data_ptr(), flat.numel() * flat.element_size())

    def difference(self, start: int, stop: int, theirs: bytes) -> Difference:
        torch = self._torch
        ours = self._flat(start, stop)
        other = torch.frombuffer(bytearray(theirs), dtype=torch.uint8).view(ours.dtype)
        differs = (ours.view(torch.uint8) != other.view(torch.uint8)).view(len(ours), -1).any(dim=1)
        wide = torch.complex128 if ours.is_complex() else torch.float64
        gaps = (ours.to(wide) - other.to(wide)).abs().nan_to_num(math.inf, math.inf).masked_fill(~differs, -1)
        if str(ours.dtype).endswith("int64"):  # float64 cannot tell large neighbours apart
            near = (ours.view(torch.int64) - other.view(torch.int64)).abs().to(wide)
            gaps = torch.where(differs & (gaps < 2.0**53), near, gaps)
        at = int(gaps.argmax())
        return Difference(int(differs.sum()), gaps[at].item(), start + at, other[at].item(), ours[at].item())

    def _flat(self, start: int, stop: int) -> Any:
        data, torch = self.data, self._torch
        if data.is_contiguous():
            flat = data.view(-1)[start:stop]
        elif self._device is not None:  # where taking elements would need a kernel
            parts = [
                self.on_host(each).reshape(-1) for each in flat_views(data, start, min(stop, data.numel()))
            ]
            return torch.cat(parts)
        else:  # without copying the whole
            flat = data.take(torch.arange(start, min(stop, data.numel()), device=data.device))
        return self.on_host(flat).resolve_conj().resolve_neg().contiguous()
