"""The workloads with gradients, as entries for any library's attention or any PyTorch model."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from tilefuse._ceilings import seconds_of
from tilefuse._cli import models
from tilefuse._cli.bench import cases, whole_models
from tilefuse._cli.bench.cases import CHECKED_ROWS, Entry
from tilefuse._cli.bench.workloads import Workload

Attend = Callable[[Any, Any, Any], Any]


def attention_operands(workload: Workload, dtype: Any) -> list[Any]:
    """q, k, v and the result's gradient."""
    tensors = cases.inputs(replace(workload, kind="attention"))
    return [tensor.to(dtype) for tensor in (*tensors, tensors[0].flip(3))]


def differentiate(attend: Attend, q: Any, k: Any, v: Any, d_out: Any) -> tuple[Any, ...]:
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
        out = attend(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, d_out)


def _last_of_each(results: tuple[Any, ...]) -> Any:
    return torch.stack([cases.last_rows(result) for result in results])


def attention_entry(name: str, workload: Workload, dtype: Any, attend: Attend) -> Entry:
    """Under a causal mask, only the last queries bear on the last rows of the gradients."""
    q, k, v, d_out = attention_operands(workload, dtype)
    entry = cases.timed(name, lambda _: differentiate(attend, q, k, v, d_out))
    keep = torch.ones(CHECKED_ROWS, k.shape[2], dtype=torch.bool).tril(k.shape[2] - CHECKED_ROWS)
    plain = functools.partial(torch.nn.functional.scaled_dot_product_attention, attn_mask=keep)
    right = differentiate(plain, cases.last_rows(q), k.double(), v.double(), cases.last_rows(d_out))
    return replace(entry, answer=_last_of_each(entry.answer), right=_last_of_each(right))


def _backpropagate(model: Any, workload: Workload) -> Any:
    """Returns the gradient that has come through every layer."""
    ids = whole_models.token_ids(workload)
    with torch.enable_grad():
        model(ids, labels=ids, use_cache=False).loss.backward()
    return model.model.layers[0].mlp.down_proj.weight.grad


@functools.lru_cache(1)
def _stock_gradient(workload: Workload) -> Any:
    return cases.last_rows(_backpropagate(models.random_llama(torch.float32), workload))


def stepper(model: Any, workload: Workload) -> Callable[[], Any]:
    """A whole step: the loss, its gradients, and the optimizer that `Trainer` takes."""
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5, fused=True)

    def step() -> Any:
        gradient = _backpropagate(model, workload)
        optimizer.step()
        optimizer.zero_grad()
        return gradient

    return step


def step_entry(name: str, model: Any, workload: Workload) -> Entry:
    right, step = _stock_gradient(workload), stepper(model, workload)
    return Entry(name, lambda: seconds_of(step), step(), right=right)
