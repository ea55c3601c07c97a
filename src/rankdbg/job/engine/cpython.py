"""What CPython offers only through its C interface."""

from __future__ import annotations

import ctypes
import sys
from collections import deque
from functools import partial
from itertools import accumulate, chain, compress, repeat, starmap, takewhile
from operator import attrgetter, methodcaller, not_
from threading import get_ident
from typing import Any, Callable, Iterator, List
from weakref import ref

from rankdbg.job.runtime.live_frames import thread_idents, without_collecting
from rankdbg.job.runtime.threads import main_ident, set_trace_here

_POINTER = ctypes.c_void_p
_THREAD_STATE_WORDS = 20  # the trace fields lie within these, from 3.8 to 3.11
_SPARE_CALLS = 16
_REPLACED_KEPT = 512


def _api(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    # A prototype of our own: `ctypes.pythonapi.X.argtypes` is shared with the job.
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


# None as a thread ends. Not `sys._getframe`: if 3.11 collects garbage while it makes a generator, that gives
# the half-built frame an object, which is then freed while the generator still points to it.
_current_frame = _api("PyEval_GetFrame", _POINTER)
_object_at = _api("PyObject_SelfIter", ctypes.py_object, _POINTER)  # it only takes a reference
_new_capsule = _api("PyCapsule_New", ctypes.py_object, _POINTER, _POINTER, _POINTER)
if sys.version_info < (3, 13):
    locals_to_fast = _api("PyFrame_LocalsToFast", None, ctypes.py_object, ctypes.c_int)


def raise_in_thread(ident: int, error: type[BaseException]) -> None:
    """Raise `error` at the thread's next call or loop.

    Never withdraw one by passing NULL: 3.11 then spins for ever in each traced thread.
    """
    _api("PyThreadState_SetAsyncExc", ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(ident, error)


class OnDrop(List[object]):
    """Made from `calling(action)`. It calls the action when the last reference to it goes."""

    def __call__(self, *_event: object) -> None:
        """As a frame's `f_trace`, it does nothing."""


class _Action(partial):  # type: ignore[type-arg]
    __del__ = partial.__call__


def calling(action: Callable[[], object]) -> Iterator[object]:
    """The items of an OnDrop, which are made only as it is, and by C alone.

    It may go at the recursion limit, where nothing could be called. So its items, which go from last to
    first, lower the recursion count, then act, and then raise the count again.
    """
    return chain(_on_drop("Py_EnterRecursiveCall"), map(_Action, [action]), _on_drop("Py_LeaveRecursiveCall"))


def _on_drop(function: str) -> Iterator[object]:
    if sys.version_info < (3, 9):
        return iter(())  # it leaves room by itself, after an overflow
    return starmap(_new_capsule, repeat((1, None, _api(function, None)), _SPARE_CALLS))


def _once_lost(replaceable: tuple[object, ...], action: Callable[[], object]) -> Callable[[], object]:
    """What the end of a thread's trace function sets off, if the thread then has none.

    Python clears the frame's `f_trace` next, and only after that can both be set again. So this leaves the
    action there. It runs no bytecode: were another thread to get the GIL, its `settrace` would fail.
    """
    call = methodcaller("__call__")
    askers = compress([_current_frame], map(not_, map(call, [sys.gettrace])))
    traces = map(attrgetter("f_trace"), map(_object_at, filter(None, map(call, askers))))
    askers = compress([_current_frame], map(replaceable.__contains__, traces))
    frames = map(_object_at, map(call, askers))
    return partial(list, map(setattr, frames, ["f_trace"], map(OnDrop, [calling(action)])))


class AllThreads:
    """`sys.settrace` for every thread, which Python has only since 3.12.

    Python unsets a trace function through which an exception has passed, such as a RecursionError or a
    signal handler's. So each thread gets an object of its own, whose end calls `on_lost`.
    """

    def __init__(self, trace: Callable[..., Any], frames_trace: object, on_lost: Callable[[], None]) -> None:
        self._trace = trace
        self._after_a_loss = partial(_once_lost, (None, frames_trace), on_lost)
        self._wanted = False
        self._given: list[ref[Any]] = []
        self._replaced: deque[object] = deque(maxlen=_REPLACED_KEPT)
        self._trampoline = self._find_trampoline()
        self._pending_call = ctypes.CFUNCTYPE(ctypes.c_int, _POINTER)(lambda _: self.set_here() or 0)

    def set_tracing(self, wanted: bool) -> None:
        self._wanted = wanted
        if sys.version_info >= (3, 9):
            self._set_in_each_thread_state()
        else:
            # 3.8 can reach only the main thread from outside.
            if get_ident() != main_ident():
                _api("Py_AddPendingCall", ctypes.c_int, _POINTER, _POINTER)(self._pending_call, None)
            self.set_here()

    def set_here(self) -> Any:
        set_trace_here(self._new_trace() if self._wanted else None)

    def _new_trace(self) -> Callable[..., Any]:
        trace = partial(self._trace)
        vars(trace)["on_drop"] = OnDrop(calling(self._after_a_loss()))
        self._given[:] = filter(ref.__call__, self._given)  # in one step, so that none is held meanwhile
        self._given.append(ref(trace))
        return trace

    def _find_trampoline(self) -> int:
        """The C function through which CPython calls a trace function. It lies two words before it."""
        previous = sys.gettrace()
        sys.settrace(self._trace)
        try:
            state = _api("PyThreadState_Get", _POINTER)()
            words = list((_POINTER * _THREAD_STATE_WORDS).from_address(state))
        finally:
            sys.settrace(previous)
        return int(words[words.index(id(self._trace)) - 2])

    def _set_in_each_thread_state(self) -> None:
        interpreter = _api("PyInterpreterState_Get", _POINTER)()
        first = _api("PyInterpreterState_ThreadHead", _POINTER, _POINTER)
        following = _api("PyThreadState_Next", _POINTER, _POINTER, _POINTER)  # ignores its second argument
        set_trace = _api("_PyEval_SetTrace", ctypes.c_int, _POINTER, _POINTER, ctypes.py_object)
        trampoline, shared = (self._trampoline, self._trace) if self._wanted else (None, ctypes.py_object())
        own = [None, *(self._new_trace() for _ in thread_idents() if self._wanted)]
        new = set(map(id, own))
        traces = chain(iter(own.pop, None), repeat(shared))

        # A thread that ended between two steps of a Python loop would leave us a freed pointer.
        # This chain of iterators runs no bytecode, so it keeps the GIL from first to last. It holds the old
        # trace functions until it is done, since their end would make this thread seem to have lost its own.
        given = map(ref.__call__, self._given)
        states = takewhile(bool, accumulate(chain(map(first, [interpreter]), repeat(None)), following))
        held = without_collecting(chain(given, map(set_trace, states, repeat(trampoline), traces)))
        self._keep([each for each in held if callable(each) and vars(each) and id(each) not in new])

    def _keep(self, replaced: list[Any]) -> None:
        """Python 3.11 borrows a trace function, and may run a destructor before it makes the call.

        A thread that has lost the GIL in that destructor would call freed memory.
        """
        self._replaced.extend(replaced)
        for trace in replaced:
            vars(trace).clear()  # most of its size, and a sign that it is kept already
