"""llama.cpp's entries, in float16, Q8_0 or Q4_0: whole models, and products through its ggml."""

import tempfile
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch

from tilefuse._ceilings import seconds_of
from tilefuse._cli.bench import ggml, whole_models
from tilefuse._cli.bench.cases import (
    Entries,
    Entry,
    cold_copies,
    inputs,
    right_with,
    timed,
)
from tilefuse._cli.bench.workloads import Workload
from tilefuse._cli.models import random_llama

_TYPES = gguf.GGMLQuantizationType
_TYPE_OF = {"": _TYPES.F16, "w8a8": _TYPES.Q8_0, "w4a8": _TYPES.Q4_0}


def linear(workload: Workload) -> Entries:
    kind = _TYPE_OF.get(workload.scheme)
    if kind is None:  # It always rounds the activations of a quantized weight.
        return
    x, weight, bias = (tensor.float().numpy() for tensor in inputs(workload))
    stored = gguf.quantize(weight, kind)
    products = ggml.Products(x, stored, kind, bias, cold_copies(stored.nbytes))
    entry = timed(f"ggml {kind.name}", products.run, products.graphs)
    yield replace(entry, right=right_with(workload, gguf.dequantize(stored, kind)))


quantized = linear


def _write_gguf(model: Any, path: Path, kind: Any) -> None:
    """Also gives the model the values that the file has."""
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        # For a head of this width, its own quantizer also takes Q8_0.
        own_kind = _TYPES.Q8_0 if "embed" in name and kind == _TYPES.Q4_0 else kind
        own_kind = own_kind if parameter.ndim == 2 else _TYPES.F32
        stored = gguf.quantize(parameter.detach().numpy(), own_kind)
        parameter.data = torch.tensor(gguf.dequantize(stored, own_kind))
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # Its rotary pairs are interleaved.
            halves = stored.reshape(-1, 2, config.head_dim // 2, stored.shape[1])
            stored = halves.swapaxes(1, 2).reshape(stored.shape)
        writer.add_tensor(names.get_name(name, (".weight",)), stored, raw_dtype=own_kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class _Context:
    """Its C interface, since the Python class has only one sequence."""

    def __init__(self, path: Path, flash: bool, sequences: int, length: int) -> None:
        self._model = llama_cpp.Llama(str(path), n_ctx=64, use_mmap=False, verbose=False)
        settings = llama_cpp.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.n_seq_max, settings.n_ctx = sequences, sequences * (length + 256)
        settings.n_batch = sequences * length
        settings.flash_attn_type = int(flash)
        self._context = llama_cpp.llama_init_from_model(self._model.model, settings)
        self._batch = llama_cpp.llama_batch_init(settings.n_batch, 0, 1)

    def read(self, rows: list[list[int]], after: int) -> Any:
        """The last logits of each sequence, which first forgets all but `after` tokens."""
        batch, count = self._batch, len(rows[0])
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), -1, after, -1)
        batch.n_tokens = len(rows) * count
        for i in range(batch.n_tokens):
            sequence, place = divmod(i, count)
            batch.token[i], batch.pos[i] = rows[sequence][place], after + place
            batch.n_seq_id[i], batch.seq_id[i][0], batch.logits[i] = 1, sequence, place == count - 1
        if llama_cpp.llama_decode(self._context, batch):
            raise OSError("llama.cpp could not run a batch")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (len(rows), 49152))

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)
        self._model.close()


def _model_entry(path: Path, flash: bool, workload: Workload, right: Any) -> Entry:
    batch, length = workload.sizes[:2]
    context, ids = _Context(path, flash, batch, length), whole_models.token_ids(workload).tolist()

    def decode_steps() -> None:
        tokens = [row[:1] for row in ids]
        for step in range(workload.sizes[2]):
            tokens = context.read(tokens, length + step).argmax(1)[:, None].tolist()

    def sample() -> float:
        if workload.kind == "prompt":
            return seconds_of(lambda: context.read(ids, 0))
        return seconds_of(decode_steps) / workload.sizes[2]

    answer = context.read(ids, 0)
    if workload.kind == "decode":
        answer = context.read([row[-1:] for row in ids], length - 1)
    name = f"llama.cpp {_TYPE_OF[workload.scheme].name}{', flash' if flash else ''}"
    entry = Entry(name, sample, answer.copy(), right=right)
    weakref.finalize(entry, context.close)
    return entry


def prompt(workload: Workload) -> Entries:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.gguf"
        model = random_llama(torch.float32)
        _write_gguf(model, path, _TYPE_OF[workload.scheme])
        right = whole_models.read_prompt(workload, model)[1]
        for flash in (False, True):
            yield _model_entry(path, flash, workload, right)


decode = prompt
