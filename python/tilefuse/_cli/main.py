"""Finds the subcommand, and turns failures into one-line messages."""

import argparse
import os
import sys
from collections.abc import Sequence

import tilefuse
from tilefuse._cli import check, compare, generate, info, plan, quantize
from tilefuse._cli.bench import command as bench
from tilefuse._cli.output import printable
from tilefuse._extras import advice_for

_COMMANDS = {
    "compare": compare,
    "generate": generate,
    "quantize": quantize,
    "bench": bench,
    "plan": plan,
    "check": check,
    "info": info,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tilefuse", description=tilefuse.__doc__)
    parser.add_argument("--version", action="version", version=tilefuse.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print JSON instead of tables")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        _COMMANDS[args.command].run(args)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Nothing more to flush.
        return 141
    except ModuleNotFoundError as error:
        if (message := advice_for(error)) is None:
            raise
    except MemoryError:
        message = "out of memory"
    except (OSError, ValueError) as error:
        message = str(error)
    else:
        return 0
    print(printable(f"tilefuse {args.command}: {message}"), file=sys.stderr)
    return 1
