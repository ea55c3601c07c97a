"""Feeds the rank's history from the training loop. Each hook runs about once a step."""

from __future__ import annotations

import functools
import inspect
import sys
from types import ModuleType
from typing import Any, Protocol
from weakref import WeakSet, ref

from rankdbg.common.protocol.history import BACKWARD, BATCH, END_OF_DATA, FORWARD, ZERO_GRAD
from rankdbg.common.protocol.messages import Place
from rankdbg.common.system import signal_errors
from rankdbg.common.system.faults import faults, guard
from rankdbg.job.collectives.history import history, is_the_ranks_own
from rankdbg.job.collectives.oplog import oplog
from rankdbg.job.integrations.torch import dynamo
from rankdbg.job.integrations.torch.ddp_errors import names_of_indices
from rankdbg.job.integrations.torch.inputs import inputs
from rankdbg.job.integrations.torch.steps import counter
from rankdbg.job.runtime.frames import is_user, place_in
from rankdbg.job.runtime.imports import Callback, when_imported
from rankdbg.job.runtime.patching import Function, wrap

FEATURE = "Keeping the rank's history"


class Timer(Protocol):
    def end_backward(self, has_communicated: bool) -> None: ...

    def load(self, next_batch: Function, iterator: Any) -> Any: ...


timer: Timer | None = None  # while steps are being timed

_ddp_models: WeakSet[Any] = WeakSet()  # those that have run


def install() -> None:
    hooks: dict[str, Callback] = {
        "torch": _follow_torch,
        "torch.nn.parallel.distributed": _follow_ddp,
        "torch.utils.data.dataloader": _follow_loaders,
        "torch.distributed.fsdp._fully_shard._fsdp_state": _follow_fsdp2,
        "torch.distributed.fsdp.fully_sharded_data_parallel": _follow_fsdp1,
        "deepspeed.runtime.engine": _follow_deepspeed,
        "deepspeed.runtime.zero.partitioned_param_coordinator": _follow_zero3,
        "logging": _follow_logging,
    }
    for module, hook in hooks.items():
        when_imported(module, FEATURE, hook)


def mark(what: str, detail: str = "") -> None:
    if not dynamo.is_compiling():
        try:
            history.mark(what, detail)
        except Exception as error:
            faults.report(FEATURE, error)


def _mark_forward() -> None:
    mark(FORWARD, "" if sys.modules["torch"].is_grad_enabled() else "without gradients")


def _note(error: BaseException | None) -> None:
    if error is not None:
        with guard(FEATURE):
            history.raised(error)


def _follow_torch(torch: ModuleType) -> None:
    def zero_grad(original: Function, *args: Any, **kwargs: Any) -> Any:
        mark(ZERO_GRAD)
        return original(*args, **kwargs)

    # Python says nothing of a caught exception unless it is traced, but this one can tell of its own birth.
    def init(error: BaseException, *args: object) -> None:
        RuntimeError.__init__(error, *args)
        _note(error)

    noting = inputs.from_a_loader, inputs.to_the_model, counter.end_backward
    dynamo.never_compile(*(each.__code__ for each in noting))
    wrap(torch.autograd, "_engine_run_backward", _backward, optional=True)
    wrap(torch.optim.Optimizer, "zero_grad", zero_grad)
    if hasattr(torch.optim.Optimizer.zero_grad, "__wrapped__"):
        dynamo.never_trace(torch.optim.Optimizer.zero_grad)  # as torch's own
    if hasattr(torch.cuda, "OutOfMemoryError"):
        torch.cuda.OutOfMemoryError.__init__ = init
        dynamo.never_compile(init.__code__)


class _Backward:
    is_running = False
    complete_calls = 0  # the collectives of the last one, if that left nothing to reduce
    awaited_by: ref[Any] | None = None  # the DDP model of the latest forward, until it has begun to reduce
    has_missed_it = False  # one has run since that forward, and has not reached the model


