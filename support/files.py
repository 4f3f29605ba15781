"""Reading text and writing files, so that a kill or a full disk loses nothing."""

import gzip
import hashlib
import json
import os
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

lazy import platformdirs

from .console import InputError, Row

MAX_LINE = 1_000_000  # characters in a line or a CSV cell
NOT_TEXT = {
    ".parquet": "a Parquet file",
    ".arrow": "an Arrow file",
    ".feather": "an Arrow file",
    ".xlsx": "an Excel workbook",
    ".xls": "an Excel workbook",
    ".ods": "a spreadsheet",
    ".pkl": "a pickle",
    ".pickle": "a pickle",
    ".sqlite": "a database",
    ".db": "a database",
    ".h5": "an HDF5 file",
    ".pdf": "a PDF",
    ".docx": "a Word file",
    ".zip": "an archive",
    ".tar": "an archive",
    ".tgz": "an archive",
}


def cache_folder() -> Path:
    return Path(os.environ.get("CROSSMODAL_CACHE") or platformdirs.user_cache_dir("crossmodal"))


def digest(*parts: object) -> str:
    """32 hex digits that change whenever any of the parts does."""
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


def batched[T](items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def plain_name(path: Path) -> Path:
    """A file's name in lowercase, without .gz."""
    return Path(path.name.lower().removesuffix(".gz"))


def refuse_if_not_text(path: Path) -> None:
    kind = NOT_TEXT.get(plain_name(path).suffix)
    if kind == "an archive":
        raise InputError(f"{path}: is an archive; unpack it and name the folder")
    if kind:
        raise InputError(f"{path}: is {kind}, which is not read; export it as CSV or JSON Lines")


@contextmanager
def reading(path: Path | None, newline: str | None = None) -> Iterator[IO[str]]:
    """A UTF-8 file, gzipped or not, or standard input for None."""
    name = path or "standard input"
    if path:
        refuse_if_not_text(path)
    try:
        if path and path.suffix.lower() == ".gz":
            file = gzip.open(path, "rt", encoding="utf-8-sig", newline=newline)  # noqa: SIM115
        else:
            source = path or os.dup(sys.stdin.fileno())
            file = open(source, encoding="utf-8-sig", newline=newline)  # noqa: SIM115
        with file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(f"{name}: is not UTF-8 text; save it as UTF-8 ({error})") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{name}: the gzip file is cut short or damaged ({error})") from None


def bounded_lines(file: IO[str], name: object) -> Iterator[str]:
    """Lines with their endings."""
    number = 0
    while line := file.readline(MAX_LINE + 1):
        number += 1
        if len(line) > MAX_LINE:
            raise InputError(f"{name}, line {number}: over {MAX_LINE:,} characters")
        if "\0" in line:
            raise InputError(f"{name}, line {number}: is not UTF-8 text: it holds zero bytes")
        yield line


def stream_lines(path: Path | None) -> Iterator[str]:
    """Only a line feed ends a line, as sacreBLEU counts, unless the file has none at all."""
    with reading(path, newline="\n") as file:
        for index, line in enumerate(bounded_lines(file, path or "standard input")):
            if index == 0 and not line.endswith("\n"):
                yield from line.removesuffix("\r").split("\r")
            else:
                yield line.rstrip("\r\n").replace("\r", " ")


def read_lines(path: Path | None) -> list[str]:
    return list(stream_lines(path))


def read_aligned(*paths: Path) -> list[list[str]]:
    """Files whose lines belong together. Blank lines at their ends do not count."""
    texts = []
    filled = []  # the number of each file's last line that is not blank
    for path in paths:
        text = [line.strip() for line in stream_lines(path)]
        texts.append(text)
        filled.append(max((number for number, line in enumerate(text, 1) if line), default=0))
    if min(map(len, texts)) < max(filled) or not max(filled):
        counts = ", ".join(f"{path} has {count}" for path, count in zip(paths, filled))
        raise InputError(f"each file needs one line for each sentence, but {counts}")
    return [text[: max(filled)] for text in texts]


def read_json(path: Path, remedy: str) -> Row:
    """A JSON object that we wrote."""
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
    except ValueError, RecursionError:
        record = None
    if not isinstance(record, dict):
        raise InputError(f"{path}: is cut short or damaged; {remedy}")
    return record


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """A temporary name that becomes `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{path.name}")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with writing(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.writelines(line + "\n" for line in lines)


def write_json(path: Path, record: Row) -> None:
    write_lines(path, [json.dumps(record, indent=1)])


def new_path(path: Path) -> Path:
    """An --out that would overwrite nothing."""
    if path.is_file() or (path.is_dir() and any(path.iterdir())):
        raise InputError(f"{path} already exists; choose another --out")
    return path


def new_picture(path: Path) -> Path:
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
        raise InputError(f"{path}: --out must end in .png, .jpg or .webp")
    return new_path(path)
