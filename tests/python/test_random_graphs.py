"""Random programs of views, arithmetic, products and writes, compiled and eager."""

import os
import random

import pytest
import torch
from torch.nn import functional as F

from graphs import Watched, fresh_compiler  # noqa: F401
from support import LAYOUTS, randn

WIDTH = 6


def added_in_place(x, y, w):
    y = y * 1
    y[:, 1:3] += (x @ w)[:, :2]
    return y


def through_the_input(x, y, w):
    product = x @ w
    w[1] = w[2] * 0.5
    return product + y @ w


# Each takes and gives [batch, tokens, WIDTH].
STEPS = [
    lambda x, y, w: x @ w,
    lambda x, y, w: F.linear(x, w, w[0]),
    lambda x, y, w: torch.addmm(y.flatten(0, 1), x.flatten(0, 1), w, beta=0.5, alpha=-1).view(
        x.shape
    ),
    lambda x, y, w: torch.add(x, y, alpha=2),
    lambda x, y, w: 1 - x * w[-1],
    lambda x, y, w: x / (y * y + 1),
    lambda x, y, w: F.gelu(x) - torch.tanh(y),
    lambda x, y, w: F.silu(x).clamp(max=0.5),
    lambda x, y, w: x.masked_fill(y.relu() == 0, 2),
    lambda x, y, w: torch.where(y.flip(0) > 0, x, 0.25),
    lambda x, y, w: F.layer_norm(x, (WIDTH,), w[0], w[1], 0.1),
    lambda x, y, w: x * (y.pow(2).mean(-1, True) + 0.1).rsqrt(),
    lambda x, y, w: x - y.var(-1)[..., None] + x.mean(1, True),
    lambda x, y, w: (x @ y.mT).softmax(-1) @ x,
    lambda x, y, w: (x @ y.mT).softmax(1) @ y,
    lambda x, y, w: x.transpose(0, 1).contiguous().transpose(0, 1),
    lambda x, y, w: x.mT.reshape(x.shape),
    lambda x, y, w: x[:, :1].expand_as(x),
    lambda x, y, w: torch.cat([x[:, -2:], y[:, :-2]], 1),
    lambda x, y, w: torch.cat(x.split([2, 4], -1)[::-1], 2),
    lambda x, y, w: torch.stack([x[..., ::2], y[..., 1::2]], -1).flatten(2),
    lambda x, y, w: torch.stack(x.unflatten(2, (2, 3)).unbind(2), 3).flatten(2),
    lambda x, y, w: x.cumsum(1).cos(),
    lambda x, y, w: x.clone().relu_(),
    added_in_place,
    through_the_input,
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", "60")) // 2))
def test_a_random_program_gives_eagers_results(seed, no_grad):
    choose = random.Random(seed)
    length = choose.randint(2, 12)
    plan = [
        (choose.choice(STEPS), -choose.randint(1, min(2, n + 1)), choose.randint(0, n))
        for n in range(length)
    ]
    kept = [*choose.sample(range(1, length), min(2, length - 1)), length]

    def program(x, w):
        values = [x]
        for step, first, second in plan:
            values.append(step(values[first], values[second], w))
        return [values[i] for i in kept]

    is_dynamic, layout = choose.random() < 0.3, choose.choice([torch.clone, *LAYOUTS])
    watched = Watched(program, fullgraph=True, dynamic=is_dynamic)
    for tokens in (5, 7)[: 1 + is_dynamic]:
        x, ours, stock = (
            layout(randn(3, tokens, WIDTH)),
            randn(WIDTH, WIDTH) / 3,
            randn(WIDTH, WIDTH) / 3,
        )
        torch.testing.assert_close(watched.run(x, ours), program(x, stock), rtol=2e-4, atol=2e-4)
        assert torch.equal(ours, stock)