def _backward(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Not the backward of an activation checkpoint, nor `autograd.grad`."""
    if _Backward.is_running or not kwargs.get("accumulate_grad") or not is_the_ranks_own():
        return original(*args, **kwargs)
    mark(BACKWARD)
    if _Backward.has_missed_it:  # now, since this one may never return
        _Backward.has_missed_it = False
        with guard(FEATURE):
            history.may_reduce_after_all()
    before = oplog.calls
    try:
        _Backward.is_running = True
        result = original(*args, **kwargs)
    except Exception as error:
        _note(error)
        raise
    finally:
        _Backward.is_running = False
    calls = oplog.calls - before
    if not dynamo.is_compiling():
        if (timing := timer) is not None:
            timing.end_backward(has_communicated=calls > 0)
        counter.end_backward()
    if (not calls or calls != _Backward.complete_calls) and _ddp_models:
        with guard(FEATURE):
            unfinished = [each for each in map(_unused_in, list(_ddp_models)) if each is not None]
            names = [name for each in unfinished for name in each]
            history.lacks_gradients(names)
            if not (calls or unfinished):
                _note_a_miss()
                return result
            _Backward.complete_calls = 0 if names else calls
    _Backward.awaited_by = None
    return result


def _note_a_miss() -> None:
    ddp = _Backward.awaited_by and _Backward.awaited_by()
    # The user's hook for communication need not make a call.
    if ddp is None or (getattr(ddp, "_comm_hooks", None) and not _Backward.complete_calls):
        return
    _Backward.has_missed_it = True
    history.reduces_nothing(_function_run_by(ddp))


def _function_run_by(ddp: Any) -> Place | None:
    """Lightning has DDP run `training_step` in place of `forward`."""
    name = "training_step" if vars(ddp.module).get("_trainer") is not None else "forward"
    code = getattr(inspect.unwrap(getattr(type(ddp.module), name, ddp.forward)), "__code__", None)
    if code is None or not is_user(code.co_filename):
        return None
    return place_in(code)


def _unused_in(ddp: Any) -> list[str] | None:
    """None if no reduction is open. The reducer knows, also where an earlier backward has left a `grad`."""
    try:
        ddp.reducer._check_reducer_finalized()
    except RuntimeError as error:
        signal_errors.pass_on(error)
        return list(names_of_indices(str(error), ddp).values())
    return None


def _follow_ddp(module: ModuleType) -> None:
    ddp_class = module.DistributedDataParallel
    run_forward = ddp_class._run_ddp_forward

    def pre_forward(original: Function, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not dynamo.is_compiling():
            _mark_forward()
            inputs.to_the_model(args, kwargs)
            if hasattr(getattr(ddp, "reducer", None), "_check_reducer_finalized"):
                _ddp_models.add(ddp)
                will_reduce = sys.modules["torch"].is_grad_enabled() and ddp.require_backward_grad_sync
                _Backward.awaited_by, _Backward.has_missed_it = ref(ddp) if will_reduce else None, False
        return original(ddp, *args, **kwargs)

    # Not through `wrap`, whose frame would keep torch.compile from all that it calls.
    def run_and_watch(*args: Any, **kwargs: Any) -> Any:
        try:
            return run_forward(*args, **kwargs)
        except Exception as error:
            _note(error)
            raise

    wrap(ddp_class, "_pre_forward", pre_forward, optional=True)
    ddp_class._run_ddp_forward = functools.wraps(run_forward)(run_and_watch)
    when_imported("torch", FEATURE, lambda _: dynamo.compile_only_callees(run_and_watch.__code__))


def _note_fsdps_inputs(given: tuple[Any, ...]) -> None:
    """Both versions are given the module, its arguments and its keywords."""
    if len(given) == 3 and not dynamo.is_compiling():
        inputs.to_the_model(given[1], given[2])


def _follow_fsdp2(module: ModuleType) -> None:
    def pre_forward(original: Function, state: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(getattr(state, "_state_ctx", None), "iter_forward_root", state) is None:
            _mark_forward()
            _note_fsdps_inputs(args)
        return original(state, *args, **kwargs)

    wrap(module.FSDPState, "_root_pre_forward", pre_forward, optional=True)


def _follow_fsdp1(module: ModuleType) -> None:
    def pre_forward(original: Function, state: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(state, "_is_root", False) is not False:  # None before the first forward
            _mark_forward()
            _note_fsdps_inputs(args)
        return original(state, *args, **kwargs)

    wrap(module, "_root_pre_forward", pre_forward, optional=True)


def _follow_deepspeed(module: ModuleType) -> None:
    def prologue(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        if not engine.zero_optimization_partition_weights():
            _mark_forward()
        return original(engine, *args, **kwargs)

    wrap(module.DeepSpeedEngine, "_forward_prologue", prologue, optional=True)


def _follow_zero3(module: ModuleType) -> None:
    """`generate` calls the model and not the engine, and each of its forwards gathers."""

    def reset_step(original: Function, *args: Any, **kwargs: Any) -> Any:
        if sys._getframe(2).f_code.co_name == "_start_of_forward_hook":
            _mark_forward()
        return original(*args, **kwargs)

    wrap(module.PartitionedParameterCoordinator, "reset_step", reset_step, optional=True)


def _follow_loaders(module: ModuleType) -> None:
    def next_batch(original: Function, loader: Any) -> Any:
        timing = None if dynamo.is_compiling() else timer
        try:
            batch = timing.load(original, loader) if timing else original(loader)
        except StopIteration:
            _mark_loader(loader, END_OF_DATA)
            raise
        except Exception as error:
            _note(error)
            raise
        _mark_loader(loader, BATCH)
        if not dynamo.is_compiling():
            inputs.from_a_loader(batch)
        return batch

    wrap(module._BaseDataLoaderIter, "__next__", next_batch)


def _mark_loader(iterator: Any, what: str) -> None:
    mark(what)
    if not dynamo.is_compiling():
        with guard(FEATURE):
            history.count_batches(id(iterator), getattr(iterator, "_num_yielded", 0), what == END_OF_DATA)


def _follow_logging(_module: ModuleType) -> None:
    """Most handlers that skip a batch say so."""

    def make_record(original: Function, *args: Any, **kwargs: Any) -> Any:
        with guard(FEATURE):
            history.look_for_an_exception()
        return original(*args, **kwargs)

    wrap(sys.modules["logging"].Logger, "makeRecord", make_record)
