"""Cross-entropy with no tensor of the logits' size but their gradient."""

import functools
from typing import Any

import torch
from torch import Tensor

from tilefuse._torch.library import define, dense_like, native


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Any:
        losses, lse = cross_entropy(logits, labels)
        ctx.save_for_backward(logits, labels, lse)
        ctx.mark_non_differentiable(lse)
        return losses, lse

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor, _: Any) -> Any:
        logits, labels, lse = ctx.saved_tensors
        return _backward(logits, labels, d_losses, lse), None


def _recorded_backward(logits: Tensor, labels: Tensor, d_losses: Tensor, _: Any) -> Tensor:
    is_label = torch.arange(logits.shape[1], device="cpu") == labels[:, None]
    d_logits = (logits.float().softmax(1) - is_label.float()) * d_losses[:, None]
    return d_logits.where(labels[:, None] >= 0, 0).to(logits.dtype)


cross_entropy = define(
    "cross_entropy(Tensor logits, Tensor labels) -> (Tensor, Tensor)",
    kernel=functools.partial(native, "cross_entropy"),
    shape=lambda logits, labels: tuple(dense_like(labels, torch.float32) for _ in range(2)),
    recorded=_CrossEntropy.apply,
)
_backward = define(
    "cross_entropy_backward(Tensor logits, Tensor labels, Tensor d_losses, Tensor lse) -> Tensor",
    kernel=functools.partial(native, "cross_entropy_backward"),
    shape=lambda logits, *_: dense_like(logits),
    recorded=_recorded_backward,
)
