"""The folder that is mounted into a container: our code, and the sockets that lead out.

Any user in the container may use it. The other users of the host cannot get past its parent.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import socket
import time
from pathlib import Path

from rankdbg.common.system import paths
from rankdbg.common.system.mounts import mount_table
from rankdbg.errors import RankdbgError
from rankdbg.node.directory.registry import is_private

MOUNT_POINT = "/.rankdbg"
LINK = "link"
CRASH_BUFFERS = "crash-buffers"

_VISITED = "visited"
_FOR_ONE_RUN = "once-"
_SECONDS_UNTIL_STALE = 60
# An engine's daemon is root, whom these may keep out of a private folder.
_NETWORK_FILE_SYSTEMS = (
    "nfs",
    "lustre",
    "gpfs",
    "beegfs",
    "ceph",
    "cifs",
    "smb",
    "fuse",
    "weka",
    "pan",
    "afs",
)


class MountedFolder:
    def __init__(self, is_for_one_run: bool, py_spy: str | None) -> None:
        """A container that is kept needs the folder, if only empty, each time that it starts."""
        parent = _private_parent()
        _remove_stale_folders(parent)
        self.token = os.urandom(6).hex()
        self.path = os.path.join(parent, _FOR_ONE_RUN * is_for_one_run + self.token)
        self.id_file = os.path.join(parent, f".{self.token}.id")
        self._sockets = os.path.join(self.path, self.token)
        os.makedirs(self._sockets)
        fcntl.flock(os.open(self.path, os.O_RDONLY), fcntl.LOCK_SH)  # for as long as the gateway lives
        try:
            shutil.copytree(paths.PACKAGE, os.path.join(self.path, "rankdbg"), copy_function=_copy)
            if py_spy:
                _copy(py_spy, os.path.join(self.path, "py-spy"))
            for folder, _, _ in os.walk(self.path):
                os.chmod(folder, 0o755)
        except OSError:
            self.remove()
            raise

    @property
    def was_visited(self) -> bool:
        return os.path.exists(os.path.join(self._sockets, _VISITED))

    def listen(self, name: str, kind: socket.SocketKind) -> socket.socket:
        listener, folder = socket.socket(socket.AF_UNIX, kind), os.open(self._sockets, os.O_PATH)
        listener.bind(f"/proc/self/fd/{folder}/{name}")  # a socket's path has 107 bytes at most
        os.close(folder)
        os.chmod(os.path.join(self._sockets, name), 0o666)
        if kind == socket.SOCK_STREAM:
            listener.listen()
        return listener

    def write(self, name: str, text: str) -> str:
        path = os.path.join(self.path, name)
        with open(path, "wb") as file:
            file.write(os.fsencode(text))
        os.chmod(path, 0o644)
        return path

    def shut(self) -> None:
        """No further Python loads the agent. Those that run may still import its parts."""
        shutil.rmtree(self._sockets, ignore_errors=True)
        shutil.rmtree(self.path + paths.SITE_SUFFIX, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.unlink(self.id_file)

    def empty(self) -> None:
        self.shut()
        shutil.rmtree(os.path.join(self.path, "rankdbg"), ignore_errors=True)
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self.path, "py-spy"))

    def remove(self) -> None:
        self.shut()
        shutil.rmtree(self.path, ignore_errors=True)


def note_a_visit(path: str) -> None:
    """Tells the gateway of that folder that `exec` has entered its container."""
    token = os.path.basename(path).rpartition("-")[2]
    with contextlib.suppress(OSError):
        open(os.path.join(path, token, _VISITED), "w").close()


def _copy(source: str, target: str) -> None:
    shutil.copyfile(source, target)
    info = os.stat(source)
    os.utime(target, ns=(info.st_atime_ns, info.st_mtime_ns))  # or the cached bytecode would be stale
    os.chmod(target, 0o755 if info.st_mode & 0o100 else 0o644)


def _private_parent() -> str:
    candidates = [os.path.join(paths.state_folder(), "containers"), f"/var/tmp/rankdbg-{os.getuid()}"]
    for folder in candidates:
        if _is_local(folder) and not {":", ","} & set(folder):  # these would split a mount's option
            with contextlib.suppress(OSError):
                os.makedirs(folder, 0o700, exist_ok=True)
                if is_private(Path(folder)) and os.access(folder, os.W_OK):
                    return folder
    raise RankdbgError(
        f"Neither {' nor '.join(candidates)} is a private folder on a local disk.",
        "Set XDG_STATE_HOME to one.",
    )


def _is_local(folder: str) -> bool:
    kinds = {point.rstrip("/") + "/": kind for point, kind in mount_table().items()}
    real = os.path.realpath(folder) + "/"
    deepest = max((point for point in kinds if real.startswith(point)), key=len, default="")
    return not kinds.get(deepest, "").startswith(_NETWORK_FILE_SYSTEMS)


def _remove_stale_folders(parent: str) -> None:
    """Slurm kills a gateway with its step, often before it has tidied up."""
    for entry in os.scandir(parent):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if (
                entry.name.startswith(_FOR_ONE_RUN)
                and time.time() - entry.stat().st_mtime > _SECONDS_UNTIL_STALE
            ):
                stack.callback(os.close, descriptor := os.open(entry.path, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(entry.path)
                os.unlink(os.path.join(parent, f".{entry.name[len(_FOR_ONE_RUN) :]}.id"))
