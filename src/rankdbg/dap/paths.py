"""Translates between the editor's paths and the job's."""

from __future__ import annotations

import os
from typing import Any


class PathMap:
    """The job speaks of real paths. The editor must get back its own spelling, or it opens a second tab."""

    def __init__(self, configuration: dict[str, Any]) -> None:
        self._roots: list[tuple[str, str]] = []
        for mapping in configuration.get("pathMappings") or ():
            self.add(mapping["localRoot"], mapping["remoteRoot"])
        self._workspace = configuration.get("workspaceFolder")
        self._spellings: dict[str, str] = {}

    def add(self, editors_root: str, jobs_root: str) -> None:
        self._roots.append((editors_root.rstrip("/\\"), os.path.realpath(jobs_root).rstrip("/")))

    def to_job(self, path: str) -> str:
        translated = path
        for editors_root, jobs_root in sorted(self._roots, key=lambda roots: -len(roots[0])):
            rest = _below(_comparable(path), _comparable(editors_root))
            if rest is not None:
                translated = jobs_root + rest
                break
        self._spellings[os.path.realpath(translated)] = path
        return translated

    def to_editor(self, path: str) -> str:
        if path in self._spellings:
            return self._spellings[path]
        roots = sorted(self._roots, key=lambda roots: -len(roots[1]))
        if isinstance(self._workspace, str) and os.path.isdir(self._workspace):
            roots.append((self._workspace.rstrip("/"), os.path.realpath(self._workspace).rstrip("/")))
        for editors_root, jobs_root in roots:
            rest = _below(path, jobs_root)
            if rest is not None:
                return editors_root + (rest.replace("/", "\\") if _is_windows(editors_root) else rest)
        return path


def _is_windows(path: str) -> bool:
    return path[1:2] == ":" or path.startswith("\\\\")


def _comparable(path: str) -> str:
    return path[0].lower() + path[1:].replace("\\", "/") if _is_windows(path) else path


def _below(path: str, root: str) -> str | None:
    return path[len(root) :] if path == root or path.startswith(root + "/") else None
