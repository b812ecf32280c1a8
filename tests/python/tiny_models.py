import copy
import functools

import torch
import transformers

import tilefuse


def randomized(model):
    """Stock initialisation has zero biases, unit norms and flat attention, which hide faults."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        is_scale = parameter.ndim == 1 and name.endswith("weight")
        parameter.data.normal_(float(is_scale), 0.12)
    return model.eval()


SIZES = {
    "vocab_size": 120,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "pad_token_id": 0,
}
_DECODER = SIZES | {"num_key_value_heads": 2, "eos_token_id": None}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 40, "num_local_experts": 5}
_SPECIAL = {
    "mistral": {"sliding_window": 7},
    "qwen2": {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1},
    "qwen3": {"head_dim": 16},
    "gemma2": {
        "head_dim": 24,
        "sliding_window": 6,
        "query_pre_attn_scalar": 10,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "attn_implementation": "eager",
    },
    "mixtral": _EXPERTS | {"intermediate_size": 56},
    "qwen3_moe": _EXPERTS,
}


def _decoder(kind, **options):
    config = transformers.AutoConfig.for_model(kind, **_DECODER | _SPECIAL.get(kind, {}) | options)
    return randomized(transformers.AutoModelForCausalLM.from_config(config))


def decoder(kind):
    return functools.partial(_decoder, kind)


llama = decoder("llama")


def gpt2(**options):
    sizes = {"vocab_size": 120, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256}
    tokens = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    config = transformers.GPT2Config(**sizes | tokens | options)
    return randomized(transformers.GPT2LMHeadModel(config))


def token_ids(batch, length):
    return torch.randint(1, 120, (batch, length), generator=torch.Generator().manual_seed(length))


DECODERS = {"llama": llama, "gpt2": gpt2} | {kind: decoder(kind) for kind in _SPECIAL}


def pair(family, **options):
    stock = family(**options)
    return stock, tilefuse.optimize(copy.deepcopy(stock), verbose=False)


def padded_batch(side):
    mask = (torch.arange(37) < torch.tensor([[37], [20], [1]])).long()
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": token_ids(3, 37) * mask, "attention_mask": mask}


def operators_of(call):
    with tilefuse.profile() as profile:
        call()
    return [record.op for record in profile.records]
