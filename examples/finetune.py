"""Fine-tunes a small language model twice, stock and optimized, and plots both losses.

It learns the reference that comes with Python's `help`. Needs 'tilefuse[bench]'.
"""

import argparse
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilefuse


def batches(model_name: str, steps: int, tokens: int) -> Any:
    ids = AutoTokenizer.from_pretrained(model_name)("".join(topics.values()), verbose=False)
    windows = torch.tensor(ids.input_ids).unfold(0, tokens, tokens)
    return windows[torch.randint(len(windows), (steps, 1), generator=torch.manual_seed(0))]


def train(model: Any, data: Any) -> tuple[list[float], float]:
    """Returns each step's loss, and the seconds that a step takes."""
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)
    losses, start = [], time.perf_counter()
    for ids in data:
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, (time.perf_counter() - start) / len(data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--tokens", type=int, default=256, help="in each step")
    parser.add_argument("--plot", type=Path, default=Path("finetune.png"))
    args = parser.parse_args()
    if args.steps < 1 or args.tokens < 2:
        parser.error("expected --steps of 1 or more, and --tokens of 2 or more")
    if not args.plot.parent.is_dir():
        parser.error(f"--plot is {args.plot}; expected a file in a folder that exists")

    data = batches(args.model, args.steps, args.tokens)
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, color, width in (("PyTorch", "#9fd0d8", 5), ("tilefuse", "#d1495b", 1.5)):
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        if name == "tilefuse":
            tilefuse.optimize(model, verbose=False)
        losses, seconds = train(model, data)
        print(f"{name}: loss {losses[0]:.4f} to {losses[-1]:.4f}, {seconds:.2f} s a step")
        label = f"{name}, {seconds:.2f} s a step"
        axes.plot(range(1, len(losses) + 1), losses, color=color, linewidth=width, label=label)
    axes.set(xlabel="step", ylabel="loss")
    axes.set_title(args.model, parse_math=False)
    axes.legend(frameon=False)
    figure.savefig(args.plot, dpi=100)


if __name__ == "__main__":
    main()
