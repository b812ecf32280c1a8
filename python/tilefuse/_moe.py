"""Mixture of experts: routing, the fused layer, and its steps one by one."""

from collections.abc import Callable

from tilefuse._dispatch import dispatch
from tilefuse._products import Matrix
from tilefuse._tensor import T, Tensor


def moe_route(
    logits: T,
    top_k: int,
    *,
    normalize: bool = True,
    scoring: str = "softmax",
    scale: float = 1.0,
    correction_bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
) -> tuple[T, T]:
    """`(weights, expert_ids)`, both `[..., top_k]`, for `logits` of shape `[..., experts]`.

    The best expert comes first, and ties go to the lower id. A token with a NaN score gets
    distinct ids in range, and NaN weights.

    Args:
        normalize: divides a token's weights by their sum.
        scoring: "softmax" over all experts, or "sigmoid" of each.
        scale: multiplies the weights, last.
        correction_bias: `[experts]`; added to the scores to choose experts, but not to weights.
        groups, top_groups: the experts form `groups` equal runs, and a token chooses within its
            `top_groups` best. A run is as good as its best score or, with a correction bias, as
            the sum of its best two.
    """
    if (groups is None) != (top_groups is None):
        given, missing = ("top_groups", "groups") if groups is None else ("groups", "top_groups")
        raise ValueError(f"moe_route: {given} was given without {missing}; expected both")
    limits = (1, 1) if groups is None else (groups, top_groups)
    return dispatch("moe_route", logits, top_k, normalize, scoring, scale, correction_bias, *limits)


def moe(
    x: T,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    *,
    activation: str = "silu",
    shared: tuple[Matrix, Matrix] | None = None,
    shared_weights: Tensor | None = None,
    residual: Tensor | None = None,
    out: T | None = None,
) -> T:
    """The weighted sum of `down[e](activation(gate[e](x)) * up[e](x))` over each token's experts.

    Args:
        x: `[..., in]`.
        expert_ids, weights: `[..., top_k]`, as from `moe_route`.
        gate_up: `[experts, 2 * hidden, in]`, the gate first.
        down: `[experts, out, hidden]`.
        shared: `(gate_up, down)` without the first axis, for an expert that every token takes.
            Several are one with their hidden features side by side.
        shared_weights: one for each token; the default is 1.
        residual: added last. `out` may be it, or `x`.
    """
    if shared is None and shared_weights is not None:
        raise ValueError("moe: shared_weights was given without shared; expected both or neither")
    if shared is not None and not (isinstance(shared, tuple | list) and len(shared) == 2):
        raise TypeError(f"moe: shared is a {type(shared).__name__}; expected (gate_up, down)")
    always = shared and (*shared, shared_weights)
    return dispatch("moe", x, expert_ids, weights, gate_up, down, activation, always, residual, out)


def moe_permute(x: T, expert_ids: Tensor, experts: int) -> tuple[T, T, T]:
    """`(rows, offsets, places)`: each token of `x` once for each of its experts.

    `rows` is `[tokens * top_k, in]`, by expert and within one by token. Expert `e` has rows
    `offsets[e]` to `offsets[e + 1]`. `places`, like `expert_ids`, has the row of each choice.
    """
    return dispatch("moe_permute", x, expert_ids, experts)


def grouped_linear(
    x: T,
    weight: Matrix,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    on_group: Callable[[int, T], object] | None = None,
    out: T | None = None,
) -> T:
    """`linear` with `weight[g]` and `bias[g]` for rows `offsets[g]` to `offsets[g + 1]` of `x`.

    Args:
        on_group: called with a group's number and its rows of the result as soon as those are
            final: on this thread, in order, and for empty groups too. Work that it starts, such
            as sending the rows, overlaps with the later groups.
    """
    if on_group is not None and not callable(on_group):
        raise TypeError(
            f"grouped_linear: on_group is a {type(on_group).__name__}; expected a function"
        )
    return dispatch("grouped_linear", x, weight, offsets, bias, activation, on_group, out)


def moe_combine(
    rows: T,
    places: Tensor,
    weights: Tensor,
    *,
    residual: Tensor | None = None,
    out: T | None = None,
) -> T:
    """`(weights[..., None] * rows[places]).sum(-2) + residual`. `out` may be `residual`."""
    return dispatch("moe_combine", rows, places, weights, residual, out)
