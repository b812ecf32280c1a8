"""PyTorch's entries: float32, float32 with oneDNN-packed weights, and the 16-bit type."""

import copy
import functools
import math
import warnings
from dataclasses import replace
from typing import Any

import torch
import torch._inductor.config
from torch.nn import functional
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from tilefuse._cli import models
from tilefuse._cli.bench import compiled as hand_written
from tilefuse._cli.bench import experts as expert_layer
from tilefuse._cli.bench import fusions, training, whole_models
from tilefuse._cli.bench.cases import (
    Entries,
    Entry,
    cold_copies,
    inputs,
    right_with,
    round_to_nearest,
    timed,
    torch_conv,
)
from tilefuse._cli.bench.variants import VARIANTS
from tilefuse._cli.bench.workloads import EXPERTS, UNFUSED, Workload


def _types(workload: Workload) -> list[tuple[str, Any]]:
    return [(f"PyTorch {name}", getattr(torch, name)) for name in ("float32", workload.dtype)]


def _linear(name: str, x: Any, weight: Any, bias: Any) -> Entry:
    weights = [weight.clone() for _ in range(cold_copies(weight.nbytes))]
    return timed(name, lambda w: functional.gelu(functional.linear(x, w, bias)), weights)


def linear(workload: Workload) -> Entries:
    for name, dtype in _types(workload):
        yield _linear(name, *(tensor.to(dtype) for tensor in inputs(workload)))
    if torch.backends.mkldnn.is_available():
        x, weight, bias = (tensor.float() for tensor in inputs(workload))
        ops = torch.ops.mkldnn
        packed = [
            ops._reorder_linear_weight(weight, len(x)) for _ in range(cold_copies(weight.nbytes))
        ]
        yield timed(
            "PyTorch oneDNN",
            lambda w: ops._linear_pointwise(x, w, bias, "gelu", [], "none"),
            packed,
        )


def _eight_bits(workload: Workload) -> Entries:
    x, weight, bias = (tensor.float() for tensor in inputs(workload))
    codes, scales, values = round_to_nearest(weight, 127, weight.shape[1])
    right, copies = right_with(workload, values), range(cold_copies(weight.numel()))
    scales, zeros = scales[:, 0], torch.zeros(len(weight), dtype=torch.int64)
    if "x86" in torch.backends.quantized.supported_engines:
        stored = torch.quantize_per_channel(values, scales.double(), zeros, 0, torch.qint8)
        ops = torch.ops.quantized
        packed = [ops.linear_prepack(stored, bias) for _ in copies]
        entry = timed(
            "PyTorch dynamic int8", lambda w: functional.gelu(ops.linear_dynamic(x, w)), packed
        )
        yield replace(entry, right=right)
    if torch.backends.mkldnn.is_available():
        packed = [torch.ops.onednn.qlinear_prepack(codes.char(), x.shape) for _ in copies]

        def call(w: Any) -> Any:
            low, high = x.aminmax()
            step = max(-float(low), float(high)) / 127
            rounded = torch.quantize_per_tensor(x, step, 128, torch.quint8).int_repr()
            options: Any = (1.0, 0, torch.float32, "gelu", [], "none")
            return torch.ops.onednn.qlinear_pointwise(
                rounded, step, 128, w, scales, zeros, bias, *options
            )

        yield replace(timed("PyTorch oneDNN int8", call, packed), right=right)


def _four_bits(workload: Workload) -> Entry:
    """Its only 4-bit product for x86 leaves the activations alone, and needs whole groups.

    In float32 it is 50 times slower than in bfloat16.
    """
    x, weight, bias = inputs(workload)
    group = math.gcd(weight.shape[1], 128)
    codes, scales, values = round_to_nearest(weight, 7, group)
    table = torch.stack([scales.T, torch.zeros_like(scales.T)], -1).to(x.dtype)
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes + 8, 1)
    copies = [(packed.clone(), table.clone()) for _ in range(cold_copies(packed.nbytes))]

    def call(w: Any) -> Any:
        return functional.gelu(
            torch.ops.aten._weight_int4pack_mm_for_cpu(x, w[0], group, w[1]).add_(bias)
        )

    return replace(timed("PyTorch int4", call, copies), right=right_with(workload, values))


def quantized(workload: Workload) -> Entries:
    if workload.scheme == "w8a8":
        warnings.filterwarnings("ignore", ".*quantize_per_.*")  # They are deprecated.
        yield from _eight_bits(workload)
    else:
        yield _four_bits(workload)


def _fusion(name: str, dtype: Any, case: fusions.Fusion) -> Entry:
    tensors = fusions.tensors(dtype)
    return fusions.entry(name, case, lambda note: case.steps(fusions.TORCH, tensors, note))


def fusion(workload: Workload) -> Entries:
    for name, dtype in _types(workload):
        yield _fusion(name, dtype, fusions.FUSIONS[workload.variant])


def conv(workload: Workload) -> Entries:
    x, weight, bias = inputs(workload)
    yield timed("PyTorch float32", lambda _: torch_conv(workload, x, weight, bias))
    if not torch.backends.mkldnn.is_available():
        return
    *_, stride, axes = workload.sizes
    image, taps = (x, weight) if axes == 2 else (x[:, :, None], weight[:, :, None])
    geometry = ([0, 2 - axes], [stride if axes == 2 else 1, stride], [1, 1], 1)
    ops = torch.ops.mkldnn
    packed = ops._reorder_convolution_weight(taps, *geometry, image.shape)
    ending: Any = ("gelu", [], "none") if axes == 1 else ("none", [], "")
    yield timed(
        "PyTorch oneDNN",
        lambda _: ops._convolution_pointwise(image, packed, bias, *geometry, *ending).squeeze(2),
    )


