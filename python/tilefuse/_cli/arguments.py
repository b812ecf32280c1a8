"""Types and options that several subcommands share."""

import argparse
import codecs
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tilefuse._weights import SCHEMES

DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
MAX_TEXT_BYTES = 16 << 20


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,20}", text) or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(
                f"got {text!r}; expected a whole number from {least} to {most}"
            )
        return int(text)

    return parse


def byte_size(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,13}(?:\.[0-9]+)?) ?(?:([kmg])i?)?b?", text.lower())
    size = int(float(found[1]) * 1024 ** " kmg".index(found[2] or " ")) if found else 0
    if not 1 <= size <= 1 << 40:
        raise argparse.ArgumentTypeError(
            f"got {text!r}; expected a size from 1 byte to 1024GB, such as 65536, 64KB or 1.25MB"
        )
    return size


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=whole_number(1, 4096), help="default: PyTorch's")


def add_generation(parser: argparse.ArgumentParser, *, prompt_required: bool) -> Any:
    """Returns the group of options that give the prompt."""
    prompt = parser.add_mutually_exclusive_group(required=prompt_required)
    prompt.add_argument("--prompt", help="the text to answer or continue")
    prompt.add_argument("--prompt-file", type=Path, help="the same, from a UTF-8 or UTF-16 file")
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument(
        "--max-new-tokens", type=whole_number(1, 1 << 24), default=64, help="default: 64"
    )
    parser.add_argument("--dtype", choices=DTYPE_BYTES, help="default: the checkpoint's")
    parser.add_argument("--quantize", choices=SCHEMES, help="default: as the checkpoint is")
    add_threads(parser)
    return prompt


def read_text(path: Path) -> str:
    """The same text however an editor saved it, without the newlines that end the file."""
    with path.open("rb") as file:
        data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise ValueError(f"{path} is larger than 16 MiB, the limit for a text")
    encoding = "utf-8-sig"
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    accepted = "expected UTF-8, or UTF-16 with a byte-order mark"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} has an invalid byte at {error.start}; {accepted}") from None
    if "\0" in text:
        raise ValueError(f"{path} has NUL characters; {accepted}")
    return re.sub(r"\r\n?", "\n", text).rstrip("\n")


def prompt_of(args: argparse.Namespace) -> str | None:
    prompt: str | None = read_text(args.prompt_file) if args.prompt_file else args.prompt
    if prompt == "":
        raise ValueError(f"{args.prompt_file or '--prompt'} is empty; expected some text")
    if prompt is not None and re.search("[\ud800-\udfff]", prompt):
        raise ValueError("--prompt has bytes that are not valid in this locale; expected UTF-8")
    return prompt


def _json_prompt(place: str, line: str) -> str:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{place} is not valid JSON: {error}") from None
    prompt = value.get("prompt") if isinstance(value, dict) else value
    if not isinstance(prompt, str) or not prompt or re.search("[\ud800-\udfff]", prompt):
        raise ValueError(f'{place} has no text; expected a string, or an object with a "prompt"')
    return prompt


def read_prompts(path: Path) -> dict[str, str]:
    """One for each line that is not blank, under the name that errors give it."""
    numbered = enumerate(read_text(path).split("\n"), 1)
    lines = {f"{path}, line {number}": line for number, line in numbered if line.strip()}
    if not lines:
        raise ValueError(f"{path} is empty; expected a prompt on each line")
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        return {place: _json_prompt(place, line) for place, line in lines.items()}
    return lines
