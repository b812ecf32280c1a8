"""What is measured, the least work that each takes, and the figure it must reach."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Workload:
    name: str
    kind: str
    """The name of the contenders' functions for it."""
    sizes: tuple[int, ...] = ()
    dtype: str = "bfloat16"
    flops: float = 0
    bytes: float = 0
    tokens: int = 0
    """Per call, for workloads that are reported as a rate."""
    counted: str = "tokens"
    must_share: float | None = None
    """Of the ceiling."""
    must_multiple: float | None = None
    """Over the best contender whose name starts with `rival`."""
    rival: str = ""
    must_seconds: float | None = None
    must_extra_bytes: int | None = None
    must_ratio: float | None = None
    """At most this times what `rival` names."""
    model: str = ""
    """Or the operator, for a kind that has several."""
    variant: str = ""
    """Its name in `variants` or `fusions`. Its rival is tilefuse itself, by work a second."""
    scheme: str = ""

    @property
    def unit(self) -> str:
        """The multiply-add whose rate is its ceiling."""
        if self.scheme.endswith("a8"):
            return f"int{self.scheme[1]}"
        return "float32" if self.scheme else self.dtype


def _variant(variant: str, name: str, rival: str, multiple: float) -> Workload:
    return Workload(
        f"attention {name}", "variant", must_multiple=multiple, rival=rival, variant=variant
    )


def _linear(rows: int, depth: int, columns: int, share: float) -> Workload:
    return Workload(
        f"linear {depth}x{columns} M{rows}",
        "linear",
        (rows, depth, columns),
        flops=2 * rows * depth * columns,
        bytes=2 * (depth * columns + rows * depth + rows * columns),
        must_share=share,
    )


