"""Changes to the graph that torch.compile has captured, before it is lowered to ATen."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.nn import functional

from tilefuse._compat.sdpa import scaled_dot_product_attention
from tilefuse._torch import norms
from tilefuse._torch.activations import activate
from tilefuse._torch.library import needs_gradient

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def fix_numbers(graph: Graph) -> None:
    """`dynamic=True` would make tensors of Python's floats, and patterns need to know an eps."""
    for node in graph.find_nodes(op="call_method", target="item"):
        value = node.meta.get("example_value")
        source = node.args[0].meta.get("grapharg")
        if isinstance(value, torch.SymFloat) and source is not None and source.pass_arg_as_tensor:
            node.replace_all_uses_with(guard_scalar(value))
            graph.erase_node(node)


def _are_plain(*tensors: Any) -> bool:
    return all(
        tensor is None
        or (
            tensor.device.type == "cpu"
            and tensor.layout == torch.strided
            and not tensor.is_nested
            and tensor.dtype in _FLOATS
        )
        for tensor in tensors
    )


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    is_ours = needs_gradient(query, key, value) or dropout_p > 0
    is_ours = is_ours and _are_plain(query, key, value) and query.ndim == key.ndim == 4
    is_ours = is_ours and not (is_causal and attn_mask is not None)
    attend = scaled_dot_product_attention if is_ours else functional.scaled_dot_product_attention
    return attend(query, key, value, attn_mask, dropout_p, is_causal, **options)


def _layer_norm(
    input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    is_ours = weight is not None and weight.ndim == 1 and weight.dtype == input.dtype
    if is_ours and needs_gradient(input, weight, bias) and _are_plain(input, weight, bias):
        return norms.layer_norm(input, weight, bias, eps)
    return functional.layer_norm(input, normalized_shape, weight, bias, eps)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if (
        training
        and 0 < p < 1
        and not inplace
        and _are_plain(input)
        and input.is_contiguous()
        and input.ndim > 0
    ):
        return activate(input, None, dropout_p=p)
    return functional.dropout(input, p, training, inplace)


_WITH_OUR_GRADIENTS = {
    functional.scaled_dot_product_attention: _attention,
    functional.layer_norm: _layer_norm,
    functional.dropout: _dropout,
}


def use_our_gradients(graph: Graph) -> None:
    """PyTorch's forms of these keep results for their gradients that no native operator gives."""
    for node in graph.nodes:
        if node.op == "call_function" and node.target in _WITH_OUR_GRADIENTS:
            node.target = _WITH_OUR_GRADIENTS[node.target]
