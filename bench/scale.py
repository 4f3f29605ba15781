"""Time and memory at Recipe1M's size, on generated files: python -m bench.scale [--share 0.1]"""

import json
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import tyro

import data
import evaluate
from bench.speed import peak_gigabytes

RECIPES, WITH_PHOTOS, TEST_PAIRS = 1_029_720, 402_760, 51_303


def write_array(path: Path, rows: Iterable[data.Row]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(("," if i else "[") + json.dumps(row) + "\n" for i, row in enumerate(rows))
        file.write("]")


def write_recipe1m(folder: Path, share: float) -> None:
    """Nine ingredients and ten steps a recipe, and two photo names for those that have any."""
    ids = [f"{i * 1_000_003:010x}" for i in range(int(share * RECIPES))]
    text = {"ingredients": [{"text": "1 1/2 cups all-purpose flour"}] * 9, "title": "Worlds Best Mac and Cheese"}
    text["instructions"] = [{"text": "Bring a large pot of salted water to a boil, and cook until tender."}] * 10
    names = {"ingredients": [{"text": "all - purpose flour"}] * 9, "valid": [True] * 9}
    photographed = ids[: int(share * WITH_PHOTOS)]
    write_array(folder / "layer1.json", ({"id": id_, "partition": "train", **text} for id_ in ids))
    write_array(
        folder / "layer2.json", ({"id": x, "images": [{"id": f"{x}{n}.jpg"} for n in "ab"]} for x in photographed)
    )
    write_array(folder / "det_ingrs.json", ({"id": id_, **names} for id_ in ids))


def measure(job: str, call: Callable[[], Any]) -> data.Row:
    start = time.perf_counter()
    return {"job": job, "peak GB": peak_gigabytes(call), "seconds": time.perf_counter() - start}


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
