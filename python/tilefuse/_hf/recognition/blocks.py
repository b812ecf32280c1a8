"""The patterns of norms, products and feed-forward blocks.

A `take_` function gives what it found at the top of an expression, and the expression below it.
"""

from typing import Any

from tilefuse._hf.recognition.nodes import BATCH, TOKENS, Node, either_way, rows, take_dropout
from tilefuse._hf.recognition.recipes import Affine, FeedForward, Norm, Router, SublayerNorms
from tilefuse._hf.recognition.symbols import node_of, symbol
from tilefuse._hf.recognition.tracer import Tracer
from tilefuse._hf.replacement import UnrecognisedError, slots_of


def _vector(node: Any, width: int) -> int | None:
    is_vector = isinstance(node, Node) and node.op == "parameter" and node.shape == (width,)
    return node.args[0] if is_vector else None


def _take_unit_rms(node: Any) -> tuple[float, Node] | None:
    """x / sqrt(mean(x ** 2) + eps)"""
    for x, factor in either_way(node, "mul"):
        match factor:
            case Node("pow", (Node("add", (Node("mean", (squares,)), float(eps))), -0.5)):
                if (squares.op, squares.args) in (("pow", (x, 2.0)), ("mul", (x, x))):
                    return eps, x
    return None


def take_norm(node: Node) -> tuple[Norm | None, Node]:
    top, width = rows(node), node.shape[-1]
    match top:
        case Node("norm", (x, centered, weight, bias, float(eps))):
            weights, biases = _vector(weight, width), _vector(bias, width)
            if weights is not None and (bias is None) == (biases is None):
                return Norm(centered, weights, biases, eps), x
    for weight, normed in either_way(top, "mul"):
        offset = 0.0
        match weight:
            case Node("add", (inner, float(offset))):
                weight = inner
        weights, found = _vector(weight, width), _take_unit_rms(normed)
        if weights is not None and found:
            return Norm(False, weights, None, found[0], offset), found[1]
    return None, node


def take_affine(node: Any) -> tuple[Affine, Node] | None:
    match rows(node):
        case Node("linear", (x, Node("parameter", (weight,)), bias, transposed)) as product:
            biases = _vector(bias, product.shape[-1])
            if (bias is None) == (biases is None):
                return Affine(weight, biases, transposed), x
    return None


def _take_hidden(node: Node, down: Affine) -> tuple[FeedForward, Node] | None:
    norms = SublayerNorms()
    match node:
        case Node("activation", (inner, name)) if up := take_affine(inner):
            return FeedForward(norms, None, up[0], down, name), up[1]
    width = node.shape[-1]
    for activated, factor in either_way(node, "mul"):
        match activated, factor:
            case (
                Node("activation", (Node("columns", (both, 0, middle)), name)),
                Node("columns", (same, start, end)),
            ) if (same, middle, start, end) == (both, width, width, both.shape[-1]):
                if end == 2 * width and (up := take_affine(both)):
                    return FeedForward(norms, None, up[0], down, name, up_holds_gate=True), up[1]
            case Node("activation", (inner, name)), Node() if factor.shape == inner.shape:
                gate, up = take_affine(inner), take_affine(factor)
                if gate and up and rows(gate[1]) is rows(up[1]):
                    return FeedForward(norms, gate[0], up[0], down, name), up[1]
    return None


def _router_of(ids: Node, weights: Node, x: Node) -> Router | None:
    match ids:
        case Node("places", (Node("top values", (Node("softmax", (logits,)),)) as best,)):
            normalize = False
            match weights:
                case Node("div", (shares, Node("sum", (summed,)))) if shares is summed:
                    normalize, weights = True, shares
            found = take_affine(logits)
            if found and weights is best and rows(found[1]) is rows(x):
                return Router(found[0], best.shape[-1], normalize)
    return None


def take_feed_forward(node: Node) -> tuple[FeedForward, Node] | None:
    match rows(node):
        case Node("experts", (x, ids, weights, recipe)) if router := _router_of(ids, weights, x):
            return recipe._replace(router=router), x
    if not (down := take_affine(node)):
        return None
    dropout, hidden = take_dropout(down[1])
    found = _take_hidden(rows(hidden), down[0])
    return found and (found[0]._replace(dropout=dropout), found[1])


def _take_with_dropout(node: Node) -> tuple[FeedForward, Node] | None:
    dropout, node = take_dropout(node)
    found = take_feed_forward(node)
    return found and (found[0]._replace(norms=SublayerNorms(dropout=dropout)), found[1])


def input_width(module: Any) -> int:
    """Of a module whose first weight takes its input."""
    for part in module.modules():
        if "weight" in part._parameters or "weight" in slots_of(part):
            shape = getattr(part.weight, "shape", None) or (0,)
            return int(getattr(part, "nx", shape[-1]))
    raise UnrecognisedError("it has no weight")


def _read_block(tracer: Tracer, module: Any, take: Any, what: str) -> Any:
    x = symbol("input", (BATCH, TOKENS, input_width(module)), tracer.dtype)
    result = tracer.run(module, x)
    node = node_of(result)
    recipe, source = (isinstance(node, Node) and take(node)) or (None, None)
    if recipe is None or rows(source) is not x.node or node.shape[:-1] != (BATCH, TOKENS):
        raise UnrecognisedError(f"it is not {what}")
    if result.dtype is not tracer.dtype:
        raise UnrecognisedError("its input and its result differ in type")
    return recipe


def read_norm(tracer: Tracer, module: Any) -> Any:
    return _read_block(tracer, module, take_norm, "a norm with a weight, over the last axis")


def read_feed_forward(tracer: Tracer, module: Any) -> Any:
    what = "two or three products around an activation"
    recipe = _read_block(tracer, module, _take_with_dropout, what)
    if recipe.router:
        raise UnrecognisedError(f"it is not {what}")
    return recipe


def read_experts(tracer: Tracer, module: Any) -> Any:
    x = symbol("input", (TOKENS, 1), tracer.dtype)
    return tracer.run(module, x, x, x).node.args[-1]
