"""From a request's logits to its next token, with transformers' own processors."""

from typing import Any

import torch
import transformers

from tilefuse._generation.batcher import Request

_PENALTIES = {
    "repetition_penalty": lambda value: transformers.RepetitionPenaltyLogitsProcessor(float(value)),
    "no_repeat_ngram_size": transformers.NoRepeatNGramLogitsProcessor,
    "suppress_tokens": transformers.SuppressTokensLogitsProcessor,
}
_SAMPLING = {
    "temperature": lambda value: transformers.TemperatureLogitsWarper(float(value)),
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}
_KNOWN = (*_PENALTIES, *_SAMPLING, "do_sample", "min_new_tokens", "eos_token_id")
_NEUTRAL = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "top_k": 0, "top_p": 1}
# In a model's generation_config, these would change which tokens come. Each has its neutral value.
_OTHERS: dict[str, int | None] = {
    **dict.fromkeys(["num_beams", "num_return_sequences", "typical_p", "guidance_scale"], 1),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "min_length", "penalty_alpha"], 0),
    **dict.fromkeys(["bad_words_ids", "begin_suppress_tokens", "sequence_bias", "stop_strings"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "top_h", "max_time"]),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config"]),
}
_DEFAULT_TOP_K = 50  # transformers' own.


def _settings(op: str, model: Any, options: dict[str, Any]) -> dict[str, Any]:
    defaults = vars(model.generation_config)
    for name in (*options, *_OTHERS):
        value = options.get(name, defaults.get(name))
        is_neutral = name in _OTHERS and value in (None, [], _OTHERS[name])
        if name not in _KNOWN and not is_neutral:
            source = "" if name in options else f" in model.generation_config (pass {name}=None)"
            raise ValueError(
                f"{op}: {name} is {value!r}{source}; expected only {', '.join(_KNOWN)}. "
                "For others, use model.generate"
            )
    settings = {name: defaults.get(name) for name in _KNOWN}
    if settings["top_k"] is None:
        settings["top_k"] = _DEFAULT_TOP_K
    settings |= options
    for name in _SAMPLING.keys() & options.keys():
        if options[name] is not None and not settings["do_sample"]:
            raise ValueError(f"{op}: {name} was given without do_sample=True; expected both")
    return settings


class Chooser:
    def __init__(
        self, op: str, model: Any, prompt_length: int, seed: int | None, options: dict[str, Any]
    ) -> None:
        settings = _settings(op, model, options)
        samples = bool(settings["do_sample"])
        ends = settings["eos_token_id"]
        self.ends = frozenset(
            () if ends is None else ends if isinstance(ends, list | tuple) else [ends]
        )
        makers = {
            **_PENALTIES,
            "min_new_tokens": lambda count: transformers.MinNewTokensLengthLogitsProcessor(
                prompt_length, count, sorted(self.ends)
            ),
            **(_SAMPLING if samples else {}),
        }
        if not all(type(end) is int for end in self.ends):
            raise TypeError(
                f"{op}: eos_token_id is {ends!r}; expected a token id or a list of them"
            )
        self._processors = []
        for name, make in makers.items():
            if settings[name] not in (None, _NEUTRAL.get(name)):
                try:
                    self._processors.append(make(settings[name]))
                except (TypeError, ValueError) as error:
                    raise ValueError(f"{op}: {name} is {settings[name]!r}: {error}") from None
        self._generator = None
        if samples:
            seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
            self._generator = torch.Generator().manual_seed(seed)

    def choose(self, request: Request, logits: Any) -> int:
        """`logits` is a NumPy array, whose argmax is several times faster than PyTorch's."""
        if not self._processors and self._generator is None:
            return int(logits.argmax())
        ids = torch.tensor([[*request.prompt, *request.tokens]], device="cpu")
        scores = torch.from_numpy(logits)[None]
        for processor in self._processors:
            scores = processor(ids, scores)
        if self._generator is None:
            return int(scores.numpy().argmax())
        return int(torch.multinomial(scores.softmax(-1), 1, generator=self._generator))
