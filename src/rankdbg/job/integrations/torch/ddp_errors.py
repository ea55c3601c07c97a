"""Names for what DDP's errors only count. It has no hook: the wrapper is looked for after the error."""

from __future__ import annotations

import gc
import re
import sys
from typing import TYPE_CHECKING, Any

from rankdbg.job.integrations.torch.module_paths import parameters_in
from rankdbg.job.runtime.frames import traceback_of

if TYPE_CHECKING:
    from rankdbg.common.protocol.requests import WrappedModel

_INDICES = re.compile(r"(?:Parameter at index|did not receive grad for rank \d+:)((?: \d+)+)\b(?! with name)")


class DdpReader:
    def names_in(self, error: BaseException, text: str) -> dict[str, str]:
        wrappers = (_wrappers_in(error) or _all_wrappers()) if _INDICES.search(text) else []
        if len(wrappers) != 1:
            return {}  # backward does not say whose gradient it was
        return names_of_indices(text, wrappers[0])

    def model(self) -> WrappedModel | None:
        """The one that is being wrapped. A rank whose check has passed may have finished doing that."""
        wrappers = [each for each in _all_wrappers() if "module" in vars(each).get("_modules", ())]
        wrappers = [each for each in wrappers if "reducer" not in vars(each)] or wrappers
        if len(wrappers) != 1:
            return None
        group = sys.modules["torch.distributed"].get_process_group_ranks(wrappers[0].process_group)
        shapes = {
            name: str(list(each.shape)) if each.requires_grad else "frozen"
            for name, each in _parameters_of(wrappers[0]).items()
        }
        return {"group": hash(tuple(group)), "parameters": shapes}


def names_of_indices(text: str, wrapper: Any) -> dict[str, str]:
    """For those in one of the wrapper's errors."""
    indices = [int(each) for found in _INDICES.findall(text) for each in found.split()]
    names = _reduced_by(wrapper)
    return {str(index): names[index] for index in indices if index < len(names)}


def _wrapper_classes() -> list[type]:
    module = sys.modules.get("torch.nn.parallel.distributed")
    classes = [module.DistributedDataParallel] if module else []
    for kind in classes:
        classes += kind.__subclasses__()
    return classes


def _all_wrappers() -> list[Any]:
    classes = _wrapper_classes()
    return [each for each in gc.get_referrers(*classes) if type(each) in classes]


def _wrappers_in(error: BaseException) -> list[Any]:
    """The innermost one whose method has raised the error."""
    from rankdbg.job.engine import frame_locals

    found = [
        frame_locals.read(link.tb_frame).get("self")
        for link in traceback_of(error)
        if link.tb_frame.f_code.co_filename.endswith("/torch/nn/parallel/distributed.py")
    ]
    return [each for each in found if type(each) in _wrapper_classes()][-1:]


def _parameters_of(wrapper: Any) -> dict[str, Any]:
    """In DDP's order, without those that it was told to ignore."""
    is_kept = set(map(id, vars(wrapper).get("_module_parameters", ())))
    return {name: each for name, each in parameters_in(wrapper.module) if id(each) in is_kept or not is_kept}


def _reduced_by(wrapper: Any) -> list[str]:
    """DDP counts what was trainable when it was built. Nothing if that can no longer be told."""
    parameters = _parameters_of(wrapper)
    trainable = [name for name, each in parameters.items() if each.requires_grad]
    count = wrapper._get_ddp_logging_data().get("num_parameter_tensors")
    return next((names for names in (trainable, list(parameters)) if len(names) == count), [])
