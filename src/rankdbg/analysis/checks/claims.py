"""What some ranks could each tell alone."""

from __future__ import annotations

from collections.abc import Collection

from rankdbg.analysis.findings import finding
from rankdbg.analysis.wording.phrases import subject
from rankdbg.common.formats.snapshots import Cause, Finding
from rankdbg.common.protocol.agent import CheckClaim


def claimed(claim: CheckClaim, cause: Cause, ranks: Collection[int]) -> Finding:
    """A rank tells its own story, since it stops with that before the hub has heard of it."""
    details = claim.get("details", "")
    whose = "On one of them:" if details and len(ranks) > 1 else ""
    sentences = [f"{subject(ranks)} {claim['story']}", whose, details]
    return finding(claim["claim"], cause, ranks, sentences, claim["where"], claim["step"])
