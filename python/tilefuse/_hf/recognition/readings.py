"""What each module was found to be, for as long as nothing in it has changed."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from transformers import PreTrainedConfig
from transformers.utils import output_capturing

from tilefuse import _native
from tilefuse._hf.quantized import Slot
from tilefuse._hf.recognition.tracer import Tracer
from tilefuse._hf.replacement import UnsupportedError

Recipe = TypeVar("Recipe")

_OPENED = (nn.Module, PreTrainedConfig, Slot)
_CLOSED = (Tensor, _native.Weight)
_READ = {"training", "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"}
# A dynamic rotary embedding notes its length as it runs.
_IGNORED = frozenset(vars(nn.Module()).keys() - _READ | {"max_seq_len_cached", "generation_config"})

_ONLY_IN_EVAL = (
    UnsupportedError,
    "dropout or noise is on where no kernel has it; for inference call model.eval()",
)


class _Reading(NamedTuple):
    outline: _native.Outline
    question: tuple[Any, Any]
    """The reader and the type."""
    recipe: Any
    error: tuple[type[UnsupportedError], str] | None
    recorded: set[str]


_READINGS: weakref.WeakKeyDictionary[Any, _Reading] = weakref.WeakKeyDictionary()


def outputs_being_recorded() -> Any:
    collector = getattr(output_capturing, "_active_collector", None)
    return (collector and collector.get()) or ()


def _read_afresh(
    module: Any, reader: Callable[[Tracer, Any], Any], dtype: Any, as_in_eval: bool = False
) -> _Reading:
    outline = _native.Outline(module, _OPENED, _CLOSED, _IGNORED)
    tracer = Tracer(outline.members(module) or [], dtype, as_in_eval=as_in_eval)
    try:
        return _Reading(outline, (reader, dtype), reader(tracer, module), None, tracer.recorded)
    except UnsupportedError as caught:
        error = (type(caught), str(caught))
    finally:
        tracer.close()
    if not as_in_eval and any(part.training for part in module.modules()):
        # A module that fits after `eval()` is worth replacing now.
        error = _read_afresh(module, reader, dtype, True).error or _ONLY_IN_EVAL
    return _Reading(outline, (reader, dtype), None, error, set())


def first_weight(module: Any) -> Any:
    """It tells the type and the device of the activations. None if there is none."""
    for tensor in (*module._parameters.values(), *module._buffers.values()):
        if tensor is not None and tensor.is_floating_point():
            return tensor
    found = (first_weight(part) for part in module._modules.values() if part is not None)
    return next((tensor for tensor in found if tensor is not None), None)


def dtype_of(module: Any) -> Any:
    return getattr(first_weight(module), "dtype", torch.float32)


def read(
    module: Any, reader: Callable[[Tracer, Any], Recipe], dtype: Any
) -> tuple[Recipe, list[Any]]:
    """The recipe for inputs of this type, and the members it names. Raises UnsupportedError."""
    has_hooks = torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks
    if has_hooks and module._modules:
        raise UnsupportedError("a global module hook is registered")
    reading = _READINGS.get(module)
    is_answer = reading and reading.question == (reader, dtype)
    members = reading.outline.members(module) if reading and is_answer else None
    if reading is None or members is None:
        reading = _READINGS[module] = _read_afresh(module, reader, dtype)
        members = reading.outline.members(module) or []
    if reading.error:
        raise reading.error[0](reading.error[1])
    if reading.recorded and (wanted := reading.recorded.intersection(outputs_being_recorded())):
        raise UnsupportedError(f"{min(wanted)} are asked for")
    return reading.recipe, members
