"""What `search` looks through: half-precision vectors, each with a line of JSON about it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from . import checkpoints, devices
from .console import Row

BLOCK = 16_384  # vectors widened to float32 at a time


@dataclass
class Shelf:
    """The recipes or the photos."""

    vectors: Tensor  # (entries, width)
    text: Tensor  # bytes: a line for each entry

    def __post_init__(self) -> None:
        self.ends = np.flatnonzero(self.text.numpy() == ord("\n"))

    def entry(self, index: int) -> Row:
        start = self.ends[index - 1] + 1 if index else 0
        return json.loads(self.text[start : self.ends[index]].numpy().tobytes())

    def nearest(self, queries: Tensor, top: int) -> list[list[Row]]:
        """For each query, the entries with the largest dot products."""
        hits = []
        for part in queries.split(64):
            blocks = self.vectors.split(BLOCK)
            scores = torch.cat([part @ block.to(devices.DEVICE).float().T for block in blocks], 1)
            best = scores.topk(min(top, len(self.vectors)))
            for values, indices in zip(best.values.tolist(), best.indices.tolist()):
                hits.append([{"score": x, **self.entry(i)} for x, i in zip(values, indices)])
        return hits


def as_text(entries: Iterable[Row]) -> Tensor:
    text = bytearray()
    for entry in entries:
        text += json.dumps(entry).encode() + b"\n"
    return torch.frombuffer(text, dtype=torch.uint8)


def shelf(parts: Iterable[Tensor], count: int, entries: Iterable[Row]) -> Shelf:
    """Vectors arrive a part at a time, and are never all held in float32."""
    vectors = torch.empty(0)
    filled = 0
    for part in parts:
        if filled == 0:
            vectors = torch.empty(count, part.shape[1], dtype=torch.float16)
        vectors[filled : filled + len(part)] = part
        filled += len(part)
    return Shelf(vectors, as_text(entries))


def save(shelves: dict[str, Shelf], path: Path) -> None:
    tensors = {}
    for side, one in shelves.items():
        tensors[side] = one.vectors
        tensors[f"{side} text"] = one.text
    checkpoints.save_tensors(path, tensors, "collection")


def load(path: Path) -> dict[str, Shelf]:
    tensors, record = checkpoints.load_tensors(path, "collection")
    shelves = {}
    for side in {"recipes", "photos"} & set(tensors):
        in_header = record["format"] == 1
        text = as_text(record["entries"][side]) if in_header else tensors[f"{side} text"]
        shelves[side] = Shelf(tensors[side], text)
    return shelves


def with_photos(hits: list[Row], shelves: dict[str, Shelf]) -> list[Row]:
    """Each hit with a photo of its recipe, if it has one."""
    wanted = {hit["id"] for hit in hits if "photo" not in hit}
    found: dict[str, Row] = {}
    if wanted and "photos" in shelves:
        for entry in map(shelves["photos"].entry, range(len(shelves["photos"].vectors))):
            if entry["id"] in wanted:
                found.setdefault(entry["id"], entry)
    return [found.get(hit["id"], {}) | hit for hit in hits]
