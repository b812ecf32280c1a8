"""ATen's operators, as native ones. A function gets all of an operator's arguments, in order."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

import tilefuse.torch_ops  # noqa: F401
from tilefuse._graph.sizes import DeclinedError, example, shape_of
from tilefuse._graph.writer import Writer, number_of, type_of

aten, ours = torch.ops.aten, torch.ops.tilefuse
Function = Callable[..., Any]

# Each product of a batch is a call of its own; below this many multiply-adds PyTorch's is faster.
_LEAST_BATCHED_WORK = 1 << 18


def _value(operand: Any) -> Any:
    number = number_of(operand)
    return operand if number is None else number


def _elementwise(op: str) -> Function:
    return lambda w, *operands: w.add(op, *map(_value, operands), dtype=w.dtype)


def _scaled(w: Writer, x: Any, factor: Any) -> Any:
    return _value(x) if w.number(factor) == 1 else w.add("mul", _value(x), w.number(factor))


def _sum(op: str) -> Function:
    return lambda w, a, b, alpha: w.add(op, _value(a), _scaled(w, b, alpha), dtype=w.dtype)


def _clamp(w: Writer, x: Node, low: Any, high: Any) -> str:
    limits = (
        -math.inf if low is None else w.number(low),
        math.inf if high is None else w.number(high),
    )
    if not limits[0] <= limits[1]:
        raise DeclinedError("its limits are in the wrong order")
    return w.add("clamp", x, *limits)


def _is_nonzero(w: Writer, x: Node, other: Any) -> str:
    if w.number(other) != 0:
        raise DeclinedError("it compares with another number than 0")
    return w.add("cast", x, dtype="bool")


def _where(w: Writer, condition: Node, a: Any, b: Any) -> str:
    a, b = _value(a), _value(b)
    if isinstance(a, Node) and isinstance(b, Node):
        raise DeclinedError("it chooses between two tensors")
    if isinstance(a, Node):
        return w.add("masked_fill", a, w.add("not", condition), b, dtype=w.dtype)
    return w.add("masked_fill", b, condition, a, dtype=w.dtype)


def _last_axis(x: Node, axes: Any) -> int:
    rank = len(shape_of(x))
    if rank == 0 or [axis % rank for axis in axes or range(rank)] != [rank - 1]:
        raise DeclinedError("it goes along another axis than the last")
    return rank - 1


def _mean(w: Writer, x: Node, axes: Any, *_: Any) -> str:
    return w.add("mean", w.add("cast", x, dtype=w.dtype), axis=_last_axis(x, axes))


def _variance(w: Writer, x: Node, axes: Any, correction: Any, _: Any) -> str:
    found = w.add("variance", x, axis=_last_axis(x, axes))
    correction, width = 1 if correction is None else w.number(correction), shape_of(x)[-1]
    if correction == 0:
        return found
    if not width.is_Integer or width <= correction:
        raise DeclinedError("its correction depends on a length")
    return w.add("mul", found, int(width) / (int(width) - correction))


def _softmax(safe: bool) -> Function:
    return lambda w, x, axis, _: w.add(
        "softmax", w.add("cast", x, dtype=w.dtype), axis=_last_axis(x, [axis]), safe=safe
    )


def _concat(w: Writer, parts: list[Node], axis: int) -> str:
    # PyTorch lets a tensor of shape [0] join any other.
    return w.add("concat", *(p for p in parts if len(shape_of(p)) == len(w.shape)), axis=axis)


def _stack(w: Writer, parts: list[Node], axis: int) -> str:
    shape = list(w.shape)
    shape[axis] = 1
    return w.add("concat", *(w.add("reshape", part, shape=shape) for part in parts), axis=axis)


def _matmul(w: Writer, a: Node, b: Node) -> str:
    if len(w.shape) == 3:
        sizes = (*a.meta["val"].shape[1:], b.meta["val"].shape[2])
        w.is_small = math.prod(map(example, sizes)) < _LEAST_BATCHED_WORK
    return w.add("matmul", a, b)


def _addmm(w: Writer, added: Node, a: Node, b: Node, beta: Any, alpha: Any) -> Any:
    product = _scaled(w, _matmul(w, a, b), alpha)
    return product if w.number(beta) == 0 else w.add("add", product, _scaled(w, added, beta))


def _convolution(w: Writer, x: Node, weight: Node, bias: Any, *rest: Any) -> str:
    stride, padding, dilation, transposed, _, groups = rest
    if transposed or groups != 1:
        raise DeclinedError("it is transposed or has groups")
    if example(w.node.meta["val"].stride(-1)) != 1:
        raise DeclinedError("its channels lie last")
    geometry = {"stride": stride, "padding": padding, "dilation": dilation}
    return w.add("conv", x, weight, bias, shape=w.shape, **geometry)


def _layer_norm(w: Writer, x: Node, weight: Any, bias: Any, eps: Any) -> str:
    return w.add("layer_norm", x, weight, bias, eps=w.number(eps))


def _rms_norm(w: Writer, x: Node, weight: Any, eps: Any) -> str:
    return w.add("rms_norm", x, weight, eps=w.number(eps))


def _native_layer_norm(w: Writer, x: Node, shape: list[Any], *rest: Any) -> str:
    if len(shape) != 1:
        raise DeclinedError("it goes along several axes")
    return _layer_norm(w, x, *rest)


def _batch_norm(
    w: Writer, x: Node, weight: Any, bias: Any, mean: Node, variance: Node, *rest: Any
) -> str:
    return w.add("batch_norm", x, mean, variance, weight, bias, eps=w.number(rest[-1]))


def _dropout(
    w: Writer, x: Node, factor: Any, activation: Any, halves: bool, p: Any, seed: Any
) -> str:
    if factor is not None or activation is not None or halves or seed is None:
        raise DeclinedError("it is tilefuse's already")
    return w.add("dropout", x, w.read(seed, "int64"), p=w.number(p))


def _kept_by(mask: Any) -> Any:
    """The boolean mask that PyTorch has turned into 0 and -inf."""
    is_turned = isinstance(mask, Node) and mask.target is aten.where.self
    return (
        mask.args[0] if is_turned and [*map(number_of, mask.args[1:])] == [0, -math.inf] else mask
    )


def _attention(w: Writer, q: Node, k: Node, v: Node, *rest: Any) -> str:
    dropout_p, causal, mask, scale = rest
    if w.number(dropout_p) != 0:
        raise DeclinedError("it has dropout")
    if causal and shape_of(q)[2] != shape_of(k)[2]:
        raise DeclinedError("it is causal, and may have more or fewer keys than queries")
    scale = None if scale is None else w.number(scale)
    return w.add("attention", q, k, v, _kept_by(mask), causal=causal, scale=scale)


def _converted(w: Writer, x: Node, *_: Any) -> Node:
    """Past its limits PyTorch's int8 wraps round, and the kernel's does not."""
    if w.dtype == "int8" and type_of(x) not in ("int8", "bool"):
        limits = map(number_of, x.args[1:]) if x.target is aten.clamp.default else ()
        if sum(limit is not None and -128 <= limit <= 127 for limit in limits) != 2:
            raise DeclinedError("its values may lie outside int8")
    return x


def _not(w: Writer, x: Node) -> str:
    return w.add("not", x)


OPERATORS: dict[Any, Function] = {
    **dict.fromkeys((aten.add.Tensor, aten.add.Scalar), _sum("add")),
    **dict.fromkeys((aten.sub.Tensor, aten.sub.Scalar), _sum("sub")),
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar), _elementwise("mul")),
    **dict.fromkeys((aten.div.Tensor, aten.div.Scalar), _elementwise("div")),
    **{
        getattr(aten, op).default: _elementwise(op)
        for op in ("neg", "sqrt", "rsqrt", "tanh", "sigmoid", "round", "relu", "silu")
    },
    aten.rsub.Scalar: lambda w, a, b, alpha: _sum("sub")(w, b, a, alpha),
    aten.reciprocal.default: lambda w, x: w.add("div", 1, x),
    aten.pow.Tensor_Scalar: _elementwise("pow"),
    aten.gelu.default: lambda w, x, kind: w.add("gelu" if kind == "none" else "gelu_tanh", x),
    aten.clamp.default: _clamp,
    aten.masked_fill.Scalar: _elementwise("masked_fill"),
    aten.masked_fill.Tensor: _elementwise("masked_fill"),
    aten.where.self: _where,
    aten.ne.Scalar: _is_nonzero,
    aten.eq.Scalar: lambda w, x, other: w.add("not", _is_nonzero(w, x, other)),
    aten.bitwise_not.default: _not,
    aten.logical_not.default: _not,
    aten.clone.default: lambda w, x, _: x,
    aten._to_copy.default: _converted,
    aten.cat.default: _concat,
    aten.stack.default: _stack,
    aten.mean.dim: _mean,
    aten.var.correction: _variance,
    aten._softmax.default: _softmax(False),
    aten._safe_softmax.default: _softmax(True),
    aten.mm.default: _matmul,
    aten.bmm.default: _matmul,
    aten.addmm.default: _addmm,
    aten.convolution.default: _convolution,
    ours.layer_norm.default: _layer_norm,
    ours.rms_norm.default: _rms_norm,
    ours.activation.default: _dropout,
}

FIRST_RESULTS: dict[Any, Function] = {
    aten.native_layer_norm.default: _native_layer_norm,
    aten._native_batch_norm_legit_no_training.default: _batch_norm,
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
}
"""Those whose other results are for a gradient."""
