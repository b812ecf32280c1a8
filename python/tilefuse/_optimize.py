"""`optimize` and its report. PyTorch is imported only when they are called."""

import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tilefuse._extras import needs_extra
from tilefuse._weights import DEFAULT_GROUP_SIZE, SCHEMES, group_size_for

Model = TypeVar("Model")


class FallbackWarning(UserWarning):
    """Part of an optimized model ran in stock PyTorch. The message says why."""


@dataclass(frozen=True)
class Report:
    """Both tables go by the names of `model.named_modules()`."""

    replaced: dict[str, str]
    """What runs in each module's place."""
    left: dict[str, str]
    """Why each of these stays with PyTorch."""

    def __str__(self) -> str:
        lines = [f"tilefuse: replaced {len(self.replaced)} modules and left {len(self.left)}"]
        for verb, table in (("replaced", self.replaced), ("left", self.left)):
            alike = Counter((re.sub(r"\b\d+\b", "*", name), text) for name, text in table.items())
            for (name, text), count in alike.items():
                times = f" (x{count})" if count > 1 else ""
                lines.append(f"  {verb:8} {name or 'the model'}{times}: {text}")
        return "\n".join(lines)


def check_module(op: str, model: object) -> None:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        raise TypeError(f"{op}: model is a {type(model).__name__}; expected a torch.nn.Module")


def check_scheme(op: str, scheme: object) -> None:
    if scheme is not None and scheme not in SCHEMES:
        raise ValueError(f"{op}: quantize is {scheme!r}; expected None, {', '.join(SCHEMES)}")


def optimize(
    model: Model,
    *,
    quantize: str | None = None,
    group_size: int | None = DEFAULT_GROUP_SIZE,
    keep: str | Sequence[str] = (),
    keep_padding: bool = False,
    verbose: bool = True,
) -> Model:
    """Makes a PyTorch model run on tilefuse's kernels, in place, and returns it.

    Each layer that the kernels can do whole becomes one fused call. Elsewhere, attention, experts,
    feed-forward blocks, linear layers and norms are replaced one by one. The `report` is printed to
    standard error unless `verbose` is False.

    Args:
        quantize: "w8a8", "w8a16", "w4a8" or "w4a16", for the weights of linear layers. The output
            head stays as it is under the first two, and takes 8 bits under the others. Without
            it, the parameters stay as and where they are.
        group_size: as in `tilefuse.quantize`.
        keep: names of modules whose weights are not quantized. `*` stands for any text.
        keep_padding: has text encoders compute the padded positions too, as stock code does.
            By default their hidden states are zeros.
    """
    check_module("optimize", model)
    check_scheme("optimize", quantize)
    if not isinstance(keep_padding, bool):
        raise TypeError(f"optimize: keep_padding is {keep_padding!r}; expected True or False")
    is_chosen = group_size != DEFAULT_GROUP_SIZE
    with needs_extra("optimize"):
        from tilefuse._hf.model import replace_modules

    if quantize is not None:
        from tilefuse._hf.quantizing import quantize_modules

        patterns = [keep] if isinstance(keep, str) else keep
        if not isinstance(patterns, list | tuple) or not all(isinstance(p, str) for p in patterns):
            raise TypeError(f"optimize: keep is {keep!r}; expected a name or a list of names")
        group_size = group_size_for("optimize", quantize, group_size)
        quantize_modules(model, quantize, group_size, is_chosen, patterns)
    elif is_chosen or keep:
        name = "keep" if keep else "group_size"
        raise ValueError(f"optimize: {name} was given without quantize; expected both or neither")
    replace_modules(model, keep_padding)
    if verbose:
        print(report(model), file=sys.stderr)
    return model


def restore(model: Model) -> Model:
    """Undoes `optimize`, in place, and returns the model. Quantized weights stay rounded."""
    check_module("restore", model)
    from tilefuse._hf.model import restore_modules

    restore_modules(model)
    return model


def report(model: object) -> Report:
    """What runs on tilefuse in the model as it is now, and what does not and why."""
    check_module("report", model)
    from tilefuse._hf.model import inspect_modules

    return Report(*inspect_modules(model))


def _new_optimized(stock: type) -> Any:
    """Pickles of optimized models name this function, so its name and place never change."""
    from tilefuse._hf.model import replacement_for

    cls: Any = replacement_for(stock) or stock
    return cls.__new__(cls)


def _causal_lm_loss(*args: Any, **kwargs: Any) -> Any:
    """The same for their loss."""
    from tilefuse._hf.loss import causal_lm_loss

    return causal_lm_loss(*args, **kwargs)


def _new_quantized(stock: type) -> Any:
    """The same for quantized modules."""
    from tilefuse._hf.quantized import quantized_class_for

    cls = quantized_class_for(stock)
    return cls.__new__(cls)
