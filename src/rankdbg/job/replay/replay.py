"""`rankdbg replay`: one recorded rank again, in this very process."""

from __future__ import annotations

import os
import re
import shutil
from typing import Any

from rankdbg.common.domain import ranksets
from rankdbg.common.formats import recording, redaction
from rankdbg.errors import UsageError
from rankdbg.job.integrations.torch import fake_world
from rankdbg.job.replay import program
from rankdbg.job.replay.player import Player
from rankdbg.job.replay.program import Program
from rankdbg.job.runtime.imports import when_imported
from rankdbg.job.runtime.notes import notes

_FIELDS = {"cwd": str, "module": str, "file": str, "args": list, "pythonpath": list, "rank": int, "size": int}


def run(
    folder: str, rank: int | None, launch: int | None, cwd: str | None, keeps_going: bool, words: list[str]
) -> None:
    program.move_into(None if program.has_torch() else shutil.which("python"), words)
    reader = recording.Reader(_choose(folder, rank, launch))
    start = _start_in(reader)
    variables = {
        str(each.header.get("name")): str(each.header.get("value"))
        for each in reader.entries(recording.VARIABLE)
    }
    os.environ.update(
        {"RANK": str(start["rank"]), "WORLD_SIZE": str(start["size"]), **variables, **program.meeting_place()}
    )
    job = Program(start["cwd"], start["module"], start["file"], start["args"], start["pythonpath"])
    if cwd is not None:
        job = _moved(job, os.path.abspath(cwd))
    elif not os.path.isdir(job.cwd):
        raise UsageError(f"The rank ran in {job.cwd}, which is not here.", "Name your copy of it with --cwd.")
    _fit_the_local_rank(job)
    job.enter()
    notes.say_once(
        f"Replaying rank {start['rank']} of {start['size']}. The program will write its own files again."
    )
    if any(redaction.HIDDEN in word for word in job.args):
        notes.say_once(f"A secret among the arguments was not recorded, and reads as {redaction.HIDDEN}.")
    when_imported(
        "torch", "Comparing versions", lambda torch: _compare_versions(torch.__version__, start.get("torch"))
    )
    player = Player(reader, keeps_going)
    if start.get("spawned_as") is None:
        player.restore_seeds()
    else:
        fake_world.spawn_in_this_process(start["spawned_as"], lambda _: player.restore_seeds())
    try:
        job.run()
    except BaseException:
        # On its way out through C++, EndOfRecording may become another exception.
        if keeps_going or not player.has_ended:
            raise
    else:
        player.say_what_is_left()


def _choose(folder: str, rank: int | None, launch: int | None) -> str:
    found = recording.files_in(folder)
    if not found:
        raise UsageError(
            f"{folder} holds no recording.", "A rank is recorded from its `init_process_group` on."
        )
    rank = min(found) if rank is None else rank
    if rank not in found:
        raise UsageError(
            f"{folder} holds {ranksets.describe(found)}, and not rank {rank}.",
            "Record it with --record-ranks.",
        )
    paths = found[rank]
    if launch is not None and not 1 <= launch <= len(paths):
        raise UsageError(f"--launch: rank {rank} has {len(paths)} recordings.")
    if launch is None and len(paths) > 1:
        notes.say_once(f"This is the last of {len(paths)} recordings of rank {rank}. --launch picks another.")
    return paths[(launch or len(paths)) - 1]


def _start_in(reader: recording.Reader) -> dict[str, Any]:
    start = {key: value for entry in reader.entries(recording.START) for key, value in entry.header.items()}
    if not all(isinstance(start.get(key), kind) for key, kind in _FIELDS.items()):
        raise UsageError(f"{reader.path} is damaged, or was cut off before its start.")
    if not (start["module"] or start["file"]):
        raise UsageError(
            "That rank was not started as a file, a module or by mp.spawn, so it cannot be started again."
        )
    return start


def _moved(job: Program, cwd: str) -> Program:
    def moved(path: str) -> str:
        return cwd + path[len(job.cwd) :] if (path + os.sep).startswith(job.cwd + os.sep) else path

    return Program(
        cwd, job.module, moved(job.file), list(map(moved, job.args)), list(map(moved, job.pythonpath))
    )


def _fit_the_local_rank(job: Program) -> None:
    recorded = os.environ.get("LOCAL_RANK", "")
    if recorded.isdecimal():
        here = os.environ["LOCAL_RANK"] = str(program.local_rank_here(int(recorded)))
        job.args = [re.sub(r"^(--local[-_]rank=)\d+$", rf"\g<1>{here}", word) for word in job.args]


def _compare_versions(here: str, recorded: object) -> None:
    if str(here) != recorded:
        notes.say_once(
            f"The recording was made with torch {recorded}, and this is {here}. The results may differ."
        )
