"""The same sequences as a padded batch, packed, and in a paged cache. Dead memory holds NaN."""

import math

import torch

import tilefuse


def _junk(like, *shape):
    return torch.full(shape, math.nan if like.is_floating_point() else 99, dtype=like.dtype)


def offsets(sequences):
    return torch.tensor([0, *map(len, sequences)]).cumsum(0)


def lengths(sequences):
    return torch.tensor(list(map(len, sequences)), dtype=torch.int32)


def padded(sequences):
    """From [tokens, heads, ...] to [batch, heads, tokens, ...]."""
    first = sequences[0]
    batch = _junk(first, len(sequences), max(map(len, sequences)) + 1, *first.shape[1:])
    for row, sequence in enumerate(sequences):
        batch[row, : len(sequence)] = sequence
    return batch.transpose(1, 2)


def packed(sequences):
    return torch.cat([*sequences, _junk(sequences[0], 2, *sequences[0].shape[1:])])


def block_table(sequences, page_size):
    counts = [math.ceil(len(sequence) / page_size) for sequence in sequences]
    pages = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0))
    table = torch.full((len(counts), max(counts) + 1), -1)
    for row, part in zip(table, pages.split(counts), strict=True):
        row[: len(part)] = part
    return table


def paged(sequences, table, page_size):
    first = sequences[0]
    cache = _junk(first, int(table.max()) + 2, page_size, *first.shape[1:])
    for row, sequence in zip(table, sequences, strict=True):
        places = torch.arange(len(sequence))
        cache[row[places // page_size], places % page_size] = sequence
    return cache.transpose(1, 2).contiguous()


def attend(form, qs, ks, vs, *, int8=False, key_indices=None, **options):
    """Runs sequences in one form, "dense", "packed" or a page size. Returns each (out, lse)."""
    table = None if form in ("dense", "packed") else block_table(ks, form)
    store = {"dense": padded, "packed": packed}.get(form, lambda parts: paged(parts, table, form))
    if int8:
        (ks, k_scales), (vs, v_scales) = (
            zip(*map(tilefuse.quantize_kv, t), strict=True) for t in (ks, vs)
        )
        options.update(k_scale=store(k_scales), v_scale=store(v_scales))
    options = {"causal": False, "return_lse": True} | options
    if form == "dense":
        if key_indices:
            options["key_indices"] = padded(key_indices).mT
        lens = {"q_lens": lengths(qs), "kv_lens": lengths(ks)}
        results = tilefuse.attention(padded(qs), store(ks), store(vs), **lens, **options)
        out, lse = (result.transpose(1, 2).flatten(0, 1) for result in results)
        starts = torch.arange(len(qs)) * results[0].shape[2]
    else:
        if key_indices:
            options["key_indices"] = packed(key_indices)
        starts = offsets(qs)
        tensors = (packed(qs), store(ks), store(vs))
        if table is None:
            out, lse = tilefuse.attention_varlen(*tensors, starts, offsets(ks).int(), **options)
        else:
            out, lse = tilefuse.paged_attention(
                *tensors, table, lengths(ks), cu_seqlens_q=starts, **options
            )
    rows = [start + torch.arange(len(q)) for start, q in zip(starts, qs, strict=False)]
    is_padding = ~torch.isin(torch.arange(len(out)), torch.cat(rows))
    assert not out[is_padding].any()
    assert (lse[is_padding] == -math.inf).all()
    return [(out[part], lse[part]) for part in rows]


def as_batch(sequence):
    """From [tokens, heads, ...] to [1, heads, tokens, ...]."""
    return sequence.transpose(0, 1)[None]
