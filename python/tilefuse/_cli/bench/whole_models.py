"""The models and inputs of the whole-model workloads, and entries for any PyTorch model."""

import functools
from typing import Any

import torch
import transformers

from tilefuse._ceilings import seconds_of
from tilefuse._cli import models
from tilefuse._cli.bench.cases import CHECKED_ROWS, Entry
from tilefuse._cli.bench.workloads import TEXT_LENGTHS, Workload
from tilefuse._hf.recognition.layer import CACHE_NAME


def token_ids(workload: Workload) -> Any:
    return torch.randint(49152, workload.sizes[:2], generator=torch.manual_seed(0))


def read_prompt(workload: Workload, model: Any) -> tuple[Any, Any]:
    """The cache of all tokens but the last, and the logits of a step with that one."""
    ids, cache = token_ids(workload), transformers.DynamicCache(config=model.config)
    model(ids[:, :-1], None, None, cache, logits_to_keep=1)
    logits = model(ids[:, -1:], None, None, cache, use_cache=True).logits[:, 0]
    cache.crop(-1)
    return cache, logits.double()


@functools.lru_cache(1)
def read_by_stock(workload: Workload) -> tuple[Any, Any]:
    return read_prompt(workload, models.random_llama(torch.float32))


def prompt_entry(name: str, model: Any, workload: Workload, right: Any) -> Entry:
    ids = token_ids(workload)
    logits = model(ids, logits_to_keep=1).logits[:, 0]
    return Entry(
        name, lambda: seconds_of(lambda: model(ids, logits_to_keep=1)), logits, right=right
    )


def decode_entry(name: str, model: Any, workload: Workload, cache: Any, right: Any) -> Entry:
    """Times the steps of `generate`, from a cache that holds all of the prompt but one token."""
    ids, steps = token_ids(workload), workload.sizes[2]

    def sample() -> float:
        clock = models.Clock(None)
        options = {"max_new_tokens": steps + 1, "do_sample": False, CACHE_NAME: cache}
        model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **options)
        cache.crop(-steps - 1)
        return (clock.times[-1] - clock.times[1]) / steps

    logits = model(ids[:, -1:], None, None, cache, use_cache=True).logits[:, 0]
    cache.crop(-1)
    return Entry(name, sample, logits, right=right)


def random_encoder(dtype: Any) -> Any:
    """The shape of all-MiniLM-L6-v2."""
    config = transformers.BertConfig(
        hidden_size=384, intermediate_size=1536, num_hidden_layers=6, num_attention_heads=12
    )
    torch.manual_seed(0)
    return transformers.BertModel(config, add_pooling_layer=False).eval().to(dtype)


def texts() -> dict[str, Any]:
    """Padded to the longest, and in no order."""
    generator = torch.manual_seed(0)
    lengths = torch.tensor(TEXT_LENGTHS)[torch.randperm(len(TEXT_LENGTHS), generator=generator)]
    mask = (torch.arange(max(TEXT_LENGTHS)) < lengths[:, None]).long()
    ids = torch.randint(1, 30522, mask.shape, generator=generator)
    return {"input_ids": ids * mask, "attention_mask": mask}


@functools.cache
def encoded_by_stock() -> Any:
    return random_encoder(torch.float32)(**texts())[0][-CHECKED_ROWS:, 0].double()


def encoder_entry(name: str, model: Any) -> Entry:
    batch = texts()
    answer = model(**batch)[0][:, 0]
    return Entry(name, lambda: seconds_of(lambda: model(**batch)), answer, right=encoded_by_stock())