def _quantized(scheme: str, rows: int, depth: int, columns: int, share: float | None) -> Workload:
    # The codes, and a four-byte header for each row or group of 128.
    weight_bytes = columns * (depth + 4 if scheme == "w8a8" else depth // 2 + 4 * -(-depth // 128))
    return Workload(
        f"{scheme} {depth}x{columns} M{rows}",
        "quantized",
        (rows, depth, columns),
        flops=2 * rows * depth * columns,
        bytes=weight_bytes + 2 * rows * (depth + columns),
        must_share=share,
        must_multiple=None if share else 1.5,
        scheme=scheme,
    )


def _conv(
    name: str, channels: int, outputs: int, size: int, taps: int, stride: int, axes: int
) -> Workload:
    """Over one axis it is Whisper's, with padding and GELU; over two, ViT's, with neither."""
    return Workload(
        f"conv {name}",
        "conv",
        (channels, outputs, size, taps, stride, axes),
        "float32",
        flops=2 * channels * outputs * (taps * size // stride) ** axes,
        must_multiple=1,
    )


def _attention(
    name: str,
    sizes: tuple[int, int, int, int, int, int, bool],
    share: float | None = None,
    multiple: float | None = None,
    rival: str = "",
    extra_bytes: int | None = None,
) -> Workload:
    batch, heads, kv_heads, queries, keys, dim, causal = sizes
    return Workload(
        name,
        "attention",
        sizes,
        flops=4 * batch * heads * queries * keys * dim / (2 if causal else 1),
        bytes=4 * batch * (heads * queries + kv_heads * keys) * dim,
        must_share=share,
        must_multiple=multiple,
        rival=rival,
        must_extra_bytes=extra_bytes,
    )


def _norm(dtype: str) -> Workload:
    name = f"add + rms_norm 2048x4096 {dtype}"
    return Workload(name, "norm", (2048, 4096), dtype, bytes=8 * 2048 * 4096, must_share=0.7)


UNFUSED = "three operators"

# The shape of SmolLM2-135M.
_LAYER_WEIGHTS = 30 * 576 * (960 + 576 + 3 * 1536)
_HEAD_WEIGHTS = 49152 * 576
_MODEL_BYTES = 2 * (_LAYER_WEIGHTS + _HEAD_WEIGHTS)
_CAUSAL = (1, 12, 12, 2048, 2048, 64, True)

_MATRICES = ((4096, 11008), (768, 3072), (576, 1536))
_FUSIONS = (
    "bias + scale + residual + gelu",
    "swiglu",
    "geglu",
    "result in heads",
    "qkv + rope + cache write",
    "ffn",
    "gated ffn",
    "norm + product",
    "concatenation + product + relu",
    "add + dropout + layer_norm",
    "conv + batch norm + relu",
)
_PROMPT = Workload(
    "llama prompt of 512",
    "prompt",
    (1, 512),
    flops=2 * (512 * _LAYER_WEIGHTS + _HEAD_WEIGHTS) + 30 * 2 * 576 * 512 * 512,
    bytes=_MODEL_BYTES,
    tokens=512,
    must_multiple=1.3,
    rival="PyTorch",
)


def _decode(name: str, batch: int, context: int, multiple: float, rival: str) -> Workload:
    steps = 32
    keys = batch * (context + steps // 2)
    return Workload(
        f"llama generate, {name}",
        "decode",
        (batch, context, steps),
        flops=batch * _MODEL_BYTES + 30 * 4 * 576 * keys,
        bytes=_MODEL_BYTES + 30 * 4 * 192 * keys,
        tokens=batch,
        must_multiple=multiple,
        rival=rival,
    )


_DECODE = _decode("context 128", 1, 128, 2.5, "PyTorch")

# 60% of the padded batch is text.
TEXT_LENGTHS = [round(51 + 205 * i / 31) for i in range(32)]
_ENCODER = Workload(
    "minilm, 32 texts of mixed length",
    "encoder",
    dtype="float32",
    flops=sum(6 * (24 * 384**2 * n + 4 * 384 * n * n) for n in TEXT_LENGTHS),
    tokens=len(TEXT_LENGTHS),
    counted="texts",
    must_multiple=2.2,
    rival="PyTorch",
)

EXPERTS = (64, 8, 2048, 768)
"""How many, how many for each token, their width and their hidden width."""


def _experts(tokens: int) -> Workload:
    count, top_k, width, hidden = EXPERTS
    return Workload(
        f"experts, top 8 of 64, 2048x768 M{tokens}",
        "experts",
        (tokens,),
        flops=2 * tokens * width * (3 * top_k * hidden + count),
        bytes=2 * width * (3 * min(tokens * top_k, count) * hidden + count),
        must_share=0.75,
    )


def _converting(scheme: str) -> Workload:
    name = f"memory of llama, optimize{f' to {scheme}' if scheme else ''}"
    return Workload(name, "converting", must_extra_bytes=_MODEL_BYTES // 5, scheme=scheme)


def _in_w4a8(workload: Workload, multiple: float) -> Workload:
    saved = _MODEL_BYTES - (_LAYER_WEIGHTS * 4.25 + _HEAD_WEIGHTS * 9) / 8
    name = workload.name.replace("llama", "llama w4a8")
    return replace(
        workload,
        name=name,
        bytes=workload.bytes - saved,
        must_multiple=multiple,
        rival="llama.cpp",
        scheme="w4a8",
    )


def _with_gradients(forward: Workload) -> Workload:
    """The backward pass has five products to the forward pass's two."""
    name = forward.name.replace("attention", "attention forward + backward")
    return replace(
        forward,
        name=name,
        kind="attention_gradients",
        flops=3.5 * forward.flops,
        bytes=3 * forward.bytes,
    )


_STEP = Workload(
    "llama training step, 512 tokens",
    "training_step",
    (1, 512),
    flops=3 * 512 * _MODEL_BYTES + 3.5 * 30 * 2 * 576 * 512 * 512,
    tokens=512,
    must_multiple=1.25,
    rival="PyTorch",
)


def _step_memory(dtype: str) -> Workload:
    """What counts is the peak beyond stock PyTorch's."""
    name = f"memory of llama, training step in {dtype}"
    return Workload(name, "training_peak", _STEP.sizes, dtype, must_extra_bytes=0)


def _block_flops(tokens: int, width: int, weights: int, causal: bool) -> float:
    return 2 * tokens * weights + 4 * tokens**2 * width / (2 if causal else 1)


_HAND_WRITTEN = {
    "GPT block": _block_flops(512, 768, 12 * 768**2, True),
    "Llama block": _block_flops(512, 576, _LAYER_WEIGHTS // 30, True),
    "ViT": 12 * _block_flops(197, 768, 12 * 768**2, False) + 2 * 768 * (196 * 768 + 1000),
}
_PASSES = Workload("graph passes, 32 layers", "passes", (32,), "float32")

WORKLOADS = (
    *(
        _linear(rows, depth, columns, share)
        for depth, columns in _MATRICES
        for rows, share in ((512, 0.85), (32, 0.75), (8, 0.65), (1, 0.85))
    ),
    *(
        _quantized(scheme, rows, depth, columns, share)
        for depth, columns in _MATRICES
        for scheme, rows, share in (
            ("w8a8", 512, 0.8),
            ("w8a8", 1, 0.85),
            ("w4a8", 512, None),
            ("w4a8", 1, 0.75),
            ("w4a16", 512, 0.8),
        )
    ),
    *(
        Workload(f"fused {name}", "fusion", must_multiple=1, rival="unfused", variant=name)
        for name in _FUSIONS
    ),
    _conv("Whisper-base, first", 80, 512, 3000, 3, 1, 1),
    _conv("Whisper-base, second", 512, 512, 3000, 3, 2, 1),
    _conv("ViT-B/16 patches", 3, 768, 224, 16, 16, 2),
    _attention("attention H12 S2048 D64 causal", _CAUSAL, 0.75),
    _attention("attention H12 S2048 D64 causal, to unfused", _CAUSAL, None, 10, UNFUSED),
    _attention("attention H12 S2048 D64", (1, 12, 12, 2048, 2048, 64, False), 0.75),
    _attention("attention H32/8 S2048 D128 causal", (1, 32, 8, 2048, 2048, 128, True), 0.75),
    _attention("attention B8 H12 S128 D64", (8, 12, 12, 128, 128, 64, False), None, 1.3, "PyTorch"),
    _attention("attention decode B8 H32/8 S4096 D128", (8, 32, 8, 1, 4096, 128, False), None, 2),
    _attention(
        "attention H2 S32768 D64 causal", (1, 2, 2, 32768, 32768, 64, True), extra_bytes=64_000_000
    ),
    _with_gradients(_attention("attention H12 S2048 D64 causal", _CAUSAL, None, 1.4, "PyTorch")),
    _with_gradients(
        _attention(
            "attention H4 S16384 D64 causal",
            (1, 4, 4, 16384, 16384, 64, True),
            extra_bytes=128_000_000,
        )
    ),
    _variant("paged", "decode, pages of 16 from PagedCache", "contiguous", 1 / 1.1),
    _variant("shuffled", "decode, pages of 16 shuffled", "contiguous", 1 / 1.1),
    _variant("int8", "decode, int8 cache of 16k", "16-bit cache", 1.5),
    _variant("sparse", "decode, top 2048 of 32k", "dense", 4),
    _variant("ragged", "ragged batch", "uniform batch", 0.85),
    _variant("window", "window of 512 over 16k", "over 4k", 0.9),
    _variant("alibi_slopes", "D128 with ALiBi", "plain", 1 / 1.15),
    _variant("softcap", "D128 with a soft cap", "plain", 1 / 1.15),
    _variant("sinks", "D128 with sinks", "plain", 1 / 1.15),
    _norm("bfloat16"),
    _norm("float16"),
    *(
        Workload(f"call {op}, tiny tensors", f"tiny_{op}", dtype="float32", must_seconds=3e-6)
        for op in ("rms_norm", "linear", "attention")
    ),
    *(
        Workload(
            f"C call {op}, tiny tensors", "c_call", dtype="float32", must_seconds=1e-6, model=op
        )
        for op in ("rms_norm", "linear", "attention")
    ),
    _PROMPT,
    _DECODE,
    replace(_DECODE, name=f"{_DECODE.name}, to llama.cpp", must_multiple=1, rival="llama.cpp"),
    _decode("context 2048", 1, 2048, 1.2, "llama.cpp"),
    _decode("batch 8, context 512", 8, 512, 3, "PyTorch"),
    _in_w4a8(_PROMPT, 2),
    _in_w4a8(_DECODE, 1),
    _STEP,
    _ENCODER,
    replace(_ENCODER, name=_ENCODER.name.replace("minilm", "minilm w8a8"), scheme="w8a8"),
    _experts(512),
    _experts(1),
    *(
        Workload(
            f"compiled {model}, {dtype}", "compiled", (), dtype, flops, must_multiple=1, model=model
        )
        for model, flops in _HAND_WRITTEN.items()
        for dtype in ("float32", "bfloat16")
    ),
    replace(_PASSES, must_seconds=1),
    replace(
        _PASSES, name=f"{_PASSES.name}, to 4", variant="linear", must_multiple=0.8, rival="4 layers"
    ),
    Workload("graph allocations, 4 layers", "allocations", (4,), must_ratio=0.1, rival="PyTorch's"),
    Workload("graph arena", "arena", must_ratio=1.2, rival="the largest live set"),
    *map(_converting, ("", "w8a8", "w4a8")),
    Workload("memory of llama, 32 steady steps", "steady_steps", (128, 32), must_extra_bytes=0),
    *map(_step_memory, ("float32", "bfloat16")),
)
