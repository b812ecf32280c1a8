"""Attention as the documentation defines it, on whole score matrices in float64."""

import math

import torch


def reference(
    q,
    k,
    v,
    *,
    causal=False,
    scale=None,
    window=None,
    mask=None,
    alibi_slopes=None,
    softcap=None,
    sinks=None,
    key_indices=None,
    dropout_factors=1,
):
    q, k, v = (tensor.double() for tensor in (q, k, v))
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    queries, keys = scores.shape[2:]
    ahead = torch.arange(keys) - (torch.arange(queries)[:, None] + keys - queries)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.double()[..., None, None] * ahead.abs()
    left, right = (math.inf if reach is None else reach for reach in window or (None, None))
    scores = scores.where((ahead >= -left) & (ahead <= (0 if causal else right)), -math.inf)
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if key_indices is not None:
        picked = (key_indices[..., None] == torch.arange(keys)).any(2)
        scores = scores.where(picked[:, None], -math.inf)
    scores = scores.where(scores != -math.inf, -math.inf)  # An empty row's gradient is then 0.
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = lse.logaddexp(sinks.double()[:, None])
    weights = (scores - lse[..., None]).exp().where(scores != -math.inf, 0)
    return weights * dropout_factors @ v, lse
