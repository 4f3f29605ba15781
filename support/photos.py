"""Opening photos, finding them by name, and telling them apart by their bytes."""

import functools
import hashlib
import math
import os
import re
import sqlite3
import threading
import time
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import filelock
from PIL import Image, ImageOps
lazy import numpy as np

from . import files
from .console import InputError, progress

Photo = Path | str | Image.Image

MAX_PIXELS = 210_000_000
GIANT = 25_000_000  # pixels. Larger photos are decoded one at a time, and reduced at once
ONE_GIANT = threading.Lock()
ORIENTATION = 0x0112  # the EXIF tag
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Opening


def in_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """A parallel map, for work such as decoding and hashing that releases the interpreter lock."""
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        return list(pool.map(function, items))


def read(photo: Photo, size: int = 512) -> Image.Image:
    """An upright RGB image. A large JPEG is decoded at the smallest scale that covers `size`."""
    if isinstance(photo, Image.Image):
        return upright_rgb(photo)
    Image.MAX_IMAGE_PIXELS = None  # replaced by the check below, which only reads the header
    try:
        with Image.open(photo) as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"more than {MAX_PIXELS:,} pixels")
            file.draft("RGB", (size, size))
            if file.width * file.height <= GIANT:
                return upright_rgb(file)
            with ONE_GIANT, closing(file):
                return upright_rgb(file)
    except FileNotFoundError:
        raise InputError(f"{photo}: missing photo") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"{photo}: unreadable photo ({error})") from None


def upright_rgb(image: Image.Image) -> Image.Image:
    image.load()
    turn = UPRIGHT.get(image.getexif().get(ORIENTATION, 1))
    if image.mode in ("I", "F"):  # 32 bits have no agreed range, so the photo's own is used
        low, high = image.getextrema()
        if not (isinstance(low, int | float) and isinstance(high, int | float) and high > low):
            raise ValueError("a 32-bit image with no range of values")
        scale = 255 / (high - low)
        offset = -low * scale
        image = image.point(lambda value: value * scale + offset).convert("L")
    image = reduced(image) if image.width * image.height > GIANT else rgb(image)
    return image if turn is None else image.transpose(turn)


def rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        image = image.convert("I").point(lambda value: value / 256).convert("L")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # or its rotation could be applied twice
    return image


