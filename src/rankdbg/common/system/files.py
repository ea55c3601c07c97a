"""Writes without ever leaving half a file."""

from __future__ import annotations

import os
import secrets
import shutil
from pathlib import Path

from rankdbg.errors import RankdbgError


class CannotWriteError(RankdbgError):
    pass


def write_atomically(path: Path, data: bytes) -> None:
    """A link stays a link, and a file keeps its mode. One that would not change is not touched."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
    try:
        if target.exists() and target.read_bytes() == data:
            return
        if target.exists() and not os.access(target, os.W_OK):
            raise CannotWriteError(f"{path} is read-only.", "Make it writable.")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(draft, "xb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise CannotWriteError(f"Cannot write {path}: {error.strerror}.") from None
