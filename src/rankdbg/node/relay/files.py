"""Answers a remote hub's questions about the files here."""

from __future__ import annotations

import glob
import os
import stat
import sys
from itertools import islice, takewhile
from typing import Callable

from rankdbg.common.domain.libraries import PACKAGE_FOLDERS, path_in_packages
from rankdbg.common.protocol import requests
from rankdbg.common.protocol.agent import Outcome
from rankdbg.common.protocol.relay import AskAboutFiles, FilesReply
from rankdbg.errors import RankdbgError, UsageError

_MAX_BYTES = 4 << 20
_MAX_FOLDERS_SEARCHED = 5000


def answer(request: AskAboutFiles) -> FilesReply:
    outcome: Outcome
    try:
        outcome = {"result": _HANDLERS[request["ask"]](request["about"])}
    except RankdbgError as error:
        outcome = {"error": error.as_failure()}
    except (OSError, ValueError):
        outcome = {"result": None}
    return {"type": "files", "id": request["id"], **outcome}


def enter(folders: list[str]) -> str | None:
    """Work in the first that exists."""
    for folder in map(os.path.expanduser, folders):
        if os.path.isdir(folder):
            os.chdir(folder)
            os.environ["PWD"] = os.getcwd()
            return os.getcwd()
    return None


def real(paths: list[str]) -> list[str | None]:
    return [
        os.path.realpath(path) if os.path.exists(path) else None for path in map(os.path.expanduser, paths)
    ]


def read(path: str) -> str | None:
    """None if there is no such file. One that cannot be sent whole is an error."""
    where = f"{path} on {os.uname().nodename}"
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a FIFO would block the relay
            raise UsageError(f"Cannot read {where}: it is not a plain file.")
        with open(path, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise UsageError(f"Cannot read {where}: {error.strerror}.") from None
    if len(data) > _MAX_BYTES:
        raise UsageError(f"{where} is over {_MAX_BYTES >> 20} MiB, and is not fetched.")
    return data.decode("latin-1")


def search(path: str, top: str = "") -> str | None:
    """The one file whose path ends most like this one: below `top` or the working folder, or in a library."""
    parts = path.replace("\\", "/").split("/")
    found = []
    for folder, subfolders, names in islice(os.walk(top or os.getcwd()), _MAX_FOLDERS_SEARCHED):
        subfolders[:] = [name for name in subfolders if name[0] != "." and name not in PACKAGE_FOLDERS]
        found += [os.path.join(folder, parts[-1])] * (parts[-1] in names)
    if not found:
        prefix, inside = os.path.dirname(os.path.dirname(sys.executable)), path_in_packages(path) or path
        found = glob.glob(f"{glob.escape(prefix)}/lib/python*/*-packages/{glob.escape(inside)}")
    likeness = {each: _shared_ending(each.split("/"), parts) for each in found}
    most = max(likeness.values(), default=0)
    best = {os.path.realpath(each) for each in found if likeness[each] == most}
    return best.pop() if len(best) == 1 else None


def _shared_ending(one: list[str], other: list[str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, reversed(one), reversed(other))))


_HANDLERS: dict[str, Callable[..., object]] = {
    requests.ENTER_FOLDER.name: enter,
    requests.REAL_PATHS.name: real,
    requests.READ_FILE.name: read,
    requests.SEARCH_FILE.name: search,
}
