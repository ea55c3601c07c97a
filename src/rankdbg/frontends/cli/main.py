"""The commands and their options. Each loads its implementation only when it is run."""

import io
import sys
from enum import Enum
from functools import partial
from typing import Annotated

import typer

from rankdbg import __version__
from rankdbg.errors import UsageError
from rankdbg.frontends.cli import help
from rankdbg.frontends.cli.options import FLAGS, RunOptions, takes_options

app = typer.Typer(
    name="rankdbg",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_command = partial(app.command, cls=help.Command)
# All that follows the command's first word is the command's own.
_TAKES_A_COMMAND = {"allow_interspersed_args": False}
_PLACE = ("ssh", "container", "modules", "conda")  # the last two may be needed to find a Python there

Job = Annotated[
    str | None, typer.Argument(help="Its id or name, or Slurm's id. Not needed if you have one job.")
]
Command = Annotated[list[str] | None, typer.Argument(metavar="[--] COMMAND...", show_default=False)]
Pid = Annotated[
    int | None, typer.Option("--pid", metavar="PID", help="A launcher or rank started without rankdbg.")
]
SlurmJob = Annotated[
    str | None, typer.Option("--slurm", metavar="ID", help="A Slurm job started without rankdbg.")
]
Words = list[str] | None
PrintsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class Ide(str, Enum):
    VSCODE = "vscode"
    PYCHARM = "pycharm"


def _needed(command: list[str] | None, name: str) -> list[str]:
    if not command or not command[0]:
        raise UsageError(
            f"`{name}` needs the command that starts your job.",
            f"For example: rankdbg {name} -- bash train.sh",
        )
    return command


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"rankdbg {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Debug every rank of a distributed Python job in one session.

    Put `rankdbg run` in front of the command that starts it, or try `rankdbg demo`.
    """
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does for what the locale lacks


@_command(context_settings=_TAKES_A_COMMAND)
@takes_options(*FLAGS)
def run(options: RunOptions, command: Command = None) -> None:
    """Run a command with its Python processes under the debugger."""
    from rankdbg.frontends.cli import run

    options.command = _needed(command, "run")
    raise typer.Exit(run.run(options))


@_command()
@takes_options(*_PLACE)
def ps(options: RunOptions, as_json: PrintsJson = False) -> None:
    """List your jobs."""
    import asyncio

    from rankdbg.frontends.cli import jobs

    asyncio.run(jobs.show(options, as_json))


@_command()
@takes_options("breakpoints", "commands", "as_json", "listen", "gather", *_PLACE)
def attach(options: RunOptions, job: Job = None, pid: Pid = None, slurm: SlurmJob = None) -> None:
    """Pause a running job and open the prompt on it. With -b, it runs on until a breakpoint."""
    import asyncio

    if sum(each is not None for each in (job, pid, slurm)) > 1:
        raise UsageError("`attach` takes one of JOB, --pid and --slurm.")
    if pid is not None or slurm is not None:
        from rankdbg.frontends.cli import guest

        raise typer.Exit(asyncio.run(guest.attach(pid, slurm, options)))
    from rankdbg.frontends.cli import jobs

    asyncio.run(jobs.attach(job, options))


@_command()
@takes_options(*_PLACE)
def stop(options: RunOptions, job: Job = None) -> None:
    """End a job, with every process that it started."""
    import asyncio

    from rankdbg.frontends.cli import jobs

    asyncio.run(jobs.stop(job, options))


@_command()
@takes_options(*_PLACE)
def why(
    options: RunOptions,
    job: Annotated[
        str | None,
        typer.Argument(metavar="[JOB | FILE]", help="A job, also one that has ended, or a report."),
    ] = None,
    pid: Pid = None,
    slurm: SlurmJob = None,
    reports: Annotated[Words, typer.Option("--report", metavar="FILE", help=FLAGS["reports"].help)] = None,
    as_json: PrintsJson = False,
) -> None:
    """Name the rank and the line behind a hang or a crash."""
    from rankdbg.frontends.cli import why

    why.run(job, options, pid, slurm, reports or [], as_json)


@_command()
def diff(
    first: Annotated[str, typer.Argument(metavar="A", help="The folder of the run that you trust.")],
    second: Annotated[
        str, typer.Argument(metavar="B", help="The other's. A finding has its ranks and lines.")
    ],
    reports: Annotated[Words, typer.Option("--report", metavar="FILE", help=FLAGS["reports"].help)] = None,
    as_json: PrintsJson = False,
) -> None:
    """Name the first difference between two runs that were made with --trace.

    The exit status is 0 if they agree, 1 if they differ, and 2 if they cannot be compared.
    """
    from rankdbg.frontends.cli import diff

    raise typer.Exit(diff.run(first, second, reports or [], as_json))


@_command(context_settings=_TAKES_A_COMMAND)
@takes_options(*FLAGS)
def config(
    options: RunOptions,
    command: Command = None,
    ide: Annotated[Ide, typer.Option(help="The editor to write for.")] = Ide.VSCODE,
    plain: Annotated[
        bool, typer.Option("--plain", help="Flatten the command, to run without rankdbg.")
    ] = False,
    solo: Annotated[
        bool, typer.Option("--solo", help="Run one rank alone, under the editor's own debugger.")
    ] = False,
    rank: Annotated[int, typer.Option(metavar="R", help="With --solo, the rank to play.")] = 0,
    world_size: Annotated[int, typer.Option(metavar="N", help="With --solo, the job's size.")] = 1,
    prints: Annotated[bool, typer.Option("--print", help="Print the entries, and save nothing.")] = False,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite an entry of the same name.")] = False,
) -> None:
    """Write the editor's run configuration for a command or script."""
    from rankdbg.frontends.cli import config

    if (solo and plain) or (not solo and (rank, world_size) != (0, 1)):
        raise UsageError("--rank and --world-size go with --solo, and --plain does not.")
    command = _needed(command, "config")
    plan = (
        config.solo_plan(command, options, rank, world_size)
        if solo
        else config.plan_for(command, options, plain)
    )
    write = config.for_pycharm if ide is Ide.PYCHARM else config.for_vscode
    write(plan, options, prints, replace)


@_command(context_settings=_TAKES_A_COMMAND)
@takes_options("ssh", "container", "cwd", "modules", "conda", "maps", and_all_others=True)
def doctor(
    options: RunOptions,
    command: Annotated[Words, typer.Argument(metavar="[-- COMMAND...]", show_default=False)] = None,
    as_json: PrintsJson = False,
    model: Annotated[
        Words, typer.Option(metavar="NAME", help="It must load with no network. Repeatable.")
    ] = None,
    tokenizer: Annotated[Words, typer.Option(metavar="NAME", help="Likewise.")] = None,
    dataset: Annotated[Words, typer.Option(metavar="NAME[:CONFIG]", help="Likewise.")] = None,
) -> None:
    """Check the environment: here, or wherever COMMAND would start Python. Your job is not run.

    COMMAND is your job's, or only its beginning (`srun -N2`). Every other option of `run` is taken too,
    and has no effect.
    """
    from rankdbg.frontends.cli.doctor import report
    from rankdbg.frontends.doctor import survey
    from rankdbg.frontends.prompt.screen import Screen

    wanted = {"model": model, "tokenizer": tokenizer, "dataset": dataset}
    loads = [(kind, name) for kind, names in wanted.items() for name in names or ()]
    raise typer.Exit(report(survey.examine(command or [], options, loads, Screen().note), as_json))


@_command(context_settings=_TAKES_A_COMMAND)
def selftest(
    prefix: Annotated[list[str] | None, typer.Argument(metavar="[-- PREFIX...]", show_default=False)] = None,
    as_json: PrintsJson = False,
) -> None:
    """Try rankdbg's promises on real devices: here, or where PREFIX (`srun --gpus 2`) runs."""
    from rankdbg.frontends.cli.doctor import report
    from rankdbg.frontends.prompt.screen import Screen
    from rankdbg.frontends.selftest import trials

    checks = []
    for check in trials.run_all(prefix or []):
        Screen().note(f"{check.name}: {check.status}")  # all of it takes minutes
        checks.append(check)
    raise typer.Exit(report(checks, as_json))


@_command(context_settings={"ignore_unknown_options": True, "allow_extra_args": True})
def dap() -> None:
    """Be an editor's debug adapter, on stdin and stdout."""
    import asyncio

    from rankdbg.frontends.dap import stdio

    asyncio.run(stdio.serve())


@_command()
def mcp() -> None:
    """Be a coding agent's MCP server, on stdin and stdout."""
    import asyncio
    import importlib.util

    if importlib.util.find_spec("mcp") is None:
        raise UsageError("`mcp` needs the package mcp.", 'In a clone of rankdbg, run: pip install ".[mcp]"')
    from rankdbg.frontends.mcp import server

    asyncio.run(server.serve())


@_command(hidden=True)
def launched(socket: str) -> None:
    """Run the job that the adapter at SOCKET asks for."""
    from rankdbg.frontends.cli import launched

    raise typer.Exit(launched.run(socket))


@_command()
def solo() -> None:
    """Run one rank alone, in this very process."""
    # Only listed here: `__main__` hands this and `replay` to a parser that any Python can run.


@_command()
def replay() -> None:
    """Run one recorded rank again, in this very process."""


@_command()
def demo() -> None:
    """Debug a bundled four-rank job that has a planted bug."""
    from rankdbg.frontends.cli import demo

    raise typer.Exit(demo.run())
