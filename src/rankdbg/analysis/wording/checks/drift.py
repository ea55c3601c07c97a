"""About replicas that differ."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

from rankdbg.analysis.wording.phrases import at, listed, subject, who
from rankdbg.common.domain import ranksets
from rankdbg.common.protocol.drift import CallKind, LastPass, Unreduced
from rankdbg.common.protocol.messages import Place

V = TypeVar("V")

RATES_AGREE = "An all-reduce ran, and the rates agree."
LOCAL_BUFFER = (
    "It was equal before, and nothing broadcasts it. All-reduce what it is updated with, "
    "or register it with persistent=False if each rank is to have its own."
)
_MAX_NAMES = 5
_MAX_SIDES = 4
_CALLS: dict[CallKind, str] = {
    "clip": "gradient clipping",
    "schedule": "a scheduler's step",
    "load-optimizer": "the optimizer's load_state_dict",
    "load-model": "a module's load_state_dict",
    "add-group": "add_param_group",
}


def drift(odd: Collection[int], others: Collection[int], names: list[str], step: int) -> str:
    whom, where = who(others) if others else "each other", listed(names, _MAX_NAMES)
    return f"{subject(odd, 'differs', 'differ')} from {whom} in {where}, first seen after step {step}."


def steps_left(first: int, last: int) -> str:
    return f"It began in one of the steps {first} to {last}, which sampling does not tell apart." * (
        first < last
    )


def overwritten_buffer(name: str, ranks: Collection[int]) -> str:
    return (
        f"{subject(ranks)} each update the buffer {name} in their own way, and DDP then overwrites it with "
        f"that of rank {min(ranks)}. If it is to follow all the data, all-reduce what it is updated with."
    )


def unequal_buffer(name: str, ranks: Collection[int]) -> str:
    return f"The buffer {name} has differed among {who(ranks)} from the start, and nothing broadcasts it."


def uneven_calls(kind: CallKind, ranks_by_count: Mapping[int, Collection[int]], place: Place | None) -> str:
    call = _CALLS[kind] + at(place)
    if len(ranks_by_count) == 2 and 0 in ranks_by_count:
        return f"Only {who(ranks_by_count[max(ranks_by_count)])} ran {call}."
    return f"The calls of {call} differ in number: {_by_side(ranks_by_count)}."


def unreduced_parameters(names: list[str], why: Unreduced, wrapped_at: Place | None) -> str:
    was, its = ("was", "its") if len(names) == 1 else ("were", "their")
    state, fix = {
        "frozen": (f"{was} frozen when DDP was built", "Build DDP again after unfreezing."),
        "added": (f"{was} added after DDP was built", "Add parameters first, or build DDP again."),
        "outside": (
            f"{was} left out of the module that DDP wraps",
            "Put all that is trained in that module.",
        ),
    }[why]
    return (
        f"{listed(names, _MAX_NAMES)} {state}{at(wrapped_at)}, so {its} gradients are never averaged. {fix}"
    )


def no_reduction(ranks: Collection[int], earlier_step: int | None, went_around_ddp: bool) -> str:
    why = ": the model was called through `.module`, around DDP." if went_around_ddp else "."
    step = "that step" if earlier_step is None else f"step {earlier_step}"
    return f"No gradient all-reduce ran in {step} on {who(ranks)}{why}"


def unreduced_backward(ranks: Collection[int], last: LastPass) -> str:
    numbers = [number for number, is_reduced in enumerate(last["reduced"], 1) if is_reduced]
    passes = f"{'pass' if len(numbers) == 1 else 'passes'} {ranksets.spell(numbers)}"
    return (
        f"Of the {len(last['reduced'])} backward passes of step {last['step']} on {who(ranks)}, "
        f"DDP reduced only {passes}, and not the last. What the later ones added was never averaged."
    )


def why_unreduced(last: LastPass) -> str:
    forward, backward = f"forward{at(last['forward'])}", f"backward{at(last['backward'])}"
    rule = "DDP decides in forward whether to reduce"
    flag = "`no_sync`, or `require_backward_grad_sync`"
    return {
        "sync-late": f"{rule}. Syncing ({flag}) was off in the {forward}, and on only by the {backward}. "
        "Switch it before the forward.",
        "sync-off": f"{rule}. Syncing ({flag}) was off in the {forward}, for the {backward}. "
        "Leave it on for the step's last forward.",
        "around-ddp": f"{rule}, and the {forward} went around DDP, for the {backward}. Call the wrapper.",
        None: f"{rule}, and then reduces one pass only. The {backward} was not prepared for. "
        "Sum the losses, or give each backward its own forward.",
    }[last["why"]]


def not_in_the_optimizer(name: str, ranks: Collection[int]) -> str:
    return f"The optimizer of {who(ranks)} does not hold {name}, and the others' does."


def no_state(name: str, ranks: Collection[int], step: int) -> str:
    return f"The optimizer's state differs before step {step}: {who(ranks)} had none for {name}."


def different_counts(name: str, ranks_by_count: Mapping[float | None, Collection[int]]) -> str:
    sides = {f"{count or 0:.0f}": ranks for count, ranks in ranks_by_count.items()}
    return f"The optimizer's state differs. Its count of steps for {name} is {_by_side(sides)}."


def different_state(name: str, keys: list[str], step: int) -> str:
    return f"The optimizer's state differs before step {step}, in {listed(keys, _MAX_NAMES)} of {name}."


def skipped_step(ranks: Collection[int], ranks_by_reductions: Mapping[int, Collection[int]]) -> str:
    return (
        f"{subject(ranks, 'has', 'have')} left out an optimizer step that the others took. "
        f"For the same steps, the gradients' all-reduces number {_by_side(ranks_by_reductions)}."
    )


def rates(values: Sequence[float]) -> str:
    return ", ".join(f"{rate:.8g}" for rate in values)


def different_rates(ranks_by_rates: Mapping[str, Collection[int]], step: int) -> str:
    return f"The learning rates differ in step {step}: {_by_side(ranks_by_rates)}."


def different_hyperparameter(key: str, name: str, ranks_by_value: Mapping[str, Collection[int]]) -> str:
    return f"The optimizer's {key} for {name} differs: {_by_side(ranks_by_value)}."


def different_start(came_later: bool) -> str:
    return f"They differed {'when they were first seen' if came_later else 'before the first step'} already."


def different_gradients(name: str, is_from_backward: bool, around_ddp: Place | None) -> str:
    when = "as backward leaves it" if is_from_backward else "when the optimizer steps"
    around = f" A module of DDP's was called around it{at(around_ddp)}." if around_ddp else ""
    return f"The gradient of {name} differs {when}.{around}"


def changed_gradients(name: str, ranks: Collection[int]) -> str:
    return f"The gradient of {name} was equal after backward. It was changed before the step on {who(ranks)}."


def changed_by_no_optimizer(names: list[str]) -> str:
    return f"The optimizer does not hold {listed(names, _MAX_NAMES)}, so other code has changed it."


def changed_between_steps(step: int) -> str:
    return f"They were equal after step {step - 1}, and were changed before the optimizer's next step."


def unexplained(step: int, began_in_it: bool, has_other_state: bool) -> str:
    agreed = f"In step {step}, the gradients and the hyperparameters agree"
    if began_in_it:
        return f"{agreed}, as do the weights and the state before it. So the optimizer's own step differs."
    state = (
        "The optimizer's state differs too." if has_other_state else "No state of the optimizer's differs."
    )
    return f"{agreed}, and the weights differed before it. {state}"


def _by_side(sides: Mapping[V, Collection[int]]) -> str:
    return "; ".join([f"{value} on {who(ranks)}" for value, ranks in sides.items()][:_MAX_SIDES])
