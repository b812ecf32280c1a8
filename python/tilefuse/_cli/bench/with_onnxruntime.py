"""ONNX Runtime's entries, with float32 activations: it has no 16-bit arithmetic on x86."""

from dataclasses import replace
from typing import Any

import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper

from tilefuse._ceilings import seconds_of
from tilefuse._cli.bench import whole_models
from tilefuse._cli.bench.cases import (
    Entries,
    Entry,
    cold_copies,
    inputs,
    right_with,
    round_to_nearest,
    timed,
)
from tilefuse._cli.bench.workloads import UNFUSED, Workload

NAME = "ONNX Runtime"

# One pool for all sessions: those with the cold copies would otherwise spin against each other.
onnxruntime.set_global_thread_pool_sizes(torch.get_num_threads(), 1)


def _session(nodes: list[Any], feeds: dict[str, Any], constants: dict[str, Any]) -> Any:
    graph = helper.make_graph(
        nodes,
        "bench",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for n, a in feeds.items()
        ],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    options = onnxruntime.SessionOptions()
    options.use_per_session_threads = False
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def _product(workload: Workload, node: Any, weights: dict[str, Any]) -> Entry:
    x, _, bias = (tensor.float().numpy() for tensor in inputs(workload))
    nodes = [node, helper.make_node("BiasGelu", ["product", "b"], ["y"], domain="com.microsoft")]
    feeds = {"x": x}
    sessions = [
        _session(nodes, feeds, {**weights, "b": bias})
        for _ in range(cold_copies(weights["w"].nbytes))
    ]
    return timed(NAME, lambda session: session.run(None, feeds)[0], sessions)


def linear(workload: Workload) -> Entries:
    node = helper.make_node("MatMul", ["x", "w"], ["product"])
    yield _product(workload, node, {"w": inputs(workload)[1].float().numpy().T})


def quantized(workload: Workload) -> Entries:
    weight = inputs(workload)[1]
    columns, depth = weight.shape
    names = (["x", "w", "scales"], ["product"])
    if workload.scheme == "w8a8":
        codes, scales, values = round_to_nearest(weight, 127, depth)
        node = helper.make_node("DynamicQuantizeMatMul", *names, domain="com.microsoft")
        stored = codes.T.char()
    else:
        codes, scales, values = round_to_nearest(weight, 7, 128)
        level = 4 if workload.scheme == "w4a8" else 1
        sizes = {"K": depth, "N": columns, "bits": 4, "block_size": 128, "accuracy_level": level}
        node = helper.make_node("MatMulNBits", *names, domain="com.microsoft", **sizes)
        stored = (codes[:, ::2] + 8 + 16 * (codes[:, 1::2] + 8)).byte().view(columns, -1, 64)
    entry = _product(workload, node, {"w": stored.numpy(), "scales": scales.flatten().numpy()})
    yield replace(entry, right=right_with(workload, values))


def attention(workload: Workload) -> Entries:
    batch, heads, kv_heads, queries, _, dim, causal = workload.sizes
    # Its causal attention holds the whole score matrix, which at 32k tokens is gigabytes.
    if heads != kv_heads or workload.rival == UNFUSED or workload.must_extra_bytes:
        return
    feeds = {
        name: tensor.float().transpose(1, 2).flatten(2).numpy()
        for name, tensor in zip("qkv", inputs(workload), strict=True)
    }
    node = helper.make_node(
        "MultiHeadAttention",
        list(feeds),
        ["y"],
        domain="com.microsoft",
        num_heads=heads,
        unidirectional=int(causal),
    )
    session = _session([node], feeds, {})
    shape = (batch, queries, heads, dim)
    yield timed(NAME, lambda _: session.run(None, feeds)[0].reshape(shape).swapaxes(1, 2))


class _EncoderGraph:
    """A BERT in the fused operators that ONNX Runtime's own optimizer and quantizer give it."""

    def __init__(self, in_8_bits: bool) -> None:
        self._in_8_bits = in_8_bits
        self.nodes: list[Any] = []
        self.constants: dict[str, Any] = {}

    def add(self, op: str, *operands: Any, outputs: int = 1, **settings: Any) -> Any:
        names = [
            x if isinstance(x, str) else f"{len(self.nodes)}.in{i}" for i, x in enumerate(operands)
        ]
        self.constants |= {
            n: x.detach().contiguous().numpy()
            for n, x in zip(names, operands, strict=True)
            if n is not x
        }
        results = [f"{len(self.nodes)}.out{i}" for i in range(outputs)]
        domain = "" if op in ("MatMul", "DynamicQuantizeLinear") else "com.microsoft"
        self.nodes.append(helper.make_node(op, names, results, domain=domain, **settings))
        return results if outputs > 1 else results[0]

    def product(self, x: str, weight: Any) -> Any:
        if not self._in_8_bits:
            return self.add("MatMul", x, weight.T)
        codes, scales, _ = round_to_nearest(weight, 127, weight.shape[1])
        return self.add("DynamicQuantizeMatMul", x, codes.T.char(), scales.flatten())

    def attention(self, x: str, lengths: str, module: Any) -> Any:
        parts, heads = (module.query, module.key, module.value), module.num_attention_heads
        weight, bias = torch.cat([p.weight for p in parts]), torch.cat([p.bias for p in parts])
        if not self._in_8_bits:
            return self.add("Attention", x, weight.T, bias, lengths, num_heads=heads)
        codes, scales, _ = round_to_nearest(weight, 127, weight.shape[1])
        rounded, step, zero = self.add("DynamicQuantizeLinear", x, outputs=3)
        operands = (rounded, codes.T.char(), bias, step, scales.flatten(), lengths, zero)
        return self.add("QAttention", *operands, num_heads=heads)

    def output(self, x: str, residual: str, module: Any) -> Any:
        norm, dense = module.LayerNorm, module.dense
        operands = (self.product(x, dense.weight), residual, norm.weight, norm.bias, dense.bias)
        return self.add("SkipLayerNormalization", *operands, epsilon=norm.eps)


def encoder(workload: Workload) -> Entries:
    model, graph = whole_models.random_encoder(torch.float32), _EncoderGraph(bool(workload.scheme))
    feeds = {name: value.int().numpy() for name, value in whole_models.texts().items()}
    feeds["types"] = 0 * feeds["input_ids"]
    first, norm = model.embeddings, model.embeddings.LayerNorm
    tables = (first.word_embeddings, first.position_embeddings, first.token_type_embeddings)
    operands = (*(table.weight for table in tables), norm.weight, norm.bias, "attention_mask")
    x, lengths = graph.add(
        "EmbedLayerNormalization", "input_ids", "types", *operands, outputs=2, epsilon=norm.eps
    )
    for layer in model.encoder.layer:
        x = graph.output(
            graph.attention(x, lengths, layer.attention.self), x, layer.attention.output
        )
        up = layer.intermediate.dense
        x = graph.output(
            graph.add("BiasGelu", graph.product(x, up.weight), up.bias), x, layer.output
        )
    graph.nodes[-1].output[0] = "y"
    session = _session(graph.nodes, feeds, graph.constants)
    answer, right = session.run(None, feeds)[0][:, 0], whole_models.encoded_by_stock()
    yield Entry(NAME, lambda: seconds_of(lambda: session.run(None, feeds)), answer, right=right)
