"""Tells kinds of error apart by their text, `TypeName: message`."""

from __future__ import annotations

import re

# torch has no exception class for "my peer has gone", so its text is all there is to go by.
_PEER_HAS_GONE = re.compile(
    r"Connection (closed|reset) by peer|remote process exited|ncclRemoteError|Failed to recv"
)
_GLOO_HAS_FAILED = re.compile(  # in XLA's words
    r"Gloo .*failed: .*(Connection (closed|reset|refused)|Broken pipe|DEADLINE_EXCEEDED|UNAVAILABLE)"
)


def means_a_peer_has_gone(error: str) -> bool:
    """Not an OSError with the same words, which is about a socket of the program's own."""
    if error.startswith(("JaxRuntimeError", "XlaRuntimeError", "ValueError")):
        return _GLOO_HAS_FAILED.search(error) is not None
    is_torchs = error.startswith(("RuntimeError", "Dist", "Comm"))
    return is_torchs and (_PEER_HAS_GONE.search(error) is not None or "Broken pipe" in error)


def pids_blamed_in(text: str) -> set[int]:
    """The processes whose death an error passes on, as Ray's do."""
    if not re.search(r"\bdied\b|\bwas killed\b|health check failed", text) or "ray.kill" in text:
        return set()
    return {int(pid) for pid in re.findall(r"(?i)\bpid[=: ]+(\d+)", text)}


def dead_workers_in(text: str) -> set[int]:
    """The pids of the DataLoader workers whose death an error reports."""
    listed = re.findall(r"DataLoader worker \(pid(?:\(s\))? ([\d, ]+)\)", text)
    return {int(pid) for each in listed for pid in re.findall(r"\d+", each)}


def means_models_differ(error: str) -> bool:
    return re.search(r"DDP expects same model|appears not to match \w+ of the same param", error) is not None


def is_quoted_in(text: str, error: str) -> bool:
    """Whether `text` passes that error on."""
    return bool(error) and error.partition("\n")[0] in text


def is_a_device_error(error: str) -> bool:
    """A kernel has failed, at some time before the call that reports it."""
    return error.startswith("AcceleratorError") or "CUDA error:" in error


def is_out_of_memory(error: str) -> bool:
    """torch has no class for it on the host, nor for a device's libraries."""
    return error.startswith(("MemoryError", "_ArrayMemoryError", "OutOfMemoryError")) or (
        error.startswith("RuntimeError")
        and re.search(r"can't allocate memory|CUDA out of memory", error) is not None
    )
