"""A run as its trace tells it, put together from the records of all ranks."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from rankdbg.analysis.diff import vectors
from rankdbg.common.protocol import trace
from rankdbg.common.protocol.messages import Place

Key = tuple[str, int, bool, str]  # a tensor's module, call, side and place


def key_of(tensor: trace.Tensor) -> Key:
    return tensor["module"], tensor["call"], tensor["is_output"], tensor["key"]


def module_of(parameter: str) -> str:
    return parameter.rpartition(".")[0]


@dataclass(eq=False)
class Pass:
    batch: trace.Batch
    number: int  # among its rank's in this step
    unread: list[trace.Fingerprints] = field(default_factory=list)
    tensors: dict[Key, trace.Tensor] = field(default_factory=dict)  # in the order of the calls
    values: array[float] = field(default_factory=lambda: array("f"))

    def __post_init__(self) -> None:
        self.rank = self.batch["rank"]
        self.kept = list(map(int, vectors.decode(self.batch["kept"])))
        self._width = len(self.kept) * trace.PER_ROW + 1

    def fingerprint(self, tensor: trace.Tensor) -> vectors.Vector:
        return self.values[tensor["slot"] * self._width : (tensor["slot"] + 1) * self._width]


@dataclass
class Step:
    number: int
    starts: list[trace.Start] = field(default_factory=list)
    passes: list[Pass] = field(default_factory=list)
    gradients: dict[int, trace.Gradients] = field(default_factory=dict)  # by rank
    updates: dict[int, trace.Update] = field(default_factory=dict)
    latest: dict[int, Pass] = field(default_factory=dict)


class Run:
    def __init__(
        self,
        name: str,
        stored: Iterable[int] = (),
        read: Callable[[int], Iterable[trace.Record]] | None = None,
    ) -> None:
        """`read` gives the records of one of the `stored` steps. A live run's are added as they come."""
        self.name = name
        self.size = 0
        self.facts: dict[str, dict[str, str]] = defaultdict(dict)
        self.is_deterministic = True
        self.numbers = set(stored)
        self.is_stored = read is not None
        self._read = read
        self._prefix = ""
        self._steps: dict[int, Step] = {}
        self._calls: dict[tuple[str, int], trace.ModuleCall] = {}
        self._blocks: dict[str, list[trace.Block]] = {}
        self._tensors: dict[str, list[trace.Tensor]] = {}
        self._indexed: dict[str, dict[Key, trace.Tensor]] = {}

    @property
    def wrappers(self) -> str:
        """Around its model, such as DDP and `torch.compile`."""
        return self.facts["layout"].get("wrappers", "")

    def add(self, record: trace.Record) -> None:
        self.size = record["size"]
        match record["kind"]:
            case "setup":
                self.is_deterministic &= record["is_deterministic"]
                for topic, facts in record["facts"].items():
                    self.facts[topic].update(facts)
            case "blocks":
                self._blocks[record["id"]] = record["blocks"]
            case "tensors":
                self._tensors[record["id"]] = record["tensors"]
            case "calls":
                for call in record["calls"]:
                    self._calls.setdefault((call["module"], call["call"]), call)
            case "start":
                self._step_of(record).starts.append(record)
            case "batch":
                step = self._step_of(record)
                before = step.latest.get(record["rank"])
                step.passes.append(Pass(record, before.number + 1 if before else 0))
                step.latest[record["rank"]] = step.passes[-1]
            case "forward":
                if latest := self._step_of(record).latest.get(record["rank"]):
                    latest.unread.append(record["tensors"])
            case "gradients":
                self._step_of(record).gradients[record["rank"]] = record
            case "update":
                self._step_of(record).updates[record["rank"]] = record

    def _step_of(self, record: trace.Record) -> Step:
        self.numbers.add(number := record["step"])
        return self._steps.setdefault(number, Step(number))

    def step(self, number: int) -> Step:
        if number not in self._steps:
            self._steps[number] = Step(number)
            for record in self._read(number) if self._read else ():
                self.add(record)
        return self._steps[number]

    def forget(self, number: int) -> None:
        self._steps.pop(number, None)

    def strip(self, prefix: str) -> None:
        """For a wrapper of the user's own, which the other run lacks."""
        self._prefix = prefix

    def renamed(self, name: str) -> str:
        if not self._prefix or name.startswith(self._prefix) or f"{name}." == self._prefix:
            return name[len(self._prefix) :]
        return f"the wrapper's {name}" if name else "the wrapper"

    def call(self, module: str, number: int = 0) -> trace.ModuleCall | None:
        names = [
            f"{self._prefix}{module}".rstrip("."),
            module.removeprefix("the wrapper").removeprefix("'s "),
        ]
        return next(filter(None, (self._calls.get((name, number)) for name in names)), None)

    def called_at(self, parameter: str) -> Place | None:
        """Where the module that holds it is first called."""
        call = self.call(module_of(parameter))
        return call["called_at"] if call else None

    def blocks(self, table: str) -> list[trace.Block]:
        return self._blocks[table]

    def read(self, each: Pass) -> None:
        """Takes in what has come of that pass."""
        for part in each.unread:
            each.tensors.update(self._index(part["table"]))
            each.values += vectors.decode(part["numbers"], "f")
        each.unread.clear()

    def _index(self, table: str) -> dict[Key, trace.Tensor]:
        if table not in self._indexed:
            tensors = self._tensors[table]
            for tensor in tensors if self._prefix else ():
                tensor["module"] = self.renamed(tensor["module"])
                tensor["caller"] = None if tensor["caller"] is None else self.renamed(tensor["caller"])
            self._indexed[table] = {key_of(tensor): tensor for tensor in tensors}
        return self._indexed[table]
