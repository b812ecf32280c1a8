import math
import re

import numpy as np
import pytest
import torch

import tilefuse
from tilefuse import (
    RmsNorm,
    attention,
    conv,
    ffn,
    layer_norm,
    linear,
    qkv,
    quantize,
    rms_norm,
    rope,
)

ones = torch.ones
Q, X, W, G = ones(1, 12, 4, 8), ones(3, 8), ones(6, 8), ones(8)
HEADS = ones(3, 2, 8)
LAYER = torch.nn.Linear(1, 1)

VALUE_ERRORS = {
    "attention: q has 12 heads, which is not a multiple of k's 8": lambda: attention(
        Q, Q[:, :8], Q[:, :8]
    ),
    "attention: q has shape [12, 4, 8]; expected [batch, heads": lambda: attention(Q[0], Q, Q),
    "attention: v has shape [1, 12, 3, 8]; expected [1, 12, 4, 8]": lambda: attention(
        Q, Q, Q[:, :, :3]
    ),
    "attention: mask has shape [5, 4]; expected one that": lambda: attention(
        Q, Q, Q, mask=ones(5, 4)
    ),
    "attention: scale is nan": lambda: attention(Q, Q, Q, scale=math.nan),
    "attention: out overlaps q": lambda: attention(Q, Q + 1, Q + 1, out=Q),
    "attention: q has a dim of 65537; at most 65536": lambda: attention(
        *[ones(1, 1, 1, 65537)] * 3
    ),
    "attention: q_lens[0] is 5; expected 0 to 4": lambda: attention(
        Q, Q, Q, q_lens=torch.tensor([5])
    ),
    "attention: k is int8 and k_scale is missing": lambda: attention(Q, Q.char(), Q.char()),
    "attention: rope_inv_freq was given with int8 k": lambda: attention(
        Q, Q.char(), Q.char(), k_scale=Q[..., 0], v_scale=Q[..., 0], rope_inv_freq=ones(4)
    ),
    "attention: a sequence has 2147483648 tokens; at most 2^30": lambda: attention(
        Q, *[ones(1, 1, 1, 8).expand(1, 1, 2**31, 8)] * 2
    ),
    "attention_varlen: cu_seqlens_k[1] is 4; expected 0 to 3": lambda: tilefuse.attention_varlen(
        HEADS, HEADS, HEADS, torch.tensor([0, 3]), torch.tensor([0, 4])
    ),
    "merge_attention: outs has 2 parts and lses has 1": lambda: tilefuse.merge_attention(
        [X, X], [G]
    ),
    "merge_attention: lses[0] has shape [8]; expected [3]": lambda: tilefuse.merge_attention(
        [X], [G]
    ),
    "select_keys: k has 12 heads; expected 1": lambda: tilefuse.select_keys(Q, Q, 2),
    "select_keys: top_k is -1": lambda: tilefuse.select_keys(Q, Q[:, :1], -1),
    "linear: weight has shape [8, 6]; expected [out, 8]": lambda: linear(X, W.T),
    "linear: bias has shape [8]; expected [6]": lambda: linear(X, W, G),
    "linear: residual has shape [3, 8]; expected [3, 6]": lambda: linear(X, W, residual=X),
    "linear: activation is 'tanh'; expected relu": lambda: linear(X, W, activation="tanh"),
    "linear: weight has 5 outputs; a gated": lambda: linear(X, W[:5], activation="swiglu"),
    "linear: out overlaps x": lambda: linear(X, ones(8, 8), out=X),
    "linear: out has shape [3, 6] and strides [0, 1]": lambda: linear(
        X, W, out=ones(6).expand(3, 6)
    ),
    "linear: x has 9 axes; at most 8": lambda: linear(ones([1] * 9), ones(1, 1)),
    "linear: weight requires grad": lambda: linear(X.numpy(), W.clone().requires_grad_()),
    "linear: x is a lazily negated view": lambda: linear(torch.complex(X, X).conj().imag, W),
    "linear: out is read-only": lambda: linear(X, W, out=np.broadcast_to(np.float32(0), (3, 6))),
    "may hold and span at most 2^40": lambda: linear(ones(1, 8).expand(2**40, 8), W),
    "ffn: down has shape [6, 8]; expected [out, 6]": lambda: ffn(X, W, W),
    "ffn: gate_bias was given without gate": lambda: ffn(X, W, W.T, gate_bias=ones(6)),
    "ffn: gate was given with a gated activation": lambda: ffn(
        X, W, W.T, gate=W, activation="geglu"
    ),
    "pack: weight has shape [8]; expected [out, in]": lambda: tilefuse.pack(G),
    "rms_norm: weight has shape [6]; expected [8]": lambda: rms_norm(X, ones(6)),
    "rms_norm: out partly overlaps x": lambda: rms_norm(X[:2], G, out=X[1:]),
    "layer_norm: eps is -1; expected": lambda: layer_norm(X, G, eps=-1),
    "add_layer_norm: dropout_p is 1.5": lambda: tilefuse.add_layer_norm(X, X, G, dropout_p=1.5),
    "linear: scale has shape [8]; expected [6]": lambda: linear(X, W, scale=G),
    "linear: heads is 4; expected a divisor of the 6 outputs": lambda: linear(X, W, heads=4),
    "linear: norm's weight has shape [6]; expected [8]": lambda: linear(
        X, W, norm=RmsNorm(ones(6))
    ),
    "linear: a later part of x has shape [2, 8]; expected [3, 8]": lambda: linear([X, X[:2]], W),
    "linear: out overlaps norm's weight": lambda: linear(G + 1, ones(8, 8), norm=RmsNorm(G), out=G),
    "quantize: scheme is 'int4'; expected w8a8": lambda: quantize(W, "int4"),
    "quantize: group_size is 48; expected a multiple of 32": lambda: quantize(
        W, "w4a8", group_size=48
    ),
    "quantize: input_scale was given with w8a16": lambda: quantize(W, "w8a16", input_scale=1),
    "quantize: input_scale is 0; expected": lambda: quantize(W, "w8a8", input_scale=0),
    "qkv: weight has 6 outputs; expected a multiple of 4": lambda: qkv(X, W, heads=2, kv_heads=1),
    "qkv: weight has 2 parts": lambda: qkv(X, [W, W], heads=1),
    "qkv: inv_freq was given without positions": lambda: qkv(X, W, heads=1, inv_freq=ones(1)),
    "qkv: positions was given without inv_freq": lambda: qkv(
        X, W, heads=1, positions=torch.arange(3)
    ),
    "conv: weight has shape [3, 2, 8]; expected 1 on its second": lambda: conv(X[:, None], HEADS),
    "conv: groups is 2; expected a divisor of the 2 input and 3 output": lambda: conv(
        HEADS, HEADS, groups=2
    ),
    "conv: stride is [0]; expected one number from 1": lambda: conv(HEADS, HEADS, stride=0),
    "conv: padding is [1, 1]; expected one number from 0": lambda: conv(
        HEADS, HEADS, padding=(1, 1)
    ),
    "conv: padding is 'full'": lambda: conv(HEADS, HEADS, padding="full"),
    "conv: padding is 'same' with a stride of 2": lambda: conv(
        HEADS, HEADS, padding="same", stride=2
    ),
    "conv: x has shape [3, 2, 8]; expected at least 15 along axis 2": lambda: conv(
        HEADS, HEADS, dilation=2
    ),
    "conv: activation is a gated kind": lambda: conv(HEADS, HEADS, activation="swiglu"),
    "optimize: group_size was given without quantize": lambda: tilefuse.optimize(
        LAYER, group_size=32
    ),
    "optimize: keep has 'head'": lambda: tilefuse.optimize(LAYER, quantize="w8a8", keep="head"),
    "add_rms_norm: residual has shape [8]; expected [3, 8]": lambda: tilefuse.add_rms_norm(X, G, G),
    "rope: inv_freq has 5 entries; expected at most 4": lambda: rope(
        HEADS, torch.arange(3), ones(5)
    ),
    "rope: positions has shape [2]; expected [3]": lambda: rope(HEADS, torch.arange(2), ones(4)),
    "optimize: quantize is 'w2'": lambda: tilefuse.optimize(LAYER, quantize="w2"),
}
TYPE_ERRORS = {
    "attention: k is float16; expected float32, like q": lambda: attention(Q, Q.half(), Q),
    "attention: mask is int64; expected bool": lambda: attention(Q, Q, Q, mask=ones(4, 4).long()),
    "attention: causal is 'no'; expected True or False": lambda: attention(Q, Q, Q, causal="no"),
    "attention: window is 512; expected a pair (left, right)": lambda: attention(
        Q, Q, Q, window=512
    ),
    "attention: window has a float; expected a whole number": lambda: attention(
        Q, Q, Q, window=(1.5, 0)
    ),
    "attention: kv_lens is float32; expected int32 or int64": lambda: attention(
        Q, Q, Q, kv_lens=ones(1)
    ),
    "linear: x is float64; expected float32, float16 or bfloat16": lambda: linear(X.double(), W),
    "linear: x is uint8; expected": lambda: linear(X.byte(), W),
    "linear: x is a list; expected a tensor": lambda: linear([1.0], W),
    "linear: weight is a NoneType; expected a tensor": lambda: linear(X, None),
    "linear: x cannot be shared by DLPack": lambda: linear(X.to_sparse(), W),
    "linear: out is float16; expected float32, like x": lambda: linear(X, W, out=ones(3, 6).half()),
    "linear: norm is a torch.nn": lambda: linear(X, W, norm=torch.nn.RMSNorm(8)),
    "linear: a later part of x is float16; expected float32": lambda: linear([X, X.half()], W),
    "quantize: weight is int8; expected float32": lambda: quantize(W.char(), "w8a8"),
    "quantize: scheme is a int": lambda: quantize(W, 4),
    "conv: batch_norm is a tuple": lambda: conv(HEADS, HEADS, batch_norm=(G, G)),
    "rms_norm: eps is a str; expected a number": lambda: rms_norm(X, G, eps="1e-6"),
    "rope: positions is float32; expected int32 or int64": lambda: rope(HEADS, ones(3), ones(4)),
    "optimize: model is a str; expected a torch.nn.Module": lambda: tilefuse.optimize("gpt2"),
}


@pytest.mark.parametrize("message", VALUE_ERRORS)
def test_bad_values(message):
    with pytest.raises(ValueError, match=re.escape(message)):
        VALUE_ERRORS[message]()
    assert all((tensor == 1).all() for tensor in (Q, X, W, G))


@pytest.mark.parametrize("message", TYPE_ERRORS)
def test_bad_types(message):
    with pytest.raises(TypeError, match=re.escape(message)):
        TYPE_ERRORS[message]()


def test_tensors_without_memory_are_refused():
    with pytest.raises((TypeError, ValueError), match="linear: x "):
        linear(X.to("meta"), W)
