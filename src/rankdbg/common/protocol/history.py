"""What a rank remembers of its own past. Reports store this, so keys may only be added."""

from typing import Dict, List, Literal, Optional, TypedDict

from rankdbg.common.protocol.messages import Place

# Beside these, an event's `what` is the name of a collective.
FORWARD, BACKWARD, STEP, ZERO_GRAD = "forward", "backward", "step", "zero_grad"
BATCH, END_OF_DATA, FLAG = "batch", "end-of-data", "flag"


class Event(TypedDict):
    """A point of the training loop, or a collective."""

    what: str
    detail: str  # a collective's purpose, a flag's name, or that a forward has no gradients
    group: str  # empty unless it is a collective
    sizes: str
    stack: List[Place]  # the user's frames, innermost first


class _Moment(TypedDict):
    step: int
    calls: int  # the collectives that the rank had issued before


# To an event for the first time; to one that it knew from elsewhere; to a loop's end after fewer
# rounds than before; or to the usual collective with other sizes.
Turn = Literal["new", "known", "sooner", "sizes"]


class Departure(_Moment):
    """The rank has left the pattern of its earlier steps."""

    turn: Turn
    usual: Event
    times: int  # that `usual` had come at this point
    instead: Event


class Raised(_Moment):
    text: str
    stack: List[Place]


class MissingGradients(_Moment):
    """The latest backward gave only some of a DDP model's parameters a gradient."""

    names: List[str]  # the first few
    count: int
    stack: List[Place]  # of that backward


class Unreduced(_Moment):
    """DDP awaited a backward, and the one that came reached none of its parameters."""

    count: int  # of such backwards so far
    stack: List[Place]  # of that backward
    function: Optional[Place]  # the user's, which DDP had run


class Epoch(_Moment):
    """One iteration over a DataLoader. The moment is that of its first batch."""

    stack: List[Place]
    batches: int
    end: Optional[int]  # the count of calls when the loader had no more


class _RareHistory(TypedDict, total=False):
    unreduced: Unreduced  # the latest
    epochs: List[Epoch]  # the latest few, oldest first


class History(_RareHistory):
    forward: int  # of a model under DDP, FSDP or DeepSpeed. Like backward, it counts once it has begun
    backward: int
    step: int
    departures: List[Departure]  # the latest few, oldest first
    caught: List[Raised]  # likewise
    handling: Optional[Raised]  # the rank's thread is in an `except`, a `finally` or an `__exit__` for it
    missing_gradients: Optional[MissingGradients]
    asked_at: Dict[str, List[Place]]  # by purpose: the user's code that asked a library for a later call


def blank_history() -> History:
    return {
        "forward": 0,
        "backward": 0,
        "step": 0,
        "departures": [],
        "caught": [],
        "handling": None,
        "missing_gradients": None,
        "asked_at": {},
    }
