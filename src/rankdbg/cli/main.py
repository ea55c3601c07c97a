"""The commands and their options. Each loads its implementation only when it is run."""

import sys
from typing import Annotated

import typer

from rankdbg import __version__
from rankdbg.errors import RankdbgError, UsageError
from rankdbg.wire import ranksets

app = typer.Typer(
    name="rankdbg",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
# All that follows the command's first word is the command's own.
_TAKES_A_COMMAND = {"allow_interspersed_args": False}

Job = Annotated[str | None, typer.Argument(help="The id that `ps` shows. Not needed if you have one job.")]
Commands = Annotated[
    list[str] | None,
    typer.Option(
        "--exec", "-x", metavar="COMMAND", help="Run a prompt command, from the first stop. Repeatable."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="One JSON line on stdout for each -x command.")]
Port = Annotated[
    int | None,
    typer.Option("--listen", metavar="PORT", min=0, max=65535, help="Serve DAP on loopback. 0 picks a port."),
]
Gather = Annotated[
    float,
    typer.Option(metavar="SECONDS", min=0, help="With -x, how long a stop waits for the other ranks."),
]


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


@app.command(context_settings=_TAKES_A_COMMAND)
def run(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[--] COMMAND...", show_default=False)
    ] = None,
    breakpoints: Annotated[
        list[str] | None,
        typer.Option(
            "--break",
            "-b",
            metavar="'FILE:LINE [if EXPR]'",
            help="A breakpoint; also module.function. Conditions can use RANK. Repeatable.",
        ),
    ] = None,
    ranks: Annotated[str, typer.Option(metavar="SET", help="Only these ranks stop, as in 0,2-3.")] = "all",
    stop_on_entry: Annotated[
        bool, typer.Option("--stop-on-entry", help="Stop at each rank's first line.")
    ] = False,
    libraries: Annotated[
        bool, typer.Option("--libraries", help="Step into libraries and show their frames.")
    ] = False,
    listen: Port = None,
    no_wait: Annotated[
        bool, typer.Option("--no-wait", help="With --listen, start without the editor.")
    ] = False,
    commands: Commands = None,
    as_json: AsJson = False,
    gather: Gather = 30,
    hold: Annotated[
        float,
        typer.Option(metavar="SECONDS", min=0, help="How long an exception holds the job if nobody comes."),
    ] = 900,
    keep_timeouts: Annotated[
        bool,
        typer.Option(
            "--keep-timeouts", help="Leave the job's timeouts alone; a long pause may then fail it."
        ),
    ] = False,
) -> None:
    """Run a command with its Python processes under the debugger."""
    from rankdbg.cli.frontends import FrontEnds
    from rankdbg.cli.run import Plan, run
    from rankdbg.core.session import Options

    if not command:
        raise UsageError(
            "`run` needs the command that starts your job.", "For example: rankdbg run -- bash train.sh"
        )
    try:
        ranksets.parse_or_all(ranks)
    except ValueError as error:
        raise UsageError(f"--ranks: {error}", "Write it as 0,2-3 or all.") from None
    options = Options(
        ranks=ranks,
        held=listen is not None and not no_wait,
        just_my_code=not libraries,
        stop_on_entry=stop_on_entry,
        keep_timeouts=keep_timeouts,
        hold_seconds=hold,
    )
    front_ends = FrontEnds(commands or [], as_json, listen, gather)
    raise typer.Exit(run(Plan(command, options, breakpoints or [], front_ends)))


@app.command()
def ps(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List your jobs."""
    import asyncio

    from rankdbg.cli import jobs

    asyncio.run(jobs.show(as_json))


@app.command()
def attach(
    job: Job = None,
    commands: Commands = None,
    as_json: AsJson = False,
    listen: Port = None,
    gather: Gather = 30,
) -> None:
    """Pause a running job and open the prompt on it."""
    import asyncio

    from rankdbg.cli import jobs
    from rankdbg.cli.frontends import FrontEnds

    asyncio.run(jobs.attach(job, FrontEnds(commands or [], as_json, listen, gather)))


@app.command()
def stop(job: Job = None) -> None:
    """End a job, with every process that it started."""
    import asyncio

    from rankdbg.cli import jobs

    asyncio.run(jobs.stop(job))


@app.command()
def demo() -> None:
    """Debug a bundled four-rank job that has a planted bug."""
    from rankdbg.cli import demo

    raise typer.Exit(demo.run())


def main() -> None:
    try:
        app(prog_name="rankdbg")
    except RankdbgError as error:
        print(f"rankdbg: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
