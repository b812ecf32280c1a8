"""Running each sequence on its own, with the cache that the model makes. Any model can."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from tilefuse._generation.batcher import Request
from tilefuse._hf.recognition.layer import CACHE_NAME


class SeparateRunner:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._options: dict[str, Any] = {"use_cache": True, "return_dict": True}
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            self._options["logits_to_keep"] = 1
        self._caches: dict[Request, tuple[Any, int]] = {}
        """With how many tokens each has seen."""

    def is_too_small(self, request: Request) -> bool:
        return False

    def admit(self, request: Request) -> bool:
        self._caches[request] = None, 0
        return True

    def release(self, request: Request) -> None:
        del self._caches[request]

    def forget_prompts(self) -> None:
        """It keeps none."""

    def run(
        self, running: list[Request], admit_next: Callable[[], Request | None]
    ) -> list[tuple[Request, Any]]:
        admitted = admit_next()
        return [(r, self._logits(r)) for r in (*running, admitted) if r is not None]

    def _logits(self, request: Request) -> Any:
        cache, seen = self._caches[request]
        tokens = (*request.prompt, *request.tokens)
        ids = torch.tensor([tokens[seen:]], device=self._model.device)
        result = self._model(input_ids=ids, **{CACHE_NAME: cache}, **self._options)
        cache = result.get(CACHE_NAME)
        self._caches[request] = cache, 0 if cache is None else len(tokens)
        return result.logits[0, -1].to("cpu", torch.float32).numpy()
