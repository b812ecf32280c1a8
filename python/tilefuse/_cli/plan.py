"""Print how an operator is tiled and shared out, on this machine or a described one."""

import argparse
from typing import Any

from tilefuse import _native
from tilefuse._cli.arguments import DTYPE_BYTES, byte_size, whole_number
from tilefuse._cli.output import print_json, print_table
from tilefuse._text import format_bytes

# The balance is found by playing the plan through, task by task.
MAX_ROWS = 1 << 26

# Name: (default, limit, meaning). A default that is a name means "the same as that".
_SIZES: dict[str, dict[str, tuple[int | str, int, str]]] = {
    "attention": {
        "batch": (1, 1 << 20, "sequences"),
        "heads": (12, 1 << 16, "query heads"),
        "kv_heads": ("heads", 1 << 16, "key heads"),
        "tokens": (2048, 1 << 26, "queries"),
        "kv_tokens": ("tokens", 1 << 26, "keys"),
        "dim": (64, 1 << 16, "head size"),
        "value_dim": ("dim", 1 << 16, "head size of the values"),
    },
    "linear": {
        "rows": (512, 1 << 30, "rows of x"),
        "in_features": (4096, 1 << 24, "columns of x"),
        "out_features": (11008, 1 << 24, "columns of the result"),
    },
}
_SWITCHES = {"attention": "causal", "linear": "packed"}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", nargs="?", choices=_SIZES, default="attention")
    parser.add_argument(
        "--dtype",
        choices=DTYPE_BYTES,
        default="float32",
        help="decides the bytes read and written; tiles are float32 for every type",
    )
    for op, sizes in _SIZES.items():
        group = parser.add_argument_group(op)
        for name, (default, limit, meaning) in sizes.items():
            shown = _flag(default) if isinstance(default, str) else default
            group.add_argument(
                _flag(name), type=whole_number(1, limit), help=f"{meaning}; default: {shown}"
            )
        group.add_argument(_flag(_SWITCHES[op]), action="store_true", default=None)
    machine = parser.add_argument_group("machine (default: this one)")
    machine.add_argument("--cores", type=whole_number(1, 4096))
    machine.add_argument("--isa", help="whose register tiles to plan for")
    machine.add_argument("--l1", type=byte_size, help="of one core, such as 32KB")
    machine.add_argument("--l2", type=byte_size, help="of one core")
    machine.add_argument("--buffer", type=byte_size, help="one fast memory per core, as L1 and L2")


def _problem(args: argparse.Namespace) -> dict[str, Any]:
    for op, sizes in _SIZES.items():
        for name in (*sizes, _SWITCHES[op]):
            if op != args.op and getattr(args, name) is not None:
                raise ValueError(f"{_flag(name)} is an option of `plan {op}`, not of {args.op}")
    problem: dict[str, Any] = {}
    for name, (default, _, _) in _SIZES[args.op].items():
        problem[name] = getattr(args, name) or problem.get(str(default), default)
    switch = _SWITCHES[args.op]
    return {**problem, switch: bool(getattr(args, switch)), "dtype": args.dtype}


def _machine(args: argparse.Namespace) -> dict[str, Any]:
    if args.buffer and (args.l1 or args.l2):
        raise ValueError("--buffer stands for both --l1 and --l2; give it or them")
    host = _native.host()
    return {
        "isa": args.isa or host["isa"],
        "cores": args.cores or host["threads"],
        "l1": args.buffer or args.l1 or host["l1"],
        "l2": args.buffer or args.l2 or host["l2"],
        "l3": host["l3"],
    }


def _plan_attention(problem: dict[str, Any], machine: Any) -> tuple[dict[str, Any], int]:
    batch, heads, kv_heads, tokens, kv_tokens, dim, value_dim, causal, _ = problem.values()
    if heads % kv_heads:
        raise ValueError(f"--heads is {heads}, which is not a multiple of --kv-heads, {kv_heads}")
    if batch * heads * tokens > MAX_ROWS:
        raise ValueError(f"batch x heads x tokens is {batch * heads * tokens}; the limit is 2^26")
    shape = (batch, kv_heads, heads // kv_heads, tokens, kv_tokens, dim, value_dim, causal)
    elements = batch * (heads * tokens + kv_heads * kv_tokens) * (dim + value_dim)
    return _native.plan_attention(machine, *shape), elements


def _plan_linear(problem: dict[str, Any], machine: Any) -> tuple[dict[str, Any], int]:
    rows, depth, columns, packed, _ = problem.values()
    elements = rows * depth + depth * columns + rows * columns
    return _native.plan_linear(machine, rows, columns, depth, packed), elements


def _rows(title: str, facts: dict[str, Any]) -> None:
    def shown(name: str, value: Any) -> Any:
        return format_bytes(value) if "bytes" in name or name in ("l1", "l2", "l3") else value

    print_table(title, ((name.replace("_", " "), shown(name, v)) for name, v in facts.items()))


def run(args: argparse.Namespace) -> None:
    problem, machine = _problem(args), _machine(args)
    planner = _plan_attention if args.op == "attention" else _plan_linear
    plan, elements = planner(problem, tuple(machine.values()))
    if plan["working_set_bytes"] > machine["l2"]:
        raise ValueError(
            f"even the smallest tiles need {plan['working_set_bytes']} bytes, "
            f"and a core has {machine['l2']}"
        )
    loads = plan.pop("loads")
    plan["cores_used"] = sum(load > 0 for load in loads)
    plan["busiest_core_over_mean"] = round(max(loads) * len(loads) / sum(loads), 3)
    problem["tensor_bytes"] = elements * DTYPE_BYTES[args.dtype]
    if args.json:
        plan["multiply_adds_per_core"] = loads
        return print_json({"op": args.op, "problem": problem, "machine": machine, "plan": plan})
    _rows(f"Problem: {args.op}", problem)
    _rows("Machine", machine)
    return _rows("Plan", plan)
