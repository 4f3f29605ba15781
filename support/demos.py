"""The demo sets, drawn from a seed on first use."""

import functools
import random
import tempfile
from collections.abc import Callable
from pathlib import Path

import filelock

from . import dishes, files, scenes
from .console import note

WRITERS: dict[str, Callable[[Path, random.Random], None]] = {
    "dishes": dishes.write,
    "dishes-one-photo": functools.partial(dishes.write, photos_each=1),
    "dishes-biased": functools.partial(dishes.write, photos_each=1, biased=True),
    "scenes": scenes.write,
    "scenes-crowded": functools.partial(scenes.write, crowded=True, training=100),
    "scenes-complete": functools.partial(scenes.write, complete=True),
}


def folder(name: str, root: Path | None = None) -> Path:
    root = root or files.cache_folder() / "demo-1"
    root.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(root / ".lock"), tempfile.TemporaryDirectory(dir=root) as scratch:
        if not (root / name).exists():
            WRITERS[name](Path(scratch, name), random.Random(name))
            Path(scratch, name).rename(root / name)
    note(f"The drawn demo set '{name}' is in {root / name}")
    return root / name
