"""Saying what to install, when an optional package is missing."""

import contextlib
from collections.abc import Iterator

_EXTRA_OF = {"torch": "hf", "transformers": "hf", "huggingface_hub": "hf", "matplotlib": "bench"}


def advice_for(error: ModuleNotFoundError) -> str | None:
    package = (error.name or "").partition(".")[0]
    if package not in _EXTRA_OF:
        return None
    return f"needs {package}: pip install 'tilefuse[{_EXTRA_OF[package]}]'"


@contextlib.contextmanager
def needs_extra(op: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if (advice := advice_for(error)) is None:
            raise
        raise ModuleNotFoundError(f"{op} {advice}", name=error.name) from None
