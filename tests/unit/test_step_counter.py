"""When the step counter says that an optimizer has its gradients."""

import pytest

from rankdbg.job.integrations.torch.steps import StepCounter


class Optimizer:
    def step(self, calls, closure=None):
        return [closure(backward=True) for _ in range(calls)]


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize(
    ("calls", "moments"),
    [
        (0, "before_step before_update after_step"),
        (1, "before_step closure before_update after_step"),
        (2, "before_step closure before_update closure after_step"),
    ],
)
def test_the_update_begins_once_after_the_first_call_of_a_closure(calls, moments, by_name, monkeypatch):
    counter, optimizer, heard = StepCounter(), Optimizer(), []
    counter.tell = lambda moment, _: heard.append(moment)
    monkeypatch.setattr(counter, "_count", lambda _: None)  # it would write to this process's history

    def closure(backward):
        heard.append("closure")
        return "loss"

    closure.own = "attribute"
    given = ((optimizer, calls), {"closure": closure}) if by_name else ((optimizer, calls, closure), {})
    args, kwargs = counter._before(optimizer, *given)
    assert Optimizer.step(*args, **kwargs) == ["loss"] * calls
    counter._after(optimizer, args, kwargs)
    assert heard == moments.split()
    assert kwargs.get("closure", args[-1]).own == "attribute"


def test_a_closure_is_left_alone_if_nobody_listens():
    optimizer = Optimizer()
    assert StepCounter()._before(optimizer, (optimizer, 1, print), {}) is None
