"""`torch.compile(model, backend="tilefuse")`, which finds this module by an entry point."""

from collections.abc import Callable
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx import GraphModule

from tilefuse._graph import capture
from tilefuse._graph.mutations import restore_in_place
from tilefuse._graph.programs import assemble
from tilefuse._graph.regions import cut
from tilefuse._graph.translation import Translation


def compile_aten(module: GraphModule) -> tuple[GraphModule, Translation]:
    restore_in_place(module.graph)
    translation = Translation(module.graph)
    return assemble(module, translation, cut(module.graph, translation)), translation


def lower(module: GraphModule, inputs: list[Any], compiler: Callable[[GraphModule], Any]) -> Any:
    """`compiler` gets each graph of ATen operators: the forward one, and perhaps a backward one."""
    capture.fix_numbers(module.graph)
    capture.use_our_gradients(module.graph)
    module.recompile()
    return aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(compiler(graph)),
        keep_inference_input_mutations=True,
    )(module, inputs)


def backend(module: GraphModule, inputs: list[Any], **settings: Any) -> Any:
    for name in settings.keys() & {"mode", "options"}:
        raise ValueError(
            f"torch.compile: {name} is {settings[name]!r}; expected none with tilefuse"
        )
    return lower(module, inputs, lambda graph: compile_aten(graph)[0].forward)
