"""Comparing an operator's gradients with those of plain formulas in float64."""

import torch

from support import assert_close, randn


def _as_tuple(results):
    return results if isinstance(results, tuple | list) else (results,)


def gradients_of(function, tensors, d_outs=None):
    """Returns the results, the gradient of each tensor, and the results' gradients."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    results = _as_tuple(function(*leaves))
    if d_outs is None:
        d_outs = [randn(*r.shape, dtype=r.dtype, seed=77 + i) for i, r in enumerate(results)]
    given = [d.to(result.dtype) for d, result in zip(d_outs, results, strict=True)]
    found = torch.autograd.grad(results, leaves, given, materialize_grads=True)
    return [result.detach() for result in results], found, d_outs


def assert_same_gradients(ours, plain, *tensors, limit=None):
    """Within the bound of the least precise tensor, twice over."""
    results, found, d_outs = gradients_of(ours, tensors)
    right, expected, _ = gradients_of(plain, [tensor.double() for tensor in tensors], d_outs)
    coarsest = max((tensor.dtype for tensor in tensors), key=lambda dtype: torch.finfo(dtype).eps)
    limit = limit or {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 8e-3}[coarsest]
    for actual, wanted in zip([*results, *found], [*right, *expected], strict=True):
        assert_close(actual, wanted, limit=limit)
    assert [gradient.dtype for gradient in found] == [tensor.dtype for tensor in tensors]
