"""What a run was set up with, in so far as that can change its numbers. No secret is kept."""

from __future__ import annotations

import contextlib
import math
import os
import re
import sys
from typing import Any, Iterator, Mapping

from rankdbg.common.formats import redaction
from rankdbg.common.protocol import trace
from rankdbg.job.integrations.torch.raw import dtype_name, dtype_of
from rankdbg.job.integrations.torch.trace.models import Models
from rankdbg.job.runtime.frames import is_user

_PACKAGES = (
    "torch", "numpy", "triton", "transformers", "accelerate", "peft", "trl", "diffusers", "deepspeed",
    "lightning", "pytorch_lightning", "flash_attn", "transformer_engine", "bitsandbytes",
)  # fmt: skip
_VARIABLES = re.compile(
    r"(NCCL_(ALGO|PROTO|NVLS)|CUBLAS_|CUDNN_|NVIDIA_TF32|NVTE_|MKL_|ATEN_|ONEDNN_|PYTORCH_|TORCH_(?!NCCL)"
    r"|TORCHDYNAMO_|TORCHINDUCTOR_(?!CACHE_DIR)|ACCELERATE_|FSDP_|PYTHONHASHSEED|PL_GLOBAL_SEED)"
)
_NO_SETTINGS = (
    "params", "param_names", "call_super_init", "dump_patches", "gradient_checkpointing", "inplace",
)  # fmt: skip
_OF_ACCELERATE = {"bf16": "bfloat16", "fp16": "float16"}
_OF_PRODUCTS = {"high": "tf32", "medium": "bfloat16"}
_MAX_FILES, _MAX_SETTINGS = 2000, 32


def facts(models: Models, rank: int, size: int) -> dict[str, dict[str, str]]:
    torch = sys.modules["torch"]
    seeds = {"seed": {f"of rank {rank}": str(torch.initial_seed())}}
    if rank:
        return seeds
    tensors = [each.tensor for each in models.parameters.values()]
    versions = {name: vars(sys.modules[name]).get("__version__") for name in _PACKAGES if name in sys.modules}
    return {
        "layout": {"ranks": str(size), "wrappers": ", ".join(sorted(models.wrappers)) or "none"},
        "version": {"Python": sys.version.split()[0], **{name: str(each) for name, each in versions.items()}},
        "argument": _arguments(redaction.without_secrets(sys.argv[1:])),
        "dtype": {
            "of the weights": ", ".join(sorted(set(map(dtype_of, tensors)))),
            "of mixed precision": ", ".join(hidden_dtypes(models)) or "none",
        },
        "hardware": _hardware(tensors[0].device),
        "variable": {
            name: redaction.HIDDEN if redaction.is_secret(name, value) else value
            for name, value in os.environ.items()
            if _VARIABLES.match(name)
        },
        "source": dict(_sources()),
        **seeds,
    }


def is_deterministic(models: Models) -> bool:
    """On a GPU, atomic additions come in another order each time, unless the job forbids them."""
    torch = sys.modules["torch"]
    if all(each.tensor.device.type == "cpu" for each in models.parameters.values()):
        return True
    is_strict = (
        not torch.is_deterministic_algorithms_warn_only_enabled() and not torch.backends.cudnn.benchmark
    )
    return bool(torch.are_deterministic_algorithms_enabled() and is_strict)


def hidden_dtypes(models: Models) -> list[str]:
    """Those that the job may compute in, though no tensor that we see has them."""
    torch = sys.modules["torch"]
    dtypes = [_OF_ACCELERATE.get(os.environ.get("ACCELERATE_MIXED_PRECISION", ""))]
    with contextlib.suppress(RuntimeError):  # raised once the job has used torch's newer switches
        dtypes.append(_OF_PRODUCTS.get(torch.get_float32_matmul_precision()))
    for device in (
        filter(torch.is_autocast_enabled, ("cpu", "cuda")) if hasattr(torch, "get_autocast_dtype") else ()
    ):
        dtypes.append(dtype_name(torch.get_autocast_dtype(device)))
    if torch.cuda.is_initialized():
        has_convolutions = any(
            isinstance(each, torch.nn.modules.conv._ConvNd) for each in models.modules.values()
        )
        if has_convolutions or getattr(torch.backends.cuda.matmul, "fp32_precision", "") == "tf32":
            dtypes.append("tf32")
    return list(filter(None, dtypes))


def settings_in(attributes: Mapping[str, Any]) -> trace.Settings:
    """The numbers and single words among a module's attributes, or in a group of an optimizer."""
    settings: trace.Settings = {}
    for name, value in attributes.items():
        if name.startswith("_") or name in _NO_SETTINGS or len(settings) == _MAX_SETTINGS:
            continue
        if isinstance(value, sys.modules["torch"].Tensor) and name == "lr" and value.is_cpu:
            value = value.item()
        if isinstance(value, (float, int)) and not isinstance(value, bool) and math.isfinite(value):
            settings[name] = float(value)
        elif (
            type(value) in (tuple, list)
            and len(value) <= 4
            and all(type(each) in (int, float) for each in value)
        ):
            settings[name] = str(tuple(value))
        elif type(value) is bool or (type(value) is str and re.fullmatch(r"[a-z_]{1,20}", value)):
            settings[name] = redaction.HIDDEN if redaction.is_secret(name, str(value)) else str(value)
    return settings


def _hardware(device: Any) -> dict[str, str]:
    torch = sys.modules["torch"]
    if device.type == "cuda":
        return {"device": torch.cuda.get_device_name(device)}
    kind = getattr(getattr(torch.backends, "cpu", None), "get_cpu_capability", str)()
    return {"device": f"{device.type} {kind}", "threads": str(torch.get_num_threads())}


def _arguments(words: list[str]) -> dict[str, str]:
    """By option, so that their order does not count."""
    found: dict[str, list[str]] = {}
    option = "without an option"
    for word in (redaction.scrub(each, os.environ) for each in words):
        if re.match(r"--?[a-zA-Z]|[+\w.]+=", word):
            option, equals, value = word.partition("=")
            found[option] = [value] if equals else []
        else:
            found.setdefault(option, []).append(word)
    return {
        name: " ".join(values) or "given"
        for name, values in found.items()
        if "local_rank" not in name.replace("-", "_")
    }


def _sources() -> Iterator[tuple[str, str]]:
    """By their modules' names, which are the same in another checkout."""
    files = {
        name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())
    }
    ours = [
        (name, file)
        for name, file in files.items()
        if type(file) is str and file.endswith(".py") and is_user(file)
    ]
    for name, file in ours[:_MAX_FILES]:
        if name != "__mp_main__":
            with contextlib.suppress(OSError), open(file, "rb") as source:
                yield "the script" if name == "__main__" else name, trace.digest(source.read())
