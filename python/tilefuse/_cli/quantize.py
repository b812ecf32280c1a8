"""Quantize a model and save it. Reports the size, the speed and the loss in quality."""

import argparse
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import tilefuse
from tilefuse._cli import info
from tilefuse._cli.arguments import DTYPE_BYTES, add_threads, read_text, whole_number
from tilefuse._cli.output import print_json, print_table, progress_bar, remark
from tilefuse._files.access import check_new_folder
from tilefuse._text import format_bytes
from tilefuse._weights import DEFAULT_GROUP_SIZE, SCHEMES

WINDOW = 512
TIMED_PROMPT_TOKENS = 256
TIMED_NEW_TOKENS = 32


@dataclass(frozen=True)
class Result:
    bytes: int
    prompt_tokens_per_second: float
    new_tokens_per_second: float | None
    perplexity: float | None


def _group_size(text: str) -> int:
    size = -1 if text == "-1" else whole_number(32, 1 << 30)(text)
    if size > 0 and size % 32:
        raise argparse.ArgumentTypeError(f"got {text!r}; expected a multiple of 32, or -1")
    return size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--scheme", choices=SCHEMES, default="w8a8", help="default: w8a8")
    parser.add_argument(
        "--group-size", type=_group_size, help="for 4 bits; -1 is a whole row; default: 128"
    )
    parser.add_argument(
        "--keep", action="append", metavar="NAME", help="a module to leave as it is; may repeat"
    )
    parser.add_argument("--text", type=Path, metavar="FILE", help="to measure the quality on")
    parser.add_argument(
        "--max-tokens",
        type=whole_number(2, 1 << 24),
        default=8192,
        help="of that text; default: 8192",
    )
    parser.add_argument("--dtype", choices=DTYPE_BYTES, help="default: the checkpoint's")
    add_threads(parser)


def _predict(name: str, model: Any, ids: list[int]) -> tuple[float | None, list[int]]:
    """The perplexity, and the likeliest token at each place. Windows share only one token."""
    import torch

    from tilefuse._cli import models

    window = min(WINDOW, models.context_limit(model))
    loss, likeliest = 0.0, []
    with progress_bar() as bar, torch.no_grad():
        for start in bar.track(range(0, len(ids) - 1, window), description=name):
            part = torch.tensor(ids[start : start + window + 1])
            logits = model(part[None, :-1], use_cache=False).logits[0].float()
            loss += float(torch.nn.functional.cross_entropy(logits, part[1:], reduction="sum"))
            likeliest += logits.argmax(-1).tolist()
    return math.exp(min(loss / len(likeliest), 700)) if likeliest else None, likeliest


def _measure(name: str, model: Any, ids: list[int]) -> tuple[Result, list[int]]:
    from tilefuse._cli import models
    from tilefuse._files.model import stored_values

    room = models.context_limit(model)
    prompt = [i % model.config.vocab_size for i in range(min(TIMED_PROMPT_TOKENS, room // 2))]
    count = min(TIMED_NEW_TOKENS, room - len(prompt))
    runs = [models.generate(model, prompt, count, min_new_tokens=count) for _ in range(2)]
    perplexity, likeliest = _predict(name, model, ids)
    sizes = {id(value): value.nbytes for value in stored_values(model).values()}
    result = Result(
        bytes=sum(sizes.values()),
        prompt_tokens_per_second=len(prompt) / min(run.prompt_seconds for run in runs),
        new_tokens_per_second=max(run.tokens_per_second or 0 for run in runs) or None,
        perplexity=perplexity,
    )
    return result, likeliest


def _print(title: str, scheme: str, before: Result, after: Result, agreement: float | None) -> None:
    rows = [
        (
            "size",
            format_bytes(before.bytes),
            format_bytes(after.bytes),
            f"{after.bytes / before.bytes:.2f}x",
        )
    ]
    for label, field in (
        ("prompt tokens/s", "prompt_tokens_per_second"),
        ("new tokens/s", "new_tokens_per_second"),
    ):
        old, new = getattr(before, field), getattr(after, field)
        if old and new:
            rows.append((label, f"{old:.1f}", f"{new:.1f}", f"{new / old:.2f}x"))
    if before.perplexity and after.perplexity:
        change = f"{after.perplexity / before.perplexity - 1:+.2%}"
        rows.append(("perplexity", f"{before.perplexity:.3f}", f"{after.perplexity:.3f}", change))
        rows.append(("same likeliest token", "", f"{agreement:.1%}", ""))
    print_table(title, rows, ("", "original, optimized", scheme, "change"))


def run(args: argparse.Namespace) -> None:
    if args.group_size is not None and args.scheme.startswith("w8"):
        raise ValueError(f"--group-size was given with {args.scheme}; it is for w4a8 and w4a16")
    folder = args.out.expanduser()
    check_new_folder(folder)
    text = read_text(args.text) if args.text else ""

    import torch

    from tilefuse._cli import models

    if args.threads:
        torch.set_num_threads(args.threads)
    source = models.Source.named(args.model)
    tokenizer = source.tokenizer()
    ids = tokenizer.encode(text)[: args.max_tokens] if text else []
    if args.text and len(ids) < 2:
        raise ValueError(f"{args.text} has {len(ids)} tokens; expected at least 2")
    model = tilefuse.optimize(source.model(args.dtype), verbose=False)
    before, expected = _measure("original", model, ids)
    options: dict[str, Any] = {
        "group_size": args.group_size or DEFAULT_GROUP_SIZE,
        "keep": args.keep or (),
    }
    tilefuse.optimize(model, quantize=args.scheme, verbose=not args.json, **options)
    after, found = _measure(args.scheme, model, ids)
    tilefuse.save(model, folder, tokenizer=tokenizer)

    agreement = sum(map(int.__eq__, expected, found)) / len(found) if found else None
    machine = info.facts()
    if args.json:
        facts = {
            "model": source.name,
            "out": str(folder),
            "scheme": args.scheme,
            "machine": machine,
        }
        quality = {"tokens": len(found), "agreement": agreement}
        return print_json(
            facts | quality | {"original": asdict(before), "quantized": asdict(after)}
        )
    title = f"{source.name} on {info.describe(machine)}"
    _print(title, args.scheme, before, after, agreement)
    note = (
        f"Quality is over {len(found)} tokens."
        if found
        else "Give --text FILE to measure the quality."
    )
    return remark(f"Saved to {folder}. {note}")
