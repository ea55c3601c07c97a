"""Measures rankdbg beside a baseline, alternating the two. Run it with `make bench`."""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from support.editor import Editor, listen
from support.sandbox import Program, Run, Sandbox

ROUNDS = 5
PROGRAMS = Path(__file__).parent / "programs"
STEPS, PANE = Program(PROGRAMS / "steps.py"), Program(PROGRAMS / "pane.py")

Measure = Callable[[Sandbox], float]
Debugger = Callable[[Sandbox, Program], tuple[Run, Editor]]


def under_rankdbg(box: Sandbox, program: Program) -> tuple[Run, Editor]:
    return listen(box, ["python", program])


def under_debugpy(box: Sandbox, program: Program) -> tuple[Run, Editor]:
    start = (
        "import debugpy, runpy, sys; print(debugpy.listen(0)[1], file=sys.stderr, flush=True); "
        "debugpy.wait_for_client(); runpy.run_path(sys.argv[1], run_name='__main__')"
    )
    run = box.spawn(["python", "-Xfrozen_modules=off", "-c", start, program])
    editor = Editor.connect(int(run.stderr.wait_for(r"(?m)^(\d+)$")[1]))
    box.cleanups.callback(editor.close)
    editor.initialize()
    editor.send("attach", justMyCode=True)  # answered only after configurationDone
    editor.event("initialized")
    return run, editor


def step_alone(box: Sandbox) -> float:
    return float(box.spawn(["python", STEPS]).finish().out)


def step_unattended(box: Sandbox) -> float:
    return float(box.rankdbg("run", "python", STEPS).out)


def step_with_a_breakpoint(debugger: Debugger, box: Sandbox) -> float:
    run, editor = debugger(box, STEPS)
    editor.set_breakpoints(STEPS, "unreached")
    editor.request("configurationDone")
    return float(run.stdout.wait_for(r".+\n")[0])


def variables_pane(debugger: Debugger, box: Sandbox) -> float:
    _, editor = debugger(box, PANE)
    editor.set_breakpoints(PANE, "stop")
    editor.request("configurationDone")
    thread = editor.event("stopped")["threadId"]
    began = time.perf_counter()
    assert "tensor19" in editor.children(editor.scope(thread))
    return time.perf_counter() - began


def against_debugpy(measure: Callable[[Debugger, Sandbox], float]) -> tuple[Measure, Measure, str]:
    return partial(measure, under_rankdbg), partial(measure, under_debugpy), "debugpy"


FIGURES: dict[str, tuple[Measure, Measure, str]] = {
    "Training step, no breakpoint": (step_unattended, step_alone, "the plain job"),
    "Training step, breakpoint armed": against_debugpy(step_with_a_breakpoint),
    "Variables pane, twenty tensors": against_debugpy(variables_pane),
}


def once(measure: Measure) -> float:
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        box = Sandbox(Path(folder), Path(folder))
        try:
            return measure(box)
        finally:
            box.close()


def main() -> None:
    for name, (ours, theirs, baseline) in FIGURES.items():
        if " ".join(sys.argv[1:]).lower() in name.lower():
            pairs = [(once(ours), once(theirs)) for _ in range(ROUNDS)]
            ratios = sorted(mine / base for mine, base in pairs)
            mine, base = (1000 * statistics.median(column) for column in zip(*pairs, strict=True))
            spread = f"{statistics.median(ratios):.3g} ({ratios[0]:.3g} to {ratios[-1]:.3g})"
            print(f"| {name} | {mine:.3g} ms | {base:.4g} ms, {baseline} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
