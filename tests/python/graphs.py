"""Running a function through the torch.compile backend, beside PyTorch in float64."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import tilefuse
from support import TOLERANCE, assert_close
from tilefuse._graph import backend


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


def widened(value):
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value).double()
    return tree_map_only(
        torch.Tensor, lambda t: t.double() if t.is_floating_point() else t.clone(), value
    )


class Watched:
    """A compiled function that notes what its graphs became."""

    def __init__(self, function, **options):
        self.graphs, self.reasons = [], []
        self.run = torch.compile(
            function, backend=lambda *given: backend.lower(*given, self._compile), **options
        )

    def _compile(self, graph):
        compiled, translation = backend.compile_aten(graph)
        self.graphs.append(compiled)
        self.reasons += translation.declined.values()
        return compiled.forward

    @property
    def programs(self):
        calls = (call for graph in self.graphs for call in graph.children())
        return [call.program for call in calls if hasattr(call, "program")]

    @property
    def kernels(self):
        steps = (step for program in self.programs for step in program.steps())
        return [op for _, op, *_ in steps if op not in ("input", "constant", "output")]

    @property
    def patterns(self):
        return {name for program in self.programs for step in program.steps() for name in step[4]}

    @property
    def refusals(self):
        return " ".join(reason for program in self.programs for *_, reason in program.refusals())


def assert_like_eager(actual, function, *inputs, stages=4):
    eager, exact = function(*inputs), widened(function)(*widened(inputs))
    for ours, stock, right in zip(*map(tree_leaves, (actual, eager, exact)), strict=True):
        assert ours.dtype == stock.dtype
        assert all(
            a == b or n < 2
            for a, b, n in zip(ours.stride(), stock.stride(), ours.shape, strict=True)
        )
        if ours.is_floating_point():
            assert_close(ours, right, limit=stages * TOLERANCE.get(ours.dtype, 1e-5))
        else:
            assert torch.equal(ours, stock)


@torch.no_grad()
def check(function, *inputs, stages=4, **options):
    torch.compiler.reset()
    watched = Watched(function, fullgraph=True, **options)
    assert_like_eager(watched.run(*inputs), function, *inputs, stages=stages)
    return watched


def compiled(function, **options):
    return torch.compile(function, backend="tilefuse", **options)


def native_ops(call):
    with tilefuse.profile() as profile:
        call()
    return [record.op for record in profile.records]
