"""Which kernels sum a row, as the native module numbers them.

Kernels for few rows and for many round differently. Naming one makes a token's result independent
of how many others are in the batch.
"""

from contextvars import ContextVar

FASTEST, AS_FOR_FEW_ROWS, AS_FOR_MANY_ROWS = range(3)

linear_as_for_few_rows = ContextVar("linear_as_for_few_rows", default=False)
"""For linear layers outside fused ones, such as the output head."""
