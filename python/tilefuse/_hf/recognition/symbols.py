"""Stand-ins for tensors, which note what is done to them.

Only what some fused kernel has is defined. Anything else raises UnrecognisedError, and so does a
decision that depends on a value or on the batch's size.
"""

import itertools
import math
from typing import Any, NoReturn

import torch

from tilefuse._hf.recognition.nodes import BATCH, TOKENS, Node, Shape, unshaped
from tilefuse._hf.replacement import UnrecognisedError, UnsupportedError


def refuse(what: str) -> NoReturn:
    raise UnrecognisedError(f"it {what}, which no fused kernel does")


class Length:
    """A size that changes from call to call. It may be passed on, but not looked at."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __mul__(self, other: Any) -> "Length":
        return Length(self.size * _size(other))

    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        return (isinstance(other, Length) and other.size == self.size) or bool(self)

    def __bool__(self) -> bool:
        refuse("takes another course for some sizes of the batch")


def _size(size: Any) -> Any:
    return size.size if isinstance(size, Length) else size


def _varies(size: int) -> bool:
    return size > 0 and (size % BATCH == 0 or size % TOKENS == 0)


def _sizes(sizes: tuple[Any, ...]) -> list[int]:
    return [_size(size) for size in (sizes[0] if isinstance(sizes[0], tuple | list) else sizes)]


def _broadcast(one: Shape, other: Shape) -> Shape:
    pairs = list(itertools.zip_longest(one[::-1], other[::-1], fillvalue=1))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        refuse("joins tensors of different shapes")
    return tuple(a if b == 1 else b for a, b in reversed(pairs))


def node_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        refuse("uses a tensor that is neither an input nor a parameter")
    return value.node if isinstance(value, Symbol) else value


class Symbol:
    device = torch.device("cpu")

    def __init__(self, node: Node, dtype: Any, *, is_shared: bool = True) -> None:
        """`is_shared`: others may see its memory, so it may not be changed in place."""
        self.node, self.dtype, self._is_shared = node, dtype, is_shared

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.cat:
            return cls._cat(*args, **(kwargs or {}))
        if function is torch.addmm:
            return args[1]._product(args[2], args[0], True, **(kwargs or {}))
        if not (args and isinstance(args[0], Symbol) and hasattr(Symbol, function.__name__)):
            refuse(f"calls {function.__name__}")
        return getattr(args[0], function.__name__)(*args[1:], **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        if not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        refuse(f"uses {name}")

    def __bool__(self) -> bool:
        refuse("looks at the values of a tensor")

    def __eq__(self, other: object) -> bool:
        refuse("compares tensors")

    def derive(self, op: str, *args: Any, shape: Shape | None = None) -> "Symbol":
        """A new tensor, of this one and `args`."""
        node = Node(op, (self.node, *map(node_of, args)), shape or self.node.shape)
        return Symbol(node, self.dtype, is_shared=False)

    def _alias(self, node: Node, dtype: Any = None) -> "Symbol":
        self._is_shared = True
        return Symbol(node, dtype or self.dtype)

    def _become(self, result: "Symbol") -> "Symbol":
        if self._is_shared:
            refuse("changes a tensor in place")
        self.node = result.node
        return self

    # Sizes and types.

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(Length(size) if _varies(size) else size for size in self.node.shape)

    @property
    def ndim(self) -> int:
        return len(self.node.shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> "Symbol":
        """The kernels are at least as precise as the model, so a cast changes only the type."""
        given = (getattr(value, "dtype", value) for value in (*args, *kwargs.values()))
        dtype = next((value for value in given if isinstance(value, torch.dtype)), self.dtype)
        if dtype is not self.dtype and not (dtype.is_floating_point and dtype.itemsize > 1):
            refuse(f"converts to {dtype}")
        return self._alias(self.node, dtype)

    type = type_as = contiguous = to

    # Views.

    def reshape(self, *sizes: Any) -> "Symbol":
        wanted, total = _sizes(sizes), math.prod(self.node.shape)
        shape = tuple(total // -math.prod(wanted) if size == -1 else size for size in wanted)
        if math.prod(shape) != total:
            refuse("reshapes a tensor to another size")
        base = unshaped(self.node)
        return self._alias(base if base.shape == shape else Node("reshape", (base,), shape))

    view = reshape

    def unsqueeze(self, dim: int) -> "Symbol":
        place = dim % (self.ndim + 1)
        return self.reshape(*self.node.shape[:place], 1, *self.node.shape[place:])

    def expand(self, *sizes: Any) -> "Symbol":
        return self._alias(Node("expand", (self.node,), tuple(_sizes(sizes))))

    def permute(self, *axes: Any) -> "Symbol":
        order = tuple(axis % self.ndim for axis in _sizes(axes))
        shape = tuple(self.node.shape[axis] for axis in order)
        return self._alias(Node("permute", (self.node, order), shape))

    def transpose(self, one: int, other: int) -> "Symbol":
        order = list(range(self.ndim))
        order[one], order[other] = order[other], order[one]
        return self.permute(order)

    def _slice(self, axis: int, part: Any) -> "Symbol":
        size = self.node.shape[axis]
        if not isinstance(part, slice) or part.step is not None:
            refuse("picks elements of a tensor")
        start, stop, _ = slice(part.start, _size(part.stop)).indices(size)
        if (start, stop) == (0, size):
            return self._alias(self.node)
        if axis != self.ndim - 1:
            refuse("cuts a tensor along a leading axis")
        shape = (*self.node.shape[:-1], max(stop - start, 0))
        return self._alias(Node("columns", (self.node, start, stop), shape))

    def __getitem__(self, index: Any) -> "Symbol":
        parts = index if isinstance(index, tuple) else (index,)
        result, axis = self, 0
        for part in parts:
            if part is ...:
                axis += self.ndim - sum(other is not None for other in parts) + 1
            else:
                result = result.unsqueeze(axis) if part is None else result._slice(axis, part)
                axis += 1
        return result

    def split(self, sizes: Any, dim: int = 0) -> tuple["Symbol", ...]:
        total = self.shape[dim]
        ends = [*(range(sizes, total, sizes) if isinstance(sizes, int) else ()), total]
        ends = ends if isinstance(sizes, int) else list(itertools.accumulate(sizes))
        runs = itertools.pairwise([0, *ends])
        return tuple(self._slice(dim % self.ndim, slice(*run)) for run in runs)

    def chunk(self, chunks: int, dim: int = 0) -> tuple["Symbol", ...]:
        return self.split(-(-self.shape[dim] // chunks), dim)

    @staticmethod
    def _cat(tensors: Any, dim: int = 0) -> "Symbol":
        tensors[0]._check_last_axis("cat", dim)
        first, *rest = parts = [tensor for tensor in tensors if node_of(tensor).shape[-1]]
        shape = (*first.node.shape[:-1], sum(part.node.shape[-1] for part in parts))
        result: Symbol = first.derive("cat", *rest, shape=shape) if rest else first.to()
        return result

    # Arithmetic.

    def _combine(self, op: str, other: Any) -> "Symbol":
        if not isinstance(node_of(other), Node):
            number = float(other)
            is_neutral = number == (0 if op == "add" else 1)
            return self.to() if is_neutral else self.derive(op, number)
        result = self.derive(op, other, shape=_broadcast(self.node.shape, other.node.shape))
        result.dtype = torch.promote_types(self.dtype, other.dtype)
        return result

    def __add__(self, other: Any) -> "Symbol":
        return self._combine("add", other)

    def __mul__(self, other: Any) -> "Symbol":
        return self._combine("mul", other)

    def __truediv__(self, other: Any) -> "Symbol":
        return self._combine("div", other)

    def __pow__(self, other: Any) -> "Symbol":
        return self._combine("pow", other)

    __radd__, __rmul__, pow = __add__, __mul__, __pow__

    def __iadd__(self, other: Any) -> "Symbol":
        return self._become(self + other)

    def __imul__(self, other: Any) -> "Symbol":
        return self._become(self * other)

    def __itruediv__(self, other: Any) -> "Symbol":
        return self._become(self / other)

    def __neg__(self) -> "Symbol":
        return self.derive("neg")

    def rsqrt(self) -> "Symbol":
        return self.derive("pow", -0.5)

    def tanh(self) -> "Symbol":
        return self.derive("tanh")

    def cos(self) -> "Symbol":
        return self.derive("cosine")

    def sin(self) -> "Symbol":
        return self.derive("sine")

    def _check_last_axis(self, op: str, dim: Any) -> None:
        if dim not in (-1, self.ndim - 1):
            refuse(f"calls {op} along a leading axis")

    def _reduce(self, op: str, dim: Any, keepdim: bool) -> "Symbol":
        self._check_last_axis(op, dim)
        if not keepdim:
            refuse(f"drops an axis in {op}")
        return self.derive(op, shape=(*self.node.shape[:-1], 1))

    def mean(self, dim: Any = None, keepdim: bool = False) -> "Symbol":
        return self._reduce("mean", dim, keepdim)

    def sum(self, dim: Any = None, keepdim: bool = False) -> "Symbol":
        return self._reduce("sum", dim, keepdim)

    def softmax(self, dim: Any = None, dtype: Any = None, _stacklevel: int = 0) -> "Symbol":
        self._check_last_axis("softmax", dim)
        return self.to(dtype).derive("softmax")

    def topk(self, k: int, dim: int = -1, sorted: bool = True) -> tuple["Symbol", "Symbol"]:
        self._check_last_axis("topk", dim)
        values = self.derive("top values", shape=(*self.node.shape[:-1], k))
        return values, values.derive("places")

    def matmul(self, other: "Symbol") -> "Symbol":
        return self.derive("matmul", other, shape=(*self.node.shape[:-1], node_of(other).shape[-1]))

    # torch.nn.functional.

    def _product(self, weight: "Symbol", bias: Any, transposed: bool) -> "Symbol":
        outputs, inputs = node_of(weight).shape[:: -1 if transposed else 1]
        if inputs != self.node.shape[-1]:
            refuse("multiplies tensors of different widths")
        if weight.dtype is not self.dtype:
            raise UnsupportedError("an input and a weight differ in type")
        shape = (*self.node.shape[:-1], outputs)
        return self.derive("linear", weight, bias, transposed, shape=shape)

    def linear(self, weight: "Symbol", bias: Any = None) -> "Symbol":
        return self._product(weight, bias, False)

    def layer_norm(self, normalized_shape: Any, weight: Any, bias: Any, eps: float) -> "Symbol":
        return self.derive("norm", True, weight, bias, eps)

    def rms_norm(self, normalized_shape: Any, weight: Any, eps: float | None) -> "Symbol":
        return self.derive("norm", False, weight, None, eps)

    def dropout(self, p: float, training: bool, inplace: bool = False) -> "Symbol":
        if not (training and p):
            return self.to()
        result = self.derive("dropout", float(p))
        return self._become(result) if inplace else result

    def activate(self, name: str, inplace: bool = False) -> "Symbol":
        result = self.derive("activation", name)
        return self._become(result) if inplace else result

    def relu(self, inplace: bool = False) -> "Symbol":
        return self.activate("relu", inplace)

    def silu(self, inplace: bool = False) -> "Symbol":
        return self.activate("silu", inplace)

    def gelu(self, approximate: str = "none") -> "Symbol":
        return self.activate({"none": "gelu", "tanh": "gelu_tanh"}[approximate])

    def float(self) -> "Symbol":  # Last, because it hides the built-in from annotations.
        return self.to(torch.float32)


def symbol(name: str, shape: Shape, dtype: Any, *args: Any) -> Symbol:
    return Symbol(Node(name, args, shape), dtype)
