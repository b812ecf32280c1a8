"""From a public operator to its kernels: directly, unless PyTorch has to see the call."""

import sys
from typing import Any

from tilefuse import _native

_FUNCTIONS = vars(_native)
_MODULES = sys.modules


def dispatch(name: str, *arguments: Any) -> Any:
    """The arguments are those of the native function of that name."""
    torch = _MODULES.get("torch")
    if torch is None or not torch.compiler.is_dynamo_compiling():
        try:
            return _FUNCTIONS[name](*arguments)
        except _native.DivertedError:
            pass
    from tilefuse._torch import calls

    return getattr(calls, name)(*calls.as_operands(arguments))