def key_value_copies(q: Any, k: Any, v: Any) -> list[tuple[Any, Any]]:
    """Decoding reads its cache from memory; a prompt has just written its own."""
    count = cold_copies(k.nbytes + v.nbytes) if q.shape[2] == 1 else 1
    return [(k.clone(), v.clone()) for _ in range(count)]


def _attention(name: str, causal: bool, q: Any, k: Any, v: Any) -> Entry:
    # For one query, heads that share a key head go fastest as rows of one head.
    folded = q.view(*k.shape[:2], -1, q.shape[3]) if q.shape[2] == 1 else q
    grouped = folded.shape[1] != k.shape[1]

    def call(kv: Any) -> Any:
        return functional.scaled_dot_product_attention(
            folded, *kv, is_causal=causal, enable_gqa=grouped
        ).reshape(q.shape)

    return timed(name, call, key_value_copies(q, k, v))


def attention(workload: Workload) -> Entries:
    if workload.rival == UNFUSED:
        q, k, v = (tensor.float() for tensor in inputs(workload))
        mask = torch.full((q.shape[2], k.shape[2]), -math.inf).triu(1)
        scaled = q * q.shape[3] ** -0.5
        yield timed(UNFUSED, lambda _: (scaled @ k.mT).add_(mask).softmax(-1) @ v)
        return
    for name, dtype in _types(workload):
        tensors = (tensor.to(dtype) for tensor in inputs(workload))
        yield _attention(name, bool(workload.sizes[-1]), *tensors)


def attention_gradients(workload: Workload) -> Entries:
    attend = functools.partial(functional.scaled_dot_product_attention, is_causal=True)
    for name, dtype in _types(workload):
        yield training.attention_entry(name, workload, dtype, attend)


def training_step(workload: Workload) -> Entries:
    for name, dtype in _types(workload):
        yield training.step_entry(name, models.random_llama(dtype), workload)


def variant(workload: Workload) -> Entries:
    case = VARIANTS[workload.variant]()
    yield replace(timed("PyTorch", lambda _: case.peer()), right=case.right)


def _norm(name: str, x: Any, residual: Any, weight: Any) -> Entry:
    return timed(name, lambda _: functional.rms_norm(x + residual, weight.shape, weight, 1e-6))


def norm(workload: Workload) -> Entries:
    for name, dtype in _types(workload):
        yield _norm(name, *(tensor.to(dtype) for tensor in inputs(workload)))


def tiny_rms_norm(workload: Workload) -> Entries:
    x, weight = inputs(workload)
    shape = weight.shape
    yield timed("PyTorch float32", lambda _: torch.rms_norm(x, shape, weight, 1e-6))


def tiny_linear(workload: Workload) -> Entries:
    x, weight = inputs(workload)
    yield timed("PyTorch float32", lambda _: functional.linear(x, weight))


def tiny_attention(workload: Workload) -> Entries:
    q, k, v = inputs(workload)
    yield timed("PyTorch float32", lambda _: functional.scaled_dot_product_attention(q, k, v))


def prompt(workload: Workload) -> Entries:
    right = whole_models.read_by_stock(workload)[1]
    for name, dtype in _types(workload):
        yield whole_models.prompt_entry(name, models.random_llama(dtype), workload, right)


def decode(workload: Workload) -> Entries:
    """Reading a long prompt in bfloat16 can take a minute, so both types start from one cache."""
    read, right = whole_models.read_by_stock(workload)
    for name, dtype in _types(workload):
        cache = copy.deepcopy(read)
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys.to(dtype), layer.values.to(dtype)
        yield whole_models.decode_entry(name, models.random_llama(dtype), workload, cache, right)


def encoder(workload: Workload) -> Entries:
    for name, dtype in _types(replace(workload, dtype="bfloat16")):
        yield whole_models.encoder_entry(name, whole_models.random_encoder(dtype))


def _experts(name: str, workload: Workload, implementation: str, weights: list[Any]) -> Entry:
    count, top_k, width, hidden = EXPERTS
    sizes = {"num_experts": count, "num_experts_per_tok": top_k, "moe_intermediate_size": hidden}
    config = Qwen3MoeConfig(
        hidden_size=width, norm_topk_prob=True, experts_implementation=implementation, **sizes
    )
    with torch.device("meta"):
        block = Qwen3MoeSparseMoeBlock(config)
    keys = ("gate.weight", "experts.gate_up_proj", "experts.down_proj")
    block.load_state_dict(dict(zip(keys, weights, strict=True)), assign=True)
    dtype = weights[0].dtype
    return expert_layer.entry(name, workload, dtype, lambda x: block.gate(x)[1:], block.experts)


def experts(workload: Workload) -> Entries:
    for name, dtype in _types(workload):
        weights = [weight.to(dtype) for weight in expert_layer.weights()]
        for implementation in ("eager", "grouped_mm"):
            yield _experts(f"{name}, {implementation}", workload, implementation, weights)


def compiled(workload: Workload) -> Entries:
    """Freezing lets Inductor pack the weights, after which it no longer sees them change."""
    inductor = functools.partial(
        torch.compile, options={"freezing": True, "compile_threads": 1}, dynamic=False
    )
    for name, dtype in dict(_types(workload)).items():
        yield hand_written.entry(name, workload, dtype, lambda model: model)
        with torch._inductor.config.patch(freezing=True):
            yield hand_written.entry(f"{name}, Inductor", workload, dtype, inductor)
