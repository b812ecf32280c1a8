"""Show the CPU, the instruction set in use, and the threads."""

import argparse
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import tilefuse
from tilefuse import _native
from tilefuse._cli.output import print_json, print_table
from tilefuse._text import format_bytes


def cpu_name() -> str:
    source = Path("/proc/cpuinfo")
    text = source.read_text() if source.exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", text, re.MULTILINE))
    if len(fields) < 3:
        return platform.processor() or platform.machine()
    # A virtual machine often hides the product name, but not the family.
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def facts() -> dict[str, Any]:
    host = _native.host()
    return {
        "version": tilefuse.__version__,
        "cpu": cpu_name(),
        "isa": host["isa"],
        "available_isas": _native.available_isas(),
        "threads": host["threads"],
        "cache_bytes": {level: host[level] for level in ("l1", "l2", "l3")},
        "packages": {name: installed_version(name) for name in ("numpy", "torch", "transformers")},
    }


def describe(machine: dict[str, Any]) -> str:
    return f"{machine['cpu']}, {machine['isa']}, {machine['threads']} threads"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prefix", action="store_true", help="print only the folder of the C and C++ package"
    )


def run(args: argparse.Namespace) -> None:
    if args.prefix:
        prefix = str(Path(_native.__file__).parent)
        return print_json(prefix) if args.json else print(prefix)
    found = facts()
    if args.json:
        return print_json(found)
    caches = (f"{name.upper()} {format_bytes(size)}" for name, size in found["cache_bytes"].items())
    rows = [
        ("CPU", found["cpu"]),
        ("Instruction set", f"{found['isa']} (available: {', '.join(found['available_isas'])})"),
        ("Threads", f"{found['threads']} (inside PyTorch, its own setting)"),
        ("Caches", ", ".join(caches)),
        *((name, version or "not installed") for name, version in found["packages"].items()),
    ]
    return print_table(f"tilefuse {found['version']}", rows)
