"""`--trace` and `--check` where the optimizer is given a closure that runs backward, as by Lightning."""

import pytest

from support.sandbox import values
from support.traces import difference, placed

pytestmark = pytest.mark.torch

JOB = """
import sys, torch
torch.manual_seed(0)
model, batches = torch.nn.Linear(64, 64), torch.randn(4, 2, 4, 64)
optimizer, steps = torch.optim.Adam(model.parameters(), 0.01), range(4)
if "lbfgs" in sys.argv:
    optimizer = torch.optim.LBFGS(model.parameters(), 0.2 if "hasty" in sys.argv else 0.1, 2, 3)
if "inside" in sys.argv:
    class Descent(torch.optim.Optimizer):
        def step(self):
            closure()
            for each in model.parameters():
                each.data -= self.param_groups[0]["lr"] * each.grad
    optimizer = Descent(model.parameters(), {"lr": 0.2 if "hasty" in sys.argv else 0.1})
if "resume" in sys.argv:
    model.load_state_dict(torch.load("saved.pt"))
    steps = range(2, 4)

def closure():
    loss = model(batch).square().mean()
    if "nan" in sys.argv and step == 2:
        loss = loss + (0 * model.bias).abs().sqrt().sum()
    loss.backward()
    return loss

for step in steps:
    batch, earlier = batches[step]
    optimizer.zero_grad()
    if "inside" in sys.argv:
        optimizer.step()
        continue
    model(earlier).square().mean().backward()
    if "plain" in sys.argv:
        closure()
        optimizer.step()
    else:
        optimizer.step(closure)
    if "plain" in sys.argv and step == 1:
        torch.save(model.state_dict(), "saved.pt")
"""


def traced(box, *words):
    name = "-".join(words)
    run = box.rankdbg("run", f"--trace={name}", "python", box.write(JOB), *words)
    assert run.status == 0 and "goes on without it" not in run.err, run.err
    return name


def test_a_resume_with_a_closure_differs_from_a_plain_loop_only_by_the_state_that_it_has_lost(box):
    found = difference(box, traced(box, "plain"), traced(box, "resume"))
    assert placed(found) == ("different-optimizer-state", "update", 0, "weight")


def test_a_closure_that_is_called_again_belongs_to_the_update(box):
    found = difference(box, traced(box, "lbfgs"), traced(box, "lbfgs", "hasty"))
    assert placed(found) == ("different-rates", "update", 0, "weight")


def test_an_optimizer_that_runs_the_model_itself_is_traced(box):
    found = difference(box, traced(box, "inside"), traced(box, "inside", "hasty"))
    assert placed(found) == ("different-rates", "update", 0, "weight")


def test_a_nan_stops_the_job_before_it_is_applied(box):
    job, asked = ["python", box.write(JOB), "nan"], "p step, model.bias.isfinite().all().item()"
    run = box.debug(job, asked, "quit", options=["--check=nan"], status=None)
    assert values(run.answers[0]) == {0: "(2, True)"}
