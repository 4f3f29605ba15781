"""Time and memory at Recipe1M's size, on generated files: python -m bench.scale [--share 0.1]"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import tyro

import data
import evaluate
from bench.races import TEST_PAIRS, write_recipe1m
from bench.speed import watched


def measure(job: str, call: Callable[[], Any]) -> data.Row:
    return dict(zip(("job", "seconds", "peak GB"), (job, *watched(call))))


def main(share: float = 1.0) -> None:
    pairs = int(share * TEST_PAIRS)
    rows = [measure(f"rank {pairs} pairs", lambda: evaluate.ranks(*torch.randn(2, pairs, 1024)))]
    with tempfile.TemporaryDirectory() as folder:
        write_recipe1m(Path(folder), share)
        size = Path(folder, "layer1.json").stat().st_size / 1e9
        rows.append(measure(f"read a layer1.json of {size:.2f} GB", lambda: data.read_recipes(folder)))
    print(data.render({"scale": rows}))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
