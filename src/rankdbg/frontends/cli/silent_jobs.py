"""What the user is told of a job that does not answer."""

from __future__ import annotations

from rankdbg.api.directory import LiveJob
from rankdbg.frontends.prompt.screen import Screen

HOW_TO_WAKE_IT = (
    "In its terminal, type `fg` if it was suspended, or press Ctrl-Q if Ctrl-S has stopped the output."
)


def note_if_silent(job: LiveJob) -> None:
    if not job.is_answering:
        Screen().note(f"Waiting for job {job.summary['id']}, which does not answer. {HOW_TO_WAKE_IT}")
