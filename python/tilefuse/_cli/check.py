"""Set operators against their references, on every instruction set of this CPU."""

import argparse
import shlex
from pathlib import Path
from typing import Any

import tilefuse
from tilefuse import _native
from tilefuse._cli.arguments import whole_number
from tilefuse._cli.output import print_json, print_table, printable, progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "operators", nargs="*", metavar="OPERATOR", help="default: the plug-ins', or else all"
    )
    parser.add_argument(
        "--plugin", action="append", default=[], type=Path, metavar="FILE", help="may repeat"
    )
    parser.add_argument("--isa", action="append", help="may repeat; default: all that this CPU has")
    parser.add_argument(
        "--cases", type=whole_number(1, 10**6), default=100, help="for each operator; default: 100"
    )
    parser.add_argument(
        "--seed", type=whole_number(0, 10**12), default=0, help="of the first case; default: 0"
    )


def _command(args: argparse.Namespace, op: str, isa: str, seed: int) -> str:
    plugins = (f"--plugin={path}" for path in args.plugin)
    return shlex.join(
        ["tilefuse", "check", op, *plugins, "--isa", isa, "--seed", str(seed), "--cases", "1"]
    )


def _check(args: argparse.Namespace, op: str, isas: list[str]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [
        {
            "op": op,
            "isa": isa,
            "cases": args.cases,
            "failures": 0,
            "error": 0.0,
            "bound": 0.0,
            "first_failure": None,
        }
        for isa in isas
    ]
    worst = [(False, 0.0)] * len(isas)
    for seed in range(args.seed, args.seed + args.cases):
        case, verdicts = _native.check_example(op, seed, isas)
        for i, (row, (error, bound, fault)) in enumerate(zip(rows, verdicts, strict=True)):
            badness = (bool(fault), error / bound if bound else error)
            if badness > worst[i]:
                worst[i], row["error"], row["bound"] = badness, error, bound
            row["failures"] += bool(fault)
            if fault and not row["first_failure"]:
                row["first_failure"] = {
                    "fault": fault,
                    "case": case,
                    "command": _command(args, op, row["isa"], seed),
                }
    return rows


def _print(rows: list[dict[str, Any]]) -> None:
    print_table(
        "The worst case of each, against its bound",
        (
            (
                row["op"],
                row["isa"],
                f"{row['error']:.1e}",
                f"{row['bound']:.0e}" if row["bound"] else "exact",
                f"{row['failures']} of {row['cases']} FAILED"
                if row["failures"]
                else f"{row['cases']} passed",
            )
            for row in rows
        ),
        ("operator", "path", "error", "bound", "cases"),
    )
    for row in rows:
        if failure := row["first_failure"]:
            lines = (
                f"{row['op']} on {row['isa']}: {failure['fault']}",
                failure["case"],
                failure["command"],
            )
            print(printable("\n  ".join(lines)))


def run(args: argparse.Namespace) -> None:
    loaded = [name for path in args.plugin for name in vars(tilefuse.load_plugin(path))]
    known, available = tilefuse.operators(), _native.available_isas()
    for what, given, accepted in (
        ("OPERATOR", args.operators, known),
        ("--isa", args.isa, available),
    ):
        for name in given or ():
            if name not in accepted:
                raise ValueError(f"{what} is {name!r}; expected one of {', '.join(accepted)}")
    names = list(dict.fromkeys(args.operators or loaded or known))
    rows = []
    with progress_bar() as bar:
        task = bar.add_task("", total=len(names))
        for done, name in enumerate(names):
            bar.update(task, description=name, completed=done, refresh=True)
            rows += _check(args, name, list(dict.fromkeys(args.isa or available)))
    print_json(rows) if args.json else _print(rows)
    if failed := dict.fromkeys(row["op"] for row in rows if row["failures"]):
        raise ValueError(f"{', '.join(failed)} failed")
