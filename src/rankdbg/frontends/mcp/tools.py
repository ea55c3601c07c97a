"""The tools. Their docstrings and annotations are what the agent reads."""

# Annotations are not postponed here, since the server makes its schemas from them.
import asyncio
import contextlib
import os
import tempfile
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from rankdbg import api
from rankdbg.errors import UsageError
from rankdbg.frontends.mcp import answers
from rankdbg.frontends.mcp.sessions import Session, in_folder

_PLACES = "`train.py:30`, `train.py:30 if RANK == 0`, `Model.forward`, `module layers.1.mlp` or `step 100`"
_SECONDS = 45  # most clients give up on a tool after a minute
_MOST_EXPRESSIONS = 8
_MOST_JOBS = 20

JobId = Annotated[str, Field(description="The job's id. Not needed while this server follows only one.")]
Place = Annotated[str, Field(description=f"Where to stop, once: {_PLACES}.")]
Expressions = Annotated[
    Sequence[str],
    Field(description="Python to evaluate on all ranks at the stop.", max_length=_MOST_EXPRESSIONS),
]
Seconds = Annotated[float, Field(description="How long to wait. `wait` goes on from there.", gt=0, le=3600)]
Level = Annotated[int, Field(description="How many of the user's frames to go up.", ge=0)]
Checks = Annotated[
    Sequence[str],
    Field(description="Bugs to watch for: all, or some of nan, drift, data, update, mismatch, slow, memory."),
]


