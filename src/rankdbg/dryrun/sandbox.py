"""A throwaway copy of this machine: the same files, but no change gets out, and no network or other process.

Every folder is seen through an overlay whose writes go to memory. A read-only mount would not do, since
Unix sockets and FIFOs work through one, and scripts fail when they cannot write.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import shutil
import stat
from typing import Iterator

from rankdbg.common.system.mounts import mount_table

_NAMESPACES = 0x10000000 | 0x00020000 | 0x20000000 | 0x40000000 | 0x08000000 | 0x04000000
"""User, mount, process, network, IPC and host name."""
_MS_RDONLY, _MS_INERT, _MS_BIND, _MS_ALL_PRIVATE = 1, 2 | 4 | 8, 1 << 12, 1 << 14 | 1 << 18
_PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 24, 38
_DEVICES = re.compile(r"null|zero|full|u?random|nvidia(ctl|\d+|-uvm)")  # scripts count GPUs
_MEMORY = "size=1g"
_MAX_ENTRIES = 1000
_MAX_COPIED_BYTES = 1 << 20

libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, what: str) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    source_, target_, kind_, options_ = map(os.fsencode, (source, target, kind, options))
    _check(libc.mount(source_, target_, kind_, ctypes.c_ulong(flags), options_), f"mounting {kind or source}")


def cover(path: str, cover: str) -> None:
    """From inside the sandbox: puts one file in the place of another."""
    _mount(cover, path, flags=_MS_BIND)


def leave_the_namespaces() -> None:
    """The caller's next child is process 1 of the new ones."""
    user, group = os.geteuid(), os.getegid()
    _check(libc.unshare(_NAMESPACES), "making a user namespace")
    for name, text in (
        ("setgroups", "deny"),
        ("uid_map", f"{user} {user} 1"),
        ("gid_map", f"{group} {group} 1"),
    ):
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)


def give_up_privileges() -> None:
    """For what this process runs next, even if the user is root."""
    _check(libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "dropping privileges")
    capability = 0
    while libc.prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0) == 0:
        capability += 1


class Sandbox:
    def __init__(self, scratch: str, needed: list[str]) -> None:
        """`scratch` is an empty folder. The folders in `needed` must be there, and take writes."""
        self._scratch = scratch
        self._root = os.path.join(scratch, "root")
        self._needed = needed
        self._mounts = mount_table()
        self._uppers: list[tuple[str, int]] = []  # each overlay's folder, and where its changes go
        self._rebuilt: dict[str, dict[str, int]] = {}

    def enter(self) -> None:
        _mount("none", "/", flags=_MS_ALL_PRIVATE)
        _mount("tmpfs", self._scratch, "tmpfs", options=_MEMORY)
        os.mkdir(self._root)
        self._rebuild("/")
        # A change copies the folders above it, which fails for those of other users. So start below them.
        for folder in sorted(set(self._needed) - self._rebuilt.keys() - dict(self._uppers).keys()):
            if not self._holds_mounts(folder):
                self._overlay(folder)
        self._add_the_kernels_folders()
        os.chroot(self._root)
        os.chdir("/")
        self._rebuilt = {folder: _ages_in(folder) for folder in self._rebuilt}

    def _holds_mounts(self, folder: str) -> bool:
        return any(mount != folder and _is_within(mount, folder) for mount in self._mounts)

    def _rebuild(self, folder: str) -> None:
        """The kernel refuses an overlay on a folder with mounts inside, so mirror each thing in it."""
        self._rebuilt[folder] = {}
        below = (os.path.relpath(path, folder) for path in self._needed if _is_within(path, folder))
        names = {path.split(os.sep)[0] for path in below} - {"."}
        with contextlib.suppress(OSError):
            listed = os.listdir(folder)
            if len(listed) < _MAX_ENTRIES and self._mounts.get(folder) != "autofs":
                names.update(listed)
        for path in (os.path.join(folder, name) for name in sorted(names)):
            is_needed = any(_is_within(each, path) for each in self._needed)
            if path in ("/proc", "/sys", "/dev") or (self._mounts.get(path) == "autofs" and not is_needed):
                continue
            try:
                self._mirror(path)
            except OSError:
                if is_needed:
                    raise

    def _mirror(self, path: str) -> None:
        info, copy = os.lstat(path), self._root + path
        if stat.S_ISLNK(info.st_mode):
            os.symlink(os.readlink(path), copy)
        elif stat.S_ISREG(info.st_mode) and info.st_size < _MAX_COPIED_BYTES:
            shutil.copy(path, copy)
        elif stat.S_ISREG(info.st_mode):
            open(copy, "x").close()  # data, which only has to exist
        elif stat.S_ISDIR(info.st_mode):
            os.mkdir(copy)
            self._rebuild(path) if self._holds_mounts(path) else self._overlay(path)

    def _overlay(self, folder: str) -> None:
        upper, work = (
            os.path.join(self._scratch, f"{name}{len(self._uppers)}") for name in ("upper", "work")
        )
        for each in (upper, work, self._root + folder):
            os.makedirs(each, exist_ok=True)
        lower, upper_fd = os.open(folder, os.O_PATH), os.open(upper, os.O_RDONLY)
        # By descriptor, since a comma or a colon in a name would be read as syntax.
        layers = f"lowerdir=/proc/self/fd/{lower},upperdir={upper},workdir={work},userxattr"
        try:
            _mount("overlay", self._root + folder, "overlay", options=layers)
        finally:
            os.close(lower)
        self._uppers.append((folder, upper_fd))

    def _add_the_kernels_folders(self) -> None:
        for name in ("proc", "sys", "dev", "dev/shm"):
            os.makedirs(f"{self._root}/{name}", exist_ok=True)
        _mount("proc", f"{self._root}/proc", "proc", _MS_RDONLY | _MS_INERT)
        with contextlib.suppress(OSError):
            _mount("sysfs", f"{self._root}/sys", "sysfs", _MS_RDONLY | _MS_INERT)
        for name in filter(_DEVICES.fullmatch, os.listdir("/dev")):
            open(f"{self._root}/dev/{name}", "x").close()
            _mount(f"/dev/{name}", f"{self._root}/dev/{name}", flags=_MS_BIND)
        for name, target in (("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")):
            os.symlink(f"/proc/self/fd{target}", f"{self._root}/dev/{name}")

    def changes(self) -> Iterator[tuple[str, str]]:
        """What has been done to which path since `enter`."""
        for folder, before in self._rebuilt.items():
            after = _ages_in(folder)
            for name in sorted(before.keys() | after.keys()):
                if before.get(name) != after.get(name):
                    yield "writes" if name in after else "deletes", os.path.join(folder, name)
        for folder, upper in self._uppers:
            for inside, folders, files, descriptor in os.fwalk(dir_fd=upper):
                path = os.path.normpath(os.path.join(folder, inside))
                with contextlib.suppress(OSError):
                    os.getxattr(descriptor, "user.overlay.opaque")
                    yield "makes a fresh folder", path
                if inside != "." and not folders and not files:
                    yield "makes the folder", path
                for name in sorted(files):
                    is_whiteout = stat.S_ISCHR(os.lstat(name, dir_fd=descriptor).st_mode)
                    yield "deletes" if is_whiteout else "writes", os.path.join(path, name)


def _ages_in(folder: str) -> dict[str, int]:
    try:
        with os.scandir(folder) as entries:
            return {each.name: each.stat().st_ctime_ns if each.is_file() else 0 for each in entries}
    except OSError:
        return {}


def _is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")
