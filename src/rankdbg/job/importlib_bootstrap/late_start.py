"""Starts the agent in a process that is already running. It is run by its path, on a thread of its own.

FOLDER has its orders, and takes its answer.
"""

from __future__ import annotations

import json
import os
import sys
import time
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_SECONDS_FOR_THE_MAIN_THREAD = 10


def _start(orders: dict[str, Any]) -> None:
    _have_the_main_thread_import_threading()
    import importlib.machinery
    import importlib.util  # in some versions, it imports `threading`

    loaded = set(sys.modules)
    if "rankdbg" not in loaded:
        spec = importlib.machinery.PathFinder.find_spec("rankdbg", [os.path.dirname(_PACKAGE)])
        assert spec is not None and spec.loader is not None
        sys.modules["rankdbg"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["rankdbg"])
    elif not os.path.samefile(sys.modules["rankdbg"].__path__[0], _PACKAGE):
        raise RuntimeError(f"it has loaded another rankdbg, from {sys.modules['rankdbg'].__path__[0]}.")
    if "rankdbg.job.agent.boot" not in loaded:
        importlib.import_module("rankdbg.job.importlib_bootstrap").load_agent(loaded, [])
    importlib.import_module("rankdbg.job.agent.late").start(**orders)


def _have_the_main_thread_import_threading() -> None:
    """That module takes whichever thread imports it for the main one."""
    if "threading" not in sys.modules:
        import ctypes

        api, source = ctypes.pythonapi, ctypes.c_char_p(b"__import__('threading')")
        api.Py_IncRef(ctypes.py_object(source))  # the call may come at any later time
        api.Py_AddPendingCall(api.PyRun_SimpleString, source)
        deadline = time.monotonic() + _SECONDS_FOR_THE_MAIN_THREAD
        while not hasattr(sys.modules.get("threading"), "_main_thread"):
            if time.monotonic() > deadline:
                raise RuntimeError("it has not imported `threading`, and its main thread runs no Python.")
            time.sleep(0.01)
        vars(sys.modules["threading"].main_thread())["_native_id"] = os.getpid()  # 3.14's ctypes imports it


def _main(folder: str) -> None:
    try:
        with open(os.path.join(folder, "orders")) as file:
            orders = json.load(file)
        try:
            _start(orders)
            outcome = {"error": ""}
        except Exception as error:
            outcome = {"error": str(error) or repr(error)}
        answer = os.path.join(folder, str(os.getpid()))
        with open(f"{answer}.part", "w") as file:
            json.dump(outcome, file)
        os.rename(f"{answer}.part", answer)
    except OSError:
        pass  # whoever has sent us has given up


if "FOLDER" in globals():
    _main(globals()["FOLDER"])
