"""What a rank gets by chance or from a store, besides collectives."""

from __future__ import annotations

import os
import sys
import threading
from functools import partial
from types import ModuleType
from typing import Any, Callable

from rankdbg.job.collectives import gate
from rankdbg.job.runtime.imports import when_imported
from rankdbg.job.runtime.patching import Function, wrap

# Given a channel and a way to get the live value, returns the value to use. Values are plain JSON.
Tap = Callable[[str, Callable[[], Any]], Any]

_FEATURE = "Following seeds and stores"
_STORE_READS = (
    "get",
    "add",
    "check",
    "compare_set",
    "multi_get",
    "num_keys",
    "wait",
    "delete_key",
    "queue_pop",
)


def unless_typed(tap: Tap) -> Tap:
    """What the user types at the prompt is not the program's."""
    return lambda channel, live: live() if gate.is_guarded() else tap(channel, live)


def tap_seeds(tap: Tap) -> None:
    """A generator's first state is the program's, even if what the user types has caused the import."""
    tap_call = unless_typed(tap)

    def seed(channel: str, original: Function, *args: Any, **kwargs: Any) -> Any:
        """Also one that the program chooses, since it may come from the clock."""
        given = next(iter((*args, *kwargs.values())), None)
        has_options = len(args) + len(kwargs) > 1 or "version" in kwargs
        if has_options or not (given is None or type(given) in (int, float)):
            return original(*args, **kwargs)
        return original(
            tap_call(channel, lambda: int.from_bytes(os.urandom(4), "big") if given is None else given)
        )

    def on_random(random: Any) -> None:
        version, state, gauss = tap("random state", random.getstate)
        random.setstate((version, tuple(state), gauss))
        wrap(random, "seed", partial(seed, "random.seed"))

    def on_numpy(random: Any) -> None:
        name, state, *rest = random.get_state()
        random.set_state(tuple(tap("numpy state", lambda: [name, state.tolist(), *rest])))
        wrap(random, "seed", partial(seed, "numpy.seed"))
        wrap(
            random.bit_generator,
            "randbits",
            lambda original, bits: tap_call("numpy entropy", lambda: original(bits)),
        )

    def on_torch(torch: Any) -> None:
        generator = torch.default_generator
        state = tap("torch state", lambda: generator.get_state().tolist())
        generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
        if torch.version.cuda:
            torch.cuda._lazy_call(lambda: _tap_cuda(torch, tap))
        wrap(
            torch,
            "seed",
            lambda original: torch.random.manual_seed(tap_call("torch.seed", original)).initial_seed(),
        )
        wrap(torch, "manual_seed", partial(seed, "torch.manual_seed"))

    when_imported("random", _FEATURE, on_random)
    when_imported("numpy.random", _FEATURE, on_numpy)
    when_imported("torch", _FEATURE, on_torch)


def _tap_cuda(torch: Any, tap: Tap) -> None:
    """Nothing says yet which GPU the rank will use. A replay uses the same, or that of its LOCAL_RANK."""

    def restore(generator: Any, seed: int) -> None:
        if seed != generator.initial_seed():
            generator.manual_seed(seed)

    generators = torch.cuda.default_generators
    for generator, seed in zip(
        generators, tap("cuda seeds", lambda: [each.initial_seed() for each in generators])
    ):
        restore(generator, seed)
    own = generators[int(os.environ.get("LOCAL_RANK", 0)) % len(generators)]
    restore(own, tap("cuda state", own.initial_seed))


def tap_stores(tap: Tap) -> None:
    inside = threading.local()

    def tapped(name: str) -> Function:
        def read(original: Function, store: Any, *args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(2).f_code.co_filename
            if getattr(inside, "a_read", False) or caller.endswith(("distributed_c10d.py", "rendezvous.py")):
                return original(store, *args, **kwargs)
            inside.a_read = True
            try:
                key = args[0] if args else next(iter(kwargs.values()), "")
                return _from_json(
                    tap(f"store.{name}({key!r})", lambda: _to_json(original(store, *args, **kwargs)))
                )
            finally:
                inside.a_read = False

        return read

    def on_c10d(_c10d: ModuleType) -> None:
        for name in _STORE_READS:
            wrap(sys.modules["torch"]._C._distributed_c10d.Store, name, tapped(name), optional=True)

    when_imported("torch.distributed.distributed_c10d", _FEATURE, on_c10d)


def _to_json(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_to_json, value))
    return value.decode("latin-1") if isinstance(value, bytes) else value


def _from_json(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_from_json, value))
    return value.encode("latin-1") if isinstance(value, str) else value
