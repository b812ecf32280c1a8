"""The expert layer's workload: a router and its experts, as in Qwen3-MoE."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from tilefuse._cli.bench.cases import CHECKED_ROWS, Entry, timed
from tilefuse._cli.bench.workloads import EXPERTS, Workload

TURNS = 16
"""Different tokens for each call, so that one token's experts are out of the cache again."""


@functools.lru_cache(1)
def weights() -> tuple[Any, Any, Any]:
    """The router's, gate_up and down, in bfloat16."""
    count, _, width, hidden = EXPERTS
    torch.manual_seed(0)

    def matrices(*shape: int) -> Any:
        return torch.empty(shape, dtype=torch.bfloat16).uniform_(-1, 1).mul_((3 / shape[-1]) ** 0.5)

    return (
        matrices(count, width),
        matrices(count, 2 * hidden, width),
        matrices(count, width, hidden),
    )


def _right_answer(x: Any, ids: Any) -> Any:
    """With the contender's own choice of experts, since rounding may change a close one."""
    router, gate_up, down = weights()
    rows = []
    for token, chosen in zip(x[-CHECKED_ROWS:].double(), ids[-CHECKED_ROWS:], strict=True):
        logits = router.double() @ token
        if logits[chosen].min() < logits.topk(len(chosen)).values[-1] - 0.05:
            raise ValueError("a contender chose experts that are not the best")
        gate, up = (gate_up[chosen].double() @ token).chunk(2, -1)
        results = (down[chosen].double() @ (functional.silu(gate) * up)[..., None])[..., 0]
        rows.append(logits[chosen].softmax(0) @ results)
    return torch.stack(rows)


def entry(name: str, workload: Workload, dtype: Any, route: Any, run: Callable[..., Any]) -> Entry:
    """`route(x)` gives the weights and the ids, and `run(x, ids, weights)` the result."""
    shape = (TURNS, workload.sizes[0], EXPERTS[2])
    turns = torch.randn(shape, generator=torch.manual_seed(1)).bfloat16().to(dtype)

    def call(x: Any) -> Any:
        shares, ids = route(x)
        return run(x, ids, shares)

    return replace(
        timed(name, call, list(turns)), right=_right_answer(turns[0], route(turns[0])[1])
    )
