"""Time and memory at Recipe1M's size, on generated data: python -m bench.scale [--share 0.1]"""

import json
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
import tyro

import data
from support import collection
from support.console import Row, render

RECIPES = 1_029_720
WITH_PHOTOS = 402_760
PHOTOS = 887_706
WIDTH = 772  # of quick's vectors


def write_array(path: Path, rows: Iterable[Row]) -> None:
    with path.open("w", encoding="utf-8") as file:
        separator = "["
        for row in rows:
            file.write(separator + json.dumps(row))
            separator = ",\n"
        file.write("]")


def write_recipe1m(folder: Path, share: float) -> None:
    """Nine ingredients and ten steps a recipe, and two photo names for those that have any."""
    ids = [f"{number * 1_000_003:010x}" for number in range(int(share * RECIPES))]
    text = {
        "title": "Worlds Best Mac and Cheese",
        "ingredients": [{"text": "1 1/2 cups all-purpose flour"}] * 9,
        "instructions": [{"text": "Bring a large pot of salted water to a boil, and cook."}] * 10,
        "partition": "train",
    }
    names = {"ingredients": [{"text": "all - purpose flour"}] * 9, "valid": [True] * 9}
    photographed = ids[: int(share * WITH_PHOTOS)]
    photos = ({"id": x, "images": [{"id": f"{x}a.jpg"}, {"id": f"{x}b.jpg"}]} for x in photographed)
    write_array(folder / "layer1.json", ({"id": x, **text} for x in ids))
    write_array(folder / "layer2.json", photos)
    write_array(folder / "det_ingrs.json", ({"id": x, **names} for x in ids))


def read(folder: Path, share: float) -> None:
    data.read_recipes(folder)


def save_collection(folder: Path, share: float) -> None:
    def parts(count: int) -> Iterator[torch.Tensor]:
        for start in range(0, count, 50_000):
            yield torch.rand(min(50_000, count - start), WIDTH)

    entry = {"id": "000018c8a5", "title": "Worlds Best Mac and Cheese", "photo": "photos/" * 10}
    shelves = {}
    for side, whole in {"recipes": WITH_PHOTOS, "photos": PHOTOS}.items():
        count = int(share * whole)
        shelves[side] = collection.shelf(parts(count), count, [entry] * count)
    collection.save(shelves, folder / "collection.safetensors")


def search(folder: Path, share: float) -> None:
    collection.load(folder / "collection.safetensors")["photos"].nearest(torch.rand(1, WIDTH), 5)


def measured(job: Callable[[Path, float], None], folder: Path, share: float) -> Row:
    start = time.perf_counter()
    job(folder, share)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return {"job": job.__name__, "seconds": time.perf_counter() - start, "peak GB": peak}


def main(share: float = 1.0) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        write_recipe1m(Path(folder), share)
        for job in (read, save_collection, search):
            with multiprocessing.get_context("spawn").Pool(1) as fresh_process:
                rows.append(fresh_process.apply(measured, (job, Path(folder), share)))
    print(render({"scale": rows}))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
