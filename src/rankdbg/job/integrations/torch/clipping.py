"""Tells a training's listeners when torch is about to clip gradients."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from types import GeneratorType, ModuleType
from typing import Any

from rankdbg.job.integrations.torch import dynamo
from rankdbg.job.integrations.torch.training import Training
from rankdbg.job.runtime.imports import when_imported
from rankdbg.job.runtime.patching import Function, wrap

_FEATURE = "Watching gradient clipping"


@lru_cache(maxsize=None)
def follow(training: Training) -> None:
    def on_torch(torch: ModuleType) -> None:
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            wrap(torch.nn.utils.clip_grad, name, clip)
            setattr(torch.nn.utils, name, getattr(torch.nn.utils.clip_grad, name))
        wrap(torch.nn.utils, "clip_grads_with_norm_", clip, optional=True)

    def clip(original: Function, *args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else kwargs.get("parameters")
        if isinstance(given, Iterator):  # it can be read only once, and torch warns of an empty generator
            listed = list(given)
            again = (each for each in listed) if isinstance(given, GeneratorType) else listed
            args, kwargs = ((again, *args[1:]), kwargs) if args else (args, {**kwargs, "parameters": again})
            given = listed
        limit = args[1] if args[1:] else kwargs.get("max_norm", kwargs.get("clip_value"))
        if not dynamo.is_compiling():
            training.tell("before_clipping", given, limit)
        return original(*args, **kwargs)

    when_imported("torch", _FEATURE, on_torch)
    when_imported(
        "torch.distributed.fsdp.fully_sharded_data_parallel",
        _FEATURE,
        lambda module: wrap(module.FullyShardedDataParallel, "clip_grad_norm_", clip),
    )
