"""Importing this registers `torch.ops.tilefuse`, which a program from `torch.export` may name.

Otherwise the operators are registered when a call first needs them.
"""

from tilefuse._torch import calls, loss  # noqa: F401

__all__: list[str] = []
