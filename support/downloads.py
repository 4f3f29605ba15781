"""Fetching the public data sets. A broken transfer carries on where it stopped."""

import hashlib
import http.client
import shutil
import tempfile
import time
import urllib.error
import urllib.request
import zipfile
import zlib
from pathlib import Path

from tqdm import tqdm

from .console import InputError, first_line, note

KAGGLE = (
    "https://www.kaggle.com/api/v1/datasets/download/"
    "pes12017000148/food-ingredients-and-recipe-dataset-with-images"
)
FLICKR8K = "https://github.com/jbrownlee/Datasets/releases/download/Flickr8k/Flickr8k_Dataset.zip"
MULTI30K = (
    "https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/"
)
MULTI30K_SPLITS = {  # the languages, and the SHA-256 of the files joined as `multi30k_files` lists
    "train": ("en de fr cs", "9289ac690bc484e0dcc46538ab43b5d179355d2bfdeabba5307412a2b54b4237"),
    "val": ("en de fr cs", "05daaf22456ea29120cad5a50df18a23a3efce160b8b00f460687882e7340247"),
    "test_2016_flickr": (
        "en de fr cs",
        "4c599ef495f8244c1ffabfa503b7c3e1934cbb9a786881ed5ba3b6c828bb1a7f",
    ),
    "test_2017_flickr": (
        "en de fr",
        "74272aadb8b00921febc88138bab54469a8255d022c43e97665b7d8f88d1dad7",
    ),
    "test_2017_mscoco": (
        "en de fr",
        "a9c13969ddd165c0d7a0a514b37736952090c28204e4e3451ce0a014a23e5630",
    ),
    "test_2018_flickr": (
        "en de fr cs",
        "8295de91cb780a57205ea0ddcc2faa00df0b61b3c5ed6c7fcd68c3ec7e10f464",
    ),
}
RECIPE_SPLIT = Path(__file__).with_name("recipe_split.txt")
ATTEMPTS = 5
MAX_UNPACKED = 8_000_000_000  # bytes


def fetch(url: str, path: Path) -> None:
    """Download to `path`, by way of a .part file that the next attempt, or run, continues."""
    partial = path.with_name(path.name + ".part")
    path.parent.mkdir(parents=True, exist_ok=True)
    for attempt in range(ATTEMPTS):
        try:
            continue_download(url, partial)
            partial.replace(path)
            return
        except (OSError, http.client.HTTPException) as error:
            reason = first_line(error)
            status = error.code if isinstance(error, urllib.error.HTTPError) else 0
            if status == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                partial.unlink()
            elif status in (401, 403, 404):
                break
            time.sleep(attempt)
    raise InputError(
        f"cannot fetch {url} ({reason}). The same command carries on; "
        f"or fetch it by hand, save it as {path}, and run the command again"
    )


def continue_download(url: str, partial: Path) -> None:
    have = partial.stat().st_size if partial.exists() else 0
    request = urllib.request.Request(url, headers={"Range": f"bytes={have}-"} if have else {})
    with urllib.request.urlopen(request, timeout=60) as response:
        resumed = response.status == http.HTTPStatus.PARTIAL_CONTENT
        bar = tqdm(total=response.length, unit="B", unit_scale=True, delay=2, leave=False)
        with bar, partial.open("ab" if resumed else "wb") as file:
            while block := response.read(2**16):
                bar.update(file.write(block))
        if response.length:
            raise ConnectionError(f"the connection closed {response.length:,} bytes early")


def unpack(url: str, archive: Path) -> None:
    """Fetch a zip file unless it is there, and unpack it beside itself. No file is overwritten."""
    if not archive.exists():
        note(f"Fetching {url}")
        fetch(url, archive)
    try:
        with zipfile.ZipFile(archive) as zipped:
            members = [x for x in zipped.infolist() if not x.filename.startswith("__MACOSX")]
            if sum(member.file_size for member in members) > MAX_UNPACKED:
                raise zipfile.BadZipFile("far larger than the data set")
            with tempfile.TemporaryDirectory(dir=archive.parent, prefix=".") as scratch:
                for member in members:
                    unpacked = Path(zipped.extract(member, scratch))  # checks its CRC
                    target = archive.parent / unpacked.relative_to(scratch)
                    if not (member.is_dir() or target.exists()):
                        target.parent.mkdir(parents=True, exist_ok=True)
                        shutil.move(unpacked, target)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(
            f"{archive}: is not a sound zip file ({error}); delete it and run the command again, "
            f"or fetch {url} by hand and save it there"
        ) from None


def multi30k_files(split: str, languages: str) -> list[str]:
    names = [f"tok/{split}.lc.norm.tok.{language}" for language in languages.split()]
    names += [f"raw/{split}.{language}.gz" for language in languages.split()]
    return [f"data/task1/{name}" for name in (*names, f"image_splits/{split}.txt")]


def multi30k(folder: Path) -> None:
    """A split's new files stay only if all of its files pass the checksum."""
    for split, (languages, expected) in MULTI30K_SPLITS.items():
        names = multi30k_files(split, languages)
        fetched = [name for name in names if not (folder / name).exists()]
        for name in fetched:
            fetch(MULTI30K + name, folder / name)
        contents = b"".join((folder / name).read_bytes() for name in names)
        if hashlib.sha256(contents).hexdigest() != expected:
            for name in fetched:
                (folder / name).unlink()
            raise InputError(f"{folder}: the {split} files fail their checksum; use a new folder")


def recipe_splits() -> dict[str, str]:
    """id -> train, val or test, for the Kaggle recipes that our figures use."""
    lines = RECIPE_SPLIT.read_text(encoding="utf-8").splitlines()
    return dict(line.split() for line in lines if not line.startswith("#"))


def recipe_id(image_name: str) -> str:
    return hashlib.sha1(image_name.encode()).hexdigest()[:10]