def reduced(image: Image.Image) -> Image.Image:
    """A giant in RGB at under 25 megapixels, made strip by strip so that it is never copied."""
    factor = math.ceil(math.sqrt(image.width * image.height / GIANT))
    small = Image.new("RGB", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    for top in range(0, image.height, 64 * factor):
        strip = image.crop((0, top, image.width, min(image.height, top + 64 * factor)))
        small.paste(rgb(strip).reduce(factor), (0, top // factor))
    return small


def square(image: Image.Image, size: int) -> Image.Image:
    return ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC)


def as_paths(sources: Sequence[Photo]) -> list[Path]:
    """Their paths, if all are files."""
    paths = [Path(source) for source in sources if not isinstance(source, Image.Image)]
    return paths if len(paths) == len(sources) else []


def nearest(image: Image.Image, candidates: Sequence[Image.Image]) -> int:
    """The place of the candidate whose pixels differ least."""
    differences = np.array(candidates) - np.asarray(image, np.float32)
    return int(np.square(differences).sum((1, 2, 3)).argmin())


def save(image: Image.Image, path: Path) -> None:
    with files.writing(path) as partial:
        image.save(partial)


# Telling apart


def inspect(paths: Sequence[Path]) -> dict[Path, str | InputError]:
    """For each photo, the digest of its bytes, or why it cannot be used.

    Sound photos are remembered in the cache, so an unchanged file is decoded and hashed once,
    ever. Of several processes, one does the work while the others wait for the lock.
    """
    memory = files.cache_folder() / "photos.sqlite"
    memory.parent.mkdir(parents=True, exist_ok=True)
    found: dict[Path, str | InputError] = {}
    try:
        with filelock.FileLock(f"{memory}.lock"), closing(sqlite3.connect(memory)) as known:
            known.execute("CREATE TABLE IF NOT EXISTS photos (stamp TEXT PRIMARY KEY, digest TEXT)")
            new = []
            for path in dict.fromkeys(paths):
                stamp = stamp_of(path)
                row = known.execute("SELECT digest FROM photos WHERE stamp = ?", [stamp]).fetchone()
                if row:
                    found[path] = row[0]
                else:
                    new.append((path, stamp))
            for part in progress(files.batched(new, 512), f"Checking {len(new)} photos"):
                verdicts = in_threads(inspect_one, [path for path, _ in part])
                for (path, stamp), verdict in zip(part, verdicts):
                    found[path] = verdict
                    if stamp and isinstance(verdict, str):
                        known.execute("REPLACE INTO photos VALUES (?, ?)", [stamp, verdict])
                known.commit()
    except sqlite3.DatabaseError as error:
        raise InputError(f"{memory}: {error}; it is safe to delete") from None
    return found


def stamp_of(path: Path) -> str:
    """Changes whenever the file does. A file just written has none: it may change within a tick."""
    try:
        status = os.stat(path)
    except OSError, ValueError:
        return ""
    if time.time() - status.st_ctime < 2:
        return ""
    times = f"{status.st_ctime_ns} {status.st_mtime_ns}"
    return f"{os.path.basename(path)!a} {status.st_ino} {status.st_size} {times}"


def inspect_one(path: Path) -> str | InputError:
    try:
        read(path, 8)
    except InputError as error:
        return error
    return hash_bytes(path)


def hash_bytes(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:32]


def digests(paths: Sequence[Path]) -> list[str]:
    """Of photos that must all be sound."""
    found = inspect(paths)
    for verdict in found.values():
        if isinstance(verdict, InputError):
            raise verdict
    return [str(found[path]) for path in paths]


# Finding


def walk(folder: Path) -> Iterator[Path]:
    """Every file that is not hidden. Links are followed, but no folder is entered twice."""
    entered = set()
    for root, folders, names in os.walk(folder, followlinks=True):
        place = os.path.realpath(root)
        if place in entered:
            folders.clear()
            continue
        entered.add(place)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(root, name) for name in sorted(names) if not name.startswith("."))


def under(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder")
    endings = {*Image.registered_extensions(), ".heic"} - {".pdf", ".h5", ".hdf"}
    return sorted(path for path in walk(folder) if path.suffix.lower() in endings)


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class Finder:
    """Finds the photo that a list names, anywhere under a folder, in any case or extension."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @functools.cached_property
    def index(self) -> dict[tuple[str, str], list[Path]]:
        """(the folder's name or "", stem) -> photos"""
        index = defaultdict(list)
        for path in under(self.folder):
            stem = folded(path.stem)
            flickr_id = re.sub(r"^(\d+)_[0-9a-f]{10}$", r"\1", stem)  # without Flickr's secret
            for name in {stem, flickr_id}:
                for parent in {"", folded(path.parent.name)}:
                    index[parent, name].append(path)
        return index

    def __call__(self, name: str) -> Path:
        """The path need not exist."""
        path = self.folder / name
        if os.path.isfile(path):
            return path
        name = name.strip('"')  # as Windows copies a path
        name = re.sub(r"#\d+$", "", name)  # Ambiguous COCO's names end in #id
        name = re.sub(r"^https?://.*/([^/?]+)(\?.*)?$", r"\1", name)  # saved from the web
        plain = Path(name.replace("\\", "/"))
        if os.path.isfile(self.folder / plain):
            return self.folder / plain
        parent = "" if plain.is_absolute() else folded(plain.parent.name)
        found = self.index.get((parent, folded(plain.name)))
        found = found or self.index.get((parent, folded(plain.stem)))
        if not found:
            return self.folder / plain
        for other in found[1:]:
            if hash_bytes(other) != hash_bytes(found[0]):
                raise InputError(f"the photo name {name!r} fits both {found[0]} and {other}")
        del found[1:]  # they are copies, and need not be compared again
        return found[0]
