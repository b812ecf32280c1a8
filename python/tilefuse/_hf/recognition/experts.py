"""transformers' modules of experts, which say what they compute in a few flags."""

from typing import Any

from transformers.integrations import moe

from tilefuse._hf.recognition.recipes import Affine, FeedForward, SublayerNorms
from tilefuse._hf.recognition.symbols import Symbol, refuse

NAMES = ("gate_up_proj", "down_proj")

_FLAGS = {
    "has_gate": True,
    "is_concatenated": True,
    "has_bias": False,
    "has_post_expert_norm": False,
    "_is_expert_parallel": False,
}


def is_experts(stock: type) -> bool:
    return hasattr(stock, "_apply_gate")


def run(shadow: Any, hidden_states: Symbol, top_k_index: Symbol, top_k_weights: Symbol) -> Symbol:
    for name, plain in _FLAGS.items():
        if getattr(shadow, name, plain) != plain:
            refuse(f"has experts with {name}={not plain}")
    if type(shadow)._apply_gate is not moe._default_apply_gate:
        refuse("gates its experts in a way of its own")
    activated = shadow.act_fn(hidden_states).node
    if activated.op != "activation":
        refuse(f"activates its experts with {type(shadow.act_fn).__name__}")
    up, down = (
        Affine(getattr(shadow, name).node.args[0], None, shadow.is_transposed) for name in NAMES
    )
    recipe = FeedForward(SublayerNorms(), None, up, down, activated.args[1], up_holds_gate=True)
    return hidden_states.derive("experts", top_k_index, top_k_weights, recipe)
