"""Importing this registers `torch.ops.tilefuse`, which a program from `torch.export` may name.

Otherwise the operators are registered when a call first needs them.
"""

from tilefuse._extras import needs_extra

with needs_extra("tilefuse.torch_ops"):
    from tilefuse._torch import calls, custom, loss  # noqa: F401

__all__: list[str] = []
