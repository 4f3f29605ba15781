"""The feature cache: what a frozen model makes of a photo or a text is computed once, ever.

A row is filed under the digest of its item's content, in a folder named for the computation,
so it cannot go stale. Rows are written before their keys, so a kill loses one batch at most.
"""

import json
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import filelock
import numpy as np
import torch
from torch import Tensor

from . import devices, files, photos
from .console import RANK, WORLD, InputError, progress

KEY_LENGTH = 32


class Rows(Protocol):
    """Anything that gives a tensor for some rows."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: np.ndarray | slice, /) -> Tensor: ...


@dataclass
class Features:
    """Rows of a memory-mapped float16 file, read only when indexed."""

    store: np.ndarray
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: np.ndarray | slice) -> Tensor:
        return devices.to_device(torch.from_numpy(np.take(self.store, self.rows[index], axis=0)))


class Store:
    """One computation's rows on disk, which several processes may fill at once."""

    def __init__(self, name: str) -> None:
        folder = files.cache_folder() / "features" / name
        folder.mkdir(parents=True, exist_ok=True)
        self.keys_file = folder / "keys"
        self.rows_file = folder / "rows.f16"
        self.shape_file = folder / "shape.json"
        self.lock = filelock.FileLock(folder / "lock")
        self.row_of: dict[str, int] = {}
        self.count = 0  # of the rows that `row_of` has seen
        self.shape: list[int] = []  # of one row

    def refresh(self) -> None:
        """Read the keys that are new. A key without its row, or a row without its key, is cut."""
        with self.lock, self.keys_file.open("a+b") as keys, self.rows_file.open("ab") as rows:
            try:
                self.shape = json.loads(self.shape_file.read_text())
                row_bytes = 2 * math.prod(self.shape)
                whole = min(keys.tell() // KEY_LENGTH, rows.tell() // row_bytes)
            except FileNotFoundError, ValueError:
                row_bytes = whole = 0
            if (keys.tell(), rows.tell()) != (whole * KEY_LENGTH, whole * row_bytes):
                keys.truncate(whole * KEY_LENGTH)
                rows.truncate(whole * row_bytes)
            if whole < self.count:
                raise InputError(f"{self.rows_file} was cut while in use; run the command again")
            keys.seek(self.count * KEY_LENGTH)
            for row in range(self.count, whole):
                self.row_of.setdefault(keys.read(KEY_LENGTH).decode("latin-1"), row)
            self.count = whole

    def add(self, keys: Sequence[str], values: np.ndarray) -> None:
        with self.lock:
            self.refresh()
            if self.count == 0:
                files.write_lines(self.shape_file, [json.dumps(values.shape[1:])])
            with self.rows_file.open("ab") as rows:
                rows.write(values.tobytes())
                rows.flush()
                os.fsync(rows.fileno())
            with self.keys_file.open("a") as file:
                file.writelines(keys)
            self.refresh()


def cached[T](
    name: str,
    keys: Sequence[str],
    items: Sequence[T],
    compute: Callable[[Sequence[T]], Tensor],
    batch: int,
) -> Features:
    """Each process starts with its own share of the batches, then takes any that are left."""
    store = Store(name)
    store.refresh()
    missing = {key: item for key, item in zip(keys, items) if key not in store.row_of}
    batches = files.batched(list(missing), batch)
    order = sorted(range(len(batches)), key=lambda index: (index - RANK) % WORLD)
    for index in progress(order, f"Caching {len(missing)} features"):
        wanted = [key for key in batches[index] if key not in store.row_of]
        if not wanted:
            continue
        with torch.no_grad():
            values = compute([missing[key] for key in wanted]).half().cpu().numpy()
        if not np.isfinite(values).all():
            raise InputError(f"the encoder gave NaN or overflowed near {missing[wanted[0]]}")
        store.add(wanted, values)
    mapped = np.memmap(store.rows_file, np.float16, "r", shape=(store.count, *store.shape))
    return Features(mapped, np.array([store.row_of[key] for key in keys]))


def of_photos(
    name: str, paths: Sequence[Path], compute: Callable[[Sequence[Path]], Tensor], batch: int = 16
) -> Features:
    return cached(name, photos.digests(paths), paths, compute, batch)


def of_texts(
    name: str, texts: Sequence[str], compute: Callable[[Sequence[str]], Tensor], batch: int = 32
) -> Features:
    return cached(name, [files.digest(text) for text in texts], texts, compute, batch)


def of_any_photos(
    name: str,
    sources: Sequence[photos.Photo],
    compute: Callable[[Sequence[photos.Photo]], Tensor],
    batch: int = 16,
) -> Rows:
    """Files go through the cache. Images in memory are computed, at the cache's precision."""
    if paths := photos.as_paths(sources):
        return of_photos(name, paths, compute, batch)
    return torch.cat([compute(part) for part in files.batched(sources, batch)]).half()
