"""What stands for transformers' attention functions and its cache while code is followed."""

import functools
from typing import Any, NamedTuple

from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tilefuse._hf.recognition.nodes import Node, either_way, take_scale, take_softcap
from tilefuse._hf.recognition.rebinding import home_of, is_library
from tilefuse._hf.recognition.recipes import CacheUse
from tilefuse._hf.recognition.symbols import Symbol, node_of, refuse
from tilefuse._hf.replacement import UnrecognisedError, UnsupportedError

IRRELEVANT = frozenset(
    {
        "cache_position",
        "num_items_in_batch",
        "output_hidden_states",
        "position_ids",
        "return_dict",
        "use_cache",
    }
)
"""What reaches a layer or its attention by keyword, and has no bearing on the result."""


class Settings(NamedTuple):
    scale: float
    softcap: float | None
    causal: bool
    implementation: str
    dropout: float


class Cache:
    def update(self, keys: Symbol, values: Symbol, index: int, *_: Any, **more: Any) -> Any:
        use = CacheUse(index, "kwargs" in more)
        return keys.derive("cached keys", use), values.derive("cached values", use)


def _unrepeated(node: Any) -> Any:
    """Keys or values before their heads were repeated for each head of the queries."""
    match node:
        case Node("reshape", (Node("expand", (Node("reshape", (inner,)) as apart,)) as wide,)):
            batch, heads, tokens, dim = inner.shape
            repeats = wide.shape[2]
            if (apart.shape, wide.shape, node.shape) == (
                (batch, heads, 1, tokens, dim),
                (batch, heads, repeats, tokens, dim),
                (batch, heads * repeats, tokens, dim),
            ):
                return inner
    return node


def _read_eager(result: Node, q: Node, k: Node, v: Node, mask: Any) -> tuple[float, float | None]:
    """Each family spells out its own eager attention. Returns the scale and the soft cap."""
    match result:
        case Node("permute", (Node("matmul", (Node("softmax", (scores,)), values)), (0, 2, 1, 3))):
            unmasked = [inner for inner, added in either_way(scores, "add") if added is mask]
            softcap, scaled = take_softcap(unmasked[0] if unmasked else scores)
            match take_scale(scaled):
                case scale, Node("matmul", (queries, Node("permute", (keys, (0, 1, 3, 2))))):
                    found = (queries, _unrepeated(keys), _unrepeated(values))
                    if found == (q, k, v) and bool(unmasked) == (mask is not None):
                        return scale, softcap
    raise UnrecognisedError("its eager attention is of a kind of its own")


def _attend(implementation: str, eager: Any, module: Any, *operands: Any, **options: Any) -> Any:
    q, k, v, mask = operands if len(operands) > 3 else (*operands, options.pop("attention_mask"))
    dropout = float(options.get("dropout") or 0)
    if implementation == "eager":
        result = eager(module, q, k, v, mask, **options)[0]
        scale, softcap = _read_eager(result.node, *map(node_of, (q, k, v, mask)))
    else:
        known = {"dropout", "scaling", "softcap", "is_causal", "sliding_window"} | IRRELEVANT
        for name in options.keys() - known:
            if options[name] is not None and options[name] is not False:
                refuse(f"gives attention {name}")
        scale = q.shape[3] ** -0.5 if options.get("scaling") is None else options["scaling"]
        softcap = options.get("softcap")
    causal = options.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    batch, heads, tokens, _ = q.node.shape
    settings = Settings(float(scale), softcap, bool(causal), implementation, dropout)
    shape = (batch, tokens, heads, v.node.shape[3])
    result = q.derive("attention", k, v, mask, settings, shape=shape)
    return result, result.derive("attention weights")


def is_stock_sdpa(implementation: object) -> bool:
    return implementation == "sdpa" and is_library(home_of(ALL_ATTENTION_FUNCTIONS["sdpa"]))


class Registry:
    def get_interface(self, implementation: str | None, default: Any) -> Any:
        implementation = implementation or "eager"
        if implementation not in ("eager", "paged|eager") and not is_stock_sdpa(implementation):
            raise UnsupportedError(
                f"attn_implementation is {implementation!r}, not transformers' 'sdpa' or 'eager'"
            )
        return functools.partial(_attend, implementation, default)
