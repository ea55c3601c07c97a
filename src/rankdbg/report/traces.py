"""Writes a trace's folder as the job runs, and opens it again."""

from __future__ import annotations

import base64
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import get_args, get_type_hints

import msgspec

from rankdbg.analysis.diff.runs import Run
from rankdbg.common.protocol import trace
from rankdbg.errors import UsageError

_HEADER, _COMMON = "trace.json", "common.jsonl.gz"
_STEP = re.compile(r"step-(\d+)\.jsonl\.gz")
_HOW_TO_GET_ONE = "`rankdbg run --trace DIR -- COMMAND` writes one."
_RECORDS = {get_args(get_type_hints(each)["kind"])[0]: each for each in get_args(trace.Record)}


class _Header(msgspec.Struct):
    rankdbg_trace: int


class _Kind(msgspec.Struct):
    kind: str


class TraceWriter:
    """Each record is a gzip member of its own, so a crash loses at most the one being written."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.steps: set[int] = set()
        self.moved_to: Path | None = None  # the trace that was there before
        self._folder = Path(name).absolute()
        self._tables: set[str] = set()
        self._has_begun = False
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"--trace cannot make the folder {name}: {error.strerror}.") from None

    def write(self, record: trace.Record) -> None:
        """Raises OSError."""
        if not self._has_begun:
            self._begin()
        if record["kind"] == "blocks" or record["kind"] == "tensors":  # most ranks send the same
            if record["id"] in self._tables:
                return
            self._tables.add(record["id"])
        is_common = record["kind"] in trace.OF_ALL_STEPS
        with open(self._folder / (_COMMON if is_common else f"step-{record['step']}.jsonl.gz"), "ab") as file:
            file.write(gzip.compress(json.dumps(record, separators=(",", ":")).encode() + b"\n", 1, mtime=0))
        self.steps.update([record["step"]] if record["kind"] == "gradients" else ())

    def _begin(self) -> None:
        """Not before the first record, so that a job which fails to start leaves the last trace alone."""
        self._has_begun = True
        if old := [
            each
            for each in self._folder.iterdir()
            if each.name in (_HEADER, _COMMON) or _STEP.fullmatch(each.name)
        ]:
            aside = next(each for at in count(1) if not (each := self._folder / f"earlier-{at}").exists())
            aside.mkdir()
            for file in old:
                file.rename(aside / file.name)
            self.moved_to = Path(self.name, aside.name)
        (self._folder / _HEADER).write_text(json.dumps({"rankdbg_trace": trace.FORMAT}) + "\n")


def load(name: str) -> Run:
    """Its steps are read as they are needed. Both raise UsageError."""
    folder = Path(name).absolute()
    if folder.name == _HEADER:
        folder = folder.parent
    try:
        version = msgspec.convert(json.loads((folder / _HEADER).read_bytes()), _Header).rankdbg_trace
        steps = [int(found[1]) for each in folder.iterdir() if (found := _STEP.fullmatch(each.name))]
    except (FileNotFoundError, NotADirectoryError):
        what = f"{name} holds no trace." if folder.exists() else f"There is no folder {name}."
        raise UsageError(what, _HOW_TO_GET_ONE, code="not-found") from None
    except OSError as error:
        raise UsageError(f"Cannot read {name}: {error.strerror}.") from None
    except (ValueError, RecursionError):
        raise UsageError(f"The {_HEADER} in {name} is damaged, or not rankdbg's.", _HOW_TO_GET_ONE) from None
    if version > trace.FORMAT:
        raise UsageError(f"{name} has format {version}, which is newer than this rankdbg.", "Upgrade it.")
    reader = _Reader(folder, name)
    run = Run(folder.resolve().name, steps, reader.step)
    for record in reader.records(_COMMON):
        run.add(record)
    return run


class _Reader:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name
        self._lengths: dict[str, int | None] = {}  # of each table's numbers, where that is fixed

    def step(self, number: int) -> Iterator[trace.Record]:
        for record in self.records(file := f"step-{number}.jsonl.gz"):
            parts = [each for each in record.values() if isinstance(each, dict) and "numbers" in each]
            if record["step"] != number or not all(map(self._fits_its_table, parts)):
                raise self._damaged(file, f"it does not belong to this {_COMMON}")
            yield record

    def _fits_its_table(self, part: dict[str, str]) -> bool:
        return self._lengths.get(part["table"], -1) in (None, len(part["numbers"]))

    def records(self, file: str) -> Iterator[trace.Record]:
        try:
            with gzip.open(self._folder / file) as lines:
                for line in lines:
                    stored = json.loads(line)  # msgspec refuses the surrogates of odd names
                    schema = _RECORDS.get(msgspec.convert(stored, _Kind).kind)
                    if schema is not None:  # else a later release has added it
                        record: trace.Record = msgspec.convert(stored, schema)
                        if record["kind"] == "blocks":
                            size = 8 * (trace.PER_PARAMETER + 1) * len(record["blocks"])
                            self._lengths[record["id"]] = len(base64.b64encode(bytes(size)))
                        elif record["kind"] == "tensors":
                            self._lengths[record["id"]] = None
                        yield record
        except EOFError:
            return  # its writer was killed
        except (gzip.BadGzipFile, zlib.error, msgspec.ValidationError, ValueError, RecursionError) as error:
            raise self._damaged(file, str(error)) from None
        except OSError as error:
            raise UsageError(f"Cannot read {Path(self._name, file)}: {error.strerror}.") from None

    def _damaged(self, file: str, how: str) -> UsageError:
        return UsageError(
            f"{Path(self._name, file)} is damaged: {how.rstrip('.')}.",
            "Copy it again, or trace the run anew.",
        )
