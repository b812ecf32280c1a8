"""The pattern of self-attention, from its input to its output product."""

from typing import Any, NamedTuple

from tilefuse._hf.recognition.blocks import take_affine, take_norm
from tilefuse._hf.recognition.nodes import (
    BATCH,
    TOKENS,
    Node,
    either_way,
    rows,
    take_scale,
    unshaped,
)
from tilefuse._hf.recognition.recipes import Affine, Norm, SelfAttention, SublayerNorms
from tilefuse._hf.replacement import UnrecognisedError


class _Heads(NamedTuple):
    affine: Affine
    source: Node
    columns: tuple[int, int, int]
    """Where they start and end in the product, and its width."""
    norm: Norm | None
    scale: float
    rotates: bool


def _times_table(node: Node, name: str) -> Any:
    """What the cosines or the sines multiply."""
    batch, _, tokens, dim = node.shape
    for x, table in either_way(node, "mul"):
        match table:
            case Node("reshape", (Node(op),), shape) if op == name:
                if shape == (batch, 1, tokens, dim) and getattr(x, "shape", ()) == node.shape:
                    return x
    return None


def _take_rotation(node: Node) -> tuple[bool, Node]:
    """x * cos + cat(-second half, first half) * sin"""
    dim = node.shape[-1]
    for straight, crossed in either_way(node, "add"):
        if all(getattr(term, "shape", ()) == node.shape for term in (straight, crossed)):
            x = _times_table(straight, "cos")
            match _times_table(crossed, "sin"):
                case Node(
                    "cat", (Node("neg", (Node("columns", second),)), Node("columns", first))
                ) if (first, second) == ((x, 0, dim / 2), (x, dim / 2, dim)):
                    return True, x
    return False, node


def _read_heads(node: Node) -> _Heads:
    """From [batch, heads, tokens, dim] back to the product."""
    shape = node.shape
    rotates, node = _take_rotation(node)
    norm, node = take_norm(node)
    match node:
        case Node("permute", (inner, (0, 2, 1, 3))) if node.shape == shape:
            norm, inner = (norm, inner) if norm else take_norm(inner)
            scale, flat = (1.0, unshaped(inner)) if norm else take_scale(unshaped(inner))
            is_part = flat.op == "columns"
            product, start, end = flat.args if is_part else (flat, 0, flat.shape[-1])
            found = take_affine(product)
            norm_fits = not norm or (rotates and not norm.centered)
            if found and end - start == shape[1] * shape[3] and norm_fits:
                return _Heads(*found, (start, end, product.shape[-1]), norm, scale, rotates)
    raise UnrecognisedError("it makes its queries, keys or values in a way of its own")


def _projections(q: _Heads, k: _Heads, v: _Heads) -> tuple[Affine, Affine | None, Affine | None]:
    if all(heads.columns[:2] == (0, heads.columns[2]) for heads in (q, k, v)):
        return q.affine, k.affine, v.affine
    starts = (q.columns[0], k.columns[0], v.columns[0], v.columns[2])
    ends = (0, q.columns[1], k.columns[1], v.columns[1])
    if not (q.affine == k.affine == v.affine and starts == ends):
        raise UnrecognisedError("its queries, keys and values are not one after another")
    return q.affine, None, None


def take_attention(node: Node, mask: Node | None) -> tuple[SelfAttention, Node] | None:
    o = take_affine(node)
    if not o or (call := unshaped(o[1])).op != "attention":
        return None
    queries, keys, values, given_mask, settings = call.args
    cache = None
    if (keys.op, values.op) == ("cached keys", "cached values") and keys.args[1] == values.args[1]:
        keys, values, cache = keys.args[0], values.args[0], keys.args[1]
    if given_mask is not mask:
        raise UnrecognisedError("its attention has a mask or bias of its own")
    if not (len(queries.shape) == 4 and keys.shape == values.shape):
        raise UnrecognisedError("its keys and values differ in shape")
    q, k, v = map(_read_heads, (queries, keys, values))
    _, heads, _, dim = queries.shape
    if (
        not rows(q.source) is rows(k.source) is rows(v.source)
        or (k.rotates, v.rotates, v.norm, k.scale, v.scale) != (q.rotates, False, None, 1, 1)
        or not keys.shape[::2] == queries.shape[::2] == (BATCH, TOKENS)
        or o[1].shape[-1] != heads * dim
    ):
        raise UnrecognisedError("its attention is of a kind of its own")
    recipe = SelfAttention(
        SublayerNorms(),
        *_projections(q, k, v),
        o=o[0],
        q_norm=q.norm,
        k_norm=k.norm,
        heads=heads,
        kv_heads=keys.shape[1],
        dim=dim,
        scale=q.scale * settings.scale,
        softcap=settings.softcap,
        causal=settings.causal,
        rotates=q.rotates,
        cache=cache,
        implementation=settings.implementation,
        dropout=settings.dropout,
    )
    return recipe, q.source
