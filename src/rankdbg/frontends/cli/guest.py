"""`rankdbg attach --pid` and `--slurm`."""

from __future__ import annotations

from rankdbg.api import external
from rankdbg.api.guest import CannotEnterError, GuestHost
from rankdbg.api.spec import target_of
from rankdbg.errors import RankdbgError, UsageError
from rankdbg.frontends.cli import frontends, jobs, why
from rankdbg.frontends.cli.frontends import FrontEnds
from rankdbg.frontends.cli.options import RunOptions
from rankdbg.frontends.prompt.screen import Screen


async def attach(pid: int | None, slurm_job: str | None, options: RunOptions) -> int:
    if target_of(options).is_remote:
        raise UsageError("--pid and --slurm look at this host.", "Run `rankdbg attach` over there.")
    front_ends, screen = FrontEnds(options), Screen()
    jobs.check_front_ends(options, front_ends)
    try:
        await _debug(GuestHost(pid, slurm_job), options, front_ends, screen)
    except CannotEnterError as error:
        screen.note(f"{error} This is what can be seen from outside:")
        report = await (external.of_slurm_job(slurm_job or "") if pid is None else external.of_process(pid))
        why.show(report, [], options.as_json)
        return RankdbgError.exit_status
    return 0


async def _debug(host: GuestHost, options: RunOptions, front_ends: FrontEnds, screen: Screen) -> None:
    jobs.exit_at_sigterm()
    async with host, frontends.watching(host.folder, screen, front_ends.bind()) as client:
        try:
            await host.enter()
            await jobs.debug(client, screen, options)
        finally:
            await host.leave()
    screen.note("The job has ended." if host.has_the_job_ended else "The job runs on.")