class Tools:
    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}
        self._latest = ""
        self._traces: dict[str, str] = {}  # their folders, by the names that `run` was given

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in self._sessions.values()), return_exceptions=True)

    async def run(
        self,
        command: Annotated[
            list[str], Field(description='As words: ["torchrun", "--nproc_per_node=2", "x.py"].')
        ],
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        stop_at: Place = "",
        expressions: Expressions = (),
        checks: Checks = (),
        trace: Annotated[str | None, Field(description="A folder to keep a trace in, for `diff`.")] = None,
        hang_after: Annotated[
            float, Field(description="Seconds of waiting that count as a hang.", gt=0)
        ] = 20,
        seconds: Seconds = _SECONDS,
    ) -> str:
        """Start a job under the debugger, and wait until it hangs, crashes, fails a check, stops or ends.

        A finding names the ranks and the line, and the job is then held so that you can look at its values.
        """
        folder = os.path.abspath(cwd or os.curdir)
        spec = api.LaunchSpec(
            command,
            cwd=folder,
            env=env or {},
            breakpoints=[in_folder(stop_at, folder)] if stop_at else [],
            checks=checks,
            trace=trace and os.path.join(folder, trace),
            hang_after=hang_after,
        )
        with contextlib.ExitStack() as stack:
            output = stack.enter_context(tempfile.TemporaryFile("a+b"))
            job = await api.launch(spec, stdout=output, stderr=output, ends_with_caller=True)
            stack.pop_all()
        session = self._sessions[job.id] = Session(job, output, env, folder)
        self._latest = job.id
        if trace:
            self._traces[trace] = os.path.join(folder, trace)
        with contextlib.suppress(api.RankdbgError):  # it may have ended already
            session.expect([each.id for each in await job.breakpoints()], expressions)
        return await session.wait(seconds)

    async def run_to(
        self, place: Place = "", expressions: Expressions = (), job: JobId = "", seconds: Seconds = _SECONDS
    ) -> str:
        """Let the job run to a place, and evaluate expressions on all ranks there.

        With no place, it runs until its next finding or its end.
        """
        session = self._session(job)
        await session.aim_at(place, expressions)
        if session.job.is_stopped:
            await session.job.resume()
        return await session.wait(seconds)

    async def wait(self, job: JobId = "", seconds: Seconds = _SECONDS) -> str:
        """Go on waiting for a job that is still running. A stopped job stays where it is."""
        return await self._session(job).wait(seconds)

    async def step(
        self,
        kind: Literal["over", "into", "out"] = "over",
        rank: Annotated[
            int | None, Field(description="Step the ranks that stand at this rank's line.")
        ] = None,
        expressions: Expressions = (),
        job: JobId = "",
        seconds: Seconds = _SECONDS,
    ) -> str:
        """Run to the next line on all ranks that stand at one line, also over a collective."""
        session = await self._paused(job, seconds)
        if rank is not None:
            await session.job.focus(rank)
        session.expect([], expressions)
        with contextlib.suppress(TimeoutError):
            await session.job.step(kind, timeout=seconds)
            return await session.wait(seconds)
        return await session.answer()

    async def evaluate(
        self, source: str, level: Level = 0, job: JobId = "", seconds: Seconds = _SECONDS
    ) -> str:
        """Run Python on all ranks that stand still, and group the results. A running job is paused first.

        A tensor is summarised by its shape, range and number of NaNs. `RANK` and `STEP` can be used.
        """
        session = await self._paused(job, seconds)
        return await session.answer(await session.evaluate(source, seconds, level))

    async def compare(
        self, source: str, level: Level = 0, job: JobId = "", seconds: Seconds = _SECONDS
    ) -> str:
        """Say which ranks hold exactly the same value, and where the others differ. A model works too."""
        session = await self._paused(job, seconds)
        compared = await session.job.compare(source, level=level, timeout=seconds)
        return await session.answer(answers.comparison(source, compared))

    async def why(self, job: JobId = "") -> str:
        """Name the ranks and the line behind a hang, a crash or a failed check. It does not pause the job."""
        session = self._session(job)
        return await session.answer(str(await session.job.why(timeout=_SECONDS)))

    async def stacks(self, libraries: bool = False, job: JobId = "") -> str:
        """Show all ranks' stacks, grouped. It does not pause the job."""
        session = self._session(job)
        return await session.answer(
            answers.stacks(await session.job.stacks(libraries=libraries, timeout=_SECONDS))
        )

    async def diff(self, first: str, second: str) -> str:
        """Name the first difference between two runs, given their traces. `first` is the trusted one."""
        diagnosis = await api.diff(self._traces.get(first, first), self._traces.get(second, second))
        return answers.joined([str(diagnosis)], os.environ)

    async def list_jobs(self) -> str:
        """List this user's jobs that run under rankdbg, also those that a person has started."""
        jobs = await api.jobs(timeout=_SECONDS)
        rows = [f"{each.id}: {each.state}, {each.ranks} ranks: {each.command}" for each in jobs[:_MOST_JOBS]]
        return answers.joined(["\n".join(rows) or "No job is running."], os.environ)

    async def attach(
        self,
        job: Annotated[str | None, Field(description="An id from `list_jobs`.")] = None,
        pid: Annotated[int | None, Field(description="For a job that was started without rankdbg.")] = None,
    ) -> str:
        """Follow a running job, without pausing it. It runs on when this server ends."""
        if job not in self._sessions:
            attached = await api.attach(job, pid=pid)
            if (job := attached.id) in self._sessions:
                await attached.close()
            else:
                self._sessions[job] = Session(attached)
        self._latest = job
        return await self._sessions[job].answer()

    async def end_job(self, job: JobId = "", even_if_attached: bool = False) -> str:
        """End a job that `run` has started. One from `attach` is only left, and runs on."""
        session = self._session(job)
        if even_if_attached:
            await session.job.terminate()
        del self._sessions[session.job.id]
        await session.close()
        return f"Job {session.job.id} {'has ended' if session.is_ours or even_if_attached else 'runs on'}."

    def _session(self, job: str) -> Session:
        live = [name for name, each in self._sessions.items() if not each.has_ended]
        names = [job] if job else live or [self._latest]
        if len(names) == 1 and names[0] in self._sessions:
            return self._sessions[names[0]]
        cause = f"This server follows no job {job}." if job else "Which job?" if live else "There is no job."
        raise UsageError(cause, f"Give one of {', '.join(live)}." if live else "Use `run` or `attach` first.")

    async def _paused(self, job: str, seconds: float) -> Session:
        session = self._session(job)
        if await session.job.pause(timeout=seconds) is None:
            raise UsageError("The job has ended.", "Use `run` with `stop_at`.")
        return session
