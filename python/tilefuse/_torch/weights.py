"""A `Weight` among the arguments of a PyTorch operator.

A schema has no type for it, so a handle stands in: an int64 tensor of the weight's shape, with no
strides, whose one element is a random key. Shape functions need no case for it.
"""

import secrets
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from tilefuse._native import Weight

_WEIGHTS: weakref.WeakValueDictionary[int, Weight] = weakref.WeakValueDictionary()


def new_handle(weight: Weight) -> Tensor:
    if 0 in weight.shape:  # There is no element to hold a key, and nothing to multiply.
        return torch.empty(weight.shape, device="cpu")
    key = secrets.randbits(63)
    _WEIGHTS[key] = weight
    with _disable_current_modes(), torch.inference_mode(False):
        return torch.tensor(key, device="cpu").expand(weight.shape)


def is_handle(tensor: Tensor) -> bool:
    return tensor.dtype is torch.int64


def weight_behind(tensor: Any) -> Any:
    """What the native functions take for it."""
    if tensor is None or not is_handle(tensor) or not tensor.numel():
        return tensor
    weight = _WEIGHTS.get(int(tensor[(0,) * tensor.ndim]))
    if weight is None and not tensor.is_contiguous():
        raise ValueError(
            "tilefuse: a graph uses a packed or quantized Weight that has been freed, or that was "
            "made in another process; keep the Weight, and export only with plain tensors"
        )
    return weight or tensor  # The operator names an ordinary tensor of integers.


def kept_alive(tensor: Tensor) -> Any:
    """For a backward pass to hold on to. A traced graph has no weight yet."""
    if type(tensor) is not Tensor or not is_handle(tensor):
        return None
    with _disable_current_modes():
        return weight_behind(tensor)
