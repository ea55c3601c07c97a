"""`srun --container-image`. The container has its node's network and user, so it joins as a node does."""

from __future__ import annotations

import json
import os
import subprocess

from rankdbg.common.domain.containers import binds_in, is_for_pyxis
from rankdbg.common.protocol.messages import CONTAINER_VARIABLE, MOUNTS_VARIABLE, RELAY_VARIABLE, job_in
from rankdbg.common.system import paths
from rankdbg.node.containers import options, variables

_MAY_BE_MISSING = "nofail+silent"  # on a node that cannot see a folder, the job runs without us


def with_agent(srun: str, words: list[str], environment: dict[str, str]) -> list[str]:
    """Adds to `environment` too."""
    help_text = subprocess.run(
        [srun, "--help"], env=environment, stdin=subprocess.DEVNULL, capture_output=True
    ).stdout
    given = options.parse(words, 0, os.fsdecode(help_text), options.GETOPT_HELP)
    _, shared = job_in(environment)
    is_in_a_container = is_for_pyxis(words[: given.end], environment)  # and not just its program
    if not (is_in_a_container and os.path.isdir(shared)) or {",", ":"} & set(shared + paths.PACKAGE):
        return words
    theirs = ",".join(given.values("--container-mounts")) or environment.get("PYXIS_CONTAINER_MOUNTS", "")
    mounts = [
        theirs,
        f"{paths.PACKAGE}:{paths.PACKAGE}:ro+{_MAY_BE_MISSING}",
        f"{shared}:{shared}:{_MAY_BE_MISSING}",
    ]
    binds = [(os.path.realpath(source), target) for source, target in binds_in(theirs) if source[:1] in "./"]
    ours = {RELAY_VARIABLE: "", CONTAINER_VARIABLE: os.urandom(6).hex(), MOUNTS_VARIABLE: json.dumps(binds)}
    environment.update(ours)
    added, command = [f"--container-mounts={','.join(filter(None, mounts))}"], words[given.end :]
    if not given.is_certain:  # so we go right after their mounts, or first
        at = max((each.at + 1 for each in given.given if each.name == "--container-mounts"), default=0)
        return [*words[:at], *added, *words[at:]]
    if given.target and not (":" in command or given.values("--multi-prog", "--bcast")):
        # The image's PYTHONPATH beats the host's, and `--container-env` would drop it.
        script = variables.as_a_script({**ours, "PYTHONPATH": paths.SITE_FOLDER}, {})
        command = ["/bin/sh", "-c", f'{script}exec "$@"', "rankdbg", *command[command[0] == "--" :]]
    return [*words[: given.end], *added, *command]
