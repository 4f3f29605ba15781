"""Files in and out: the command line, the readers and the run folder.

python data.py check PATH              what a recipe collection or a parallel text holds
python data.py demo DIR                write the drawn demo sets, in the formats that the readers take
python data.py download multi30k DIR   fetch Multi30k's text
"""

import argparse
import ast
import atexit
import csv
import functools
import gc
import gzip
import hashlib
import importlib
import itertools
import json
import math
import os
import pickle
import re
import sys
import tempfile
import time
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Annotated, Any, Literal, TypeVar

import filelock
import ijson
import numpy as np
import pooch
import safetensors.torch
import torch
import torch.distributed as dist
import tyro
from PIL import Image, ImageOps
from tabulate import tabulate
from torch import Tensor, nn
from tqdm import tqdm

T = TypeVar("T")
Row = dict[str, Any]
DataFlag = Annotated[Path, tyro.conf.arg(name="data")]  # a parameter called `data` would hide this module
OptionalDataFlag = Annotated[Path | None, tyro.conf.arg(name="data")]

FORMAT = 1  # of run folders
MAX_LINE = 1_000_000  # characters in a line or a CSV cell
MAX_RECIPE = 100_000  # characters in a recipe
MAX_WORDS = 250  # in a sentence
MAX_PIXELS = 210_000_000  # in a photo
MAX_LEFT_OUT = 0.25  # the share of records that training may skip

# ------------------------------------------------- The command line -------------------------------------------------


class InputError(Exception):
    """Something the user can put right. Commands print it as one line."""


def note(message: str) -> None:
    if RANK == 0:
        tqdm.write(message, file=sys.stderr)


def progress(items: Iterable[T], label: str) -> Iterable[T]:
    """A bar with an ETA, for loops that turn out to last."""
    interval = 0.2 if sys.stderr.isatty() else 60
    return tqdm(items, label, leave=False, delay=max(2, interval), mininterval=interval, disable=RANK > 0)


def render(result: Row) -> str:
    """A result as text: lists of rows become Markdown tables."""
    parts = []
    for name, value in result.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            rows = [{k: f"{v:.4g}" if isinstance(v, float) else v for k, v in row.items()} for row in value]
            parts.append(f"{name}:\n{tabulate(rows, 'keys', 'github', disable_numparse=True)}\n")
        else:
            parts.append(f"{name}: {round(value, 3) if isinstance(value, float) else value}")
    return "\n".join(parts)


def main_of(doc: str | None, commands: dict[str, Callable[..., Any]], presets: dict[str, Any] | None = None) -> None:
    """Run the command named on the command line, `train` by default. Its parameters are its flags."""
    gc.set_threshold(200_000)  # importing transformers otherwise spends a second looking for garbage
    atexit.register(gc.freeze)  # and so does leaving
    peek = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    peek.add_argument("--json", action="store_true")
    output, args = peek.parse_known_args()
    verb = args.pop(0) if args and args[0] in commands else "train"
    if verb not in commands or (args and not args[0].startswith("-") and presets):
        print(doc, file=sys.stdout if {"-h", "--help"} & set(args) else sys.stderr)
        sys.exit(0 if {"-h", "--help"} & set(args) else 2)
    command, defaults = commands[verb], {}
    if kind := command.__annotations__.get("cfg"):
        peek.add_argument("--preset", choices=list(presets or ()))
        peek.add_argument("--data")
        given = peek.parse_known_args(args)[0]
        preset = presets and presets[given.preset or (next(iter(presets)) if given.data else "demo")]
        values = vars(preset) if issubclass(kind, type(preset)) else {}  # flags change the preset's values
        defaults["cfg"] = kind(**{k: v for k, v in values.items() if v != getattr(type(preset), k)})
    try:
        if "RANK" in os.environ:  # started by torchrun
            dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo", timeout=dist.timedelta(hours=12))
        text = f"{doc if verb == 'train' else command.__doc__}\n\nAdd --json to get the result as JSON."
        text = text.replace("\npython", "\n\npython")  # or the help would run the usage lines together
        options = tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone
        result = tyro.cli(functools.partial(command, **defaults), args=args, description=text, config=options)
        if RANK == 0 and output.json:
            print(json.dumps(result))
        elif RANK == 0:
            sys.stdout.writelines(line + "\n" for line in (result if isinstance(result, list) else [render(result)]))
    except (InputError, OSError) as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        note("Interrupted. The same command resumes.")
        sys.exit(130)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def require(cfg: Any, positive: str, shares: str = "") -> None:
    """Refuse settings that can only be mistakes: no number is negative, some are above 0, and shares are below 1."""
    for name, value in vars(cfg).items():
        if isinstance(value, int | float) and not (
            (value > 0 if name in positive.split() else value >= 0) and (value < 1 or name not in shares.split())
        ):
            raise InputError(f"--{name.replace('_', '-')} cannot be {value}")


def note_departures(cfg: Any, paper: Any) -> None:
    own = ("preset", "data", "out", "images", "seed", "src", "tgt", "score", "limit", "mask")
    changed = [f"{k} {v} (paper: {old})" for k, v in vars(cfg).items() if k not in own and v != (old := vars(paper)[k])]
    note("Departures from the paper: " + ("; ".join(changed) or "none"))


# -------------------------- Hardware: one GPU or CPU for each process that torchrun starts --------------------------

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
DEVICE = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")


@functools.cache
def fast_dtype() -> torch.dtype:
    """bfloat16 where the hardware multiplies it natively."""
    if DEVICE.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def autocast() -> torch.autocast:
    reuse_casts = DEVICE.type == "cpu"  # a CUDA graph must record them
    return torch.autocast(DEVICE.type, torch.bfloat16, fast_dtype() == torch.bfloat16, reuse_casts)


def to_device(x: Tensor) -> Tensor:
    """Copy without waiting for the GPU's queue."""
    return x.pin_memory().to(DEVICE, non_blocking=True) if DEVICE.type == "cuda" else x


def my_share(batches: Sequence[T]) -> list[T]:
    """This process's batches. The list wraps around, so that all processes take the same number of steps."""
    return [batches[i % len(batches)] for i in range(RANK, math.ceil(len(batches) / WORLD) * WORLD, WORLD)]


def average_gradients(parameters: Iterable[nn.Parameter]) -> None:
    if WORLD > 1:
        gradients = [p.grad for p in parameters if p.grad is not None]
        flat = torch.cat([g.flatten() for g in gradients]) / WORLD
        dist.all_reduce(flat)
        for gradient, part in zip(gradients, flat.split([g.numel() for g in gradients])):
            gradient.copy_(part.view_as(gradient))


def share_buffers(model: nn.Module) -> None:
    """Give every process the first one's batch-norm statistics."""
    for buffer in model.buffers() if WORLD > 1 else ():
        dist.broadcast(buffer, 0)


def barrier() -> None:
    if WORLD > 1:
        dist.barrier()


def first_only(work: Callable[[], Row]) -> Row:
    """Saving and scoring are for the first process alone, while the others wait."""
    global WORLD
    world, WORLD = WORLD, 1
    result = work() if RANK == 0 else {}
    WORLD = world
    barrier()
    return result


# ------------------------------------------------- Text and photos --------------------------------------------------


def cache_folder() -> Path:
    return Path(os.environ.get("CROSSMODAL_CACHE") or pooch.os_cache("crossmodal"))


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


def stream_lines(file: IO[str], name: object) -> Iterator[str]:
    """Lines with their endings. Only CR and LF end a line: U+2028 and the like stay inside it."""
    try:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE or "\0" in line:
                raise InputError(f"{name}, line {number}: not UTF-8 text of at most {MAX_LINE:,} characters a line")
            yield line
    except (UnicodeDecodeError, EOFError, gzip.BadGzipFile) as error:
        raise InputError(f"{name}: cannot be read as UTF-8 text; save it as UTF-8 ({error})") from None


def read_lines(path: Path | None) -> list[str]:
    """The lines of a file, of a .gz file, or of standard input for None."""
    opener: Any = gzip.open if path and path.suffix == ".gz" else open
    with opener(path or os.dup(sys.stdin.fileno()), "rt", encoding="utf-8-sig") as file:
        return [line.rstrip("\n") for line in stream_lines(file, path or "standard input")]


def read_aligned(*paths: Path) -> list[list[str]]:
    """Files whose lines belong together. Blank lines at their ends do not count."""
    texts = [[line.strip() for line in read_lines(path)] for path in paths]
    filled = [max((i + 1 for i, line in enumerate(text) if line), default=0) for text in texts]
    if min(map(len, texts)) < max(filled) or not max(filled):
        counts = ", ".join(f"{path} has {count}" for path, count in zip(paths, filled))
        raise InputError(f"each file needs one line for each sentence, but {counts}")
    return [text[: max(filled)] for text in texts]


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """A temporary name that becomes `path` only once it is whole, so a kill or a full disk loses nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{path.name}")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def new_path(path: Path) -> Path:
    if path.is_file() or (path.is_dir() and any(path.iterdir())):
        raise InputError(f"{path} already exists; choose another --out")
    return path


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with writing(path) as partial:
        partial.write_text("".join(line + "\n" for line in lines), encoding="utf-8")


def in_threads(function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """A parallel map, for work such as decoding and hashing that releases the interpreter lock."""
    workers = torch.get_num_threads()
    with ThreadPoolExecutor(workers) as pool:
        parts = pool.map(lambda part: [function(x) for x in part], batched(items, min(64, len(items) // workers + 1)))
        return [result for part in parts for result in part]


def batched(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def read_photo(path: Path, size: int = 512) -> Image.Image:
    """An upright RGB image. A large JPEG is decoded at the smallest scale that still covers `size`."""
    Image.MAX_IMAGE_PIXELS = None  # replaced by the check below, which only reads the header
    try:
        with Image.open(path) as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"more than {MAX_PIXELS:,} pixels")
            file.draft("RGB", (size, size))
            image = ImageOps.exif_transpose(file)
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"{path}: unreadable photo ({error})") from None
    if image.mode.startswith("I"):  # 16-bit grey
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def square(image: Image.Image, size: int) -> Image.Image:
    return ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC)


def read_pixels(paths: Sequence[Path], size: int) -> Tensor:
    """The photos' central squares, (photos, 3, size, size) in [-1, 1]."""
    pixels = np.stack(in_threads(lambda path: np.asarray(square(read_photo(path, size), size)), paths))
    return to_device(torch.from_numpy(pixels)).permute(0, 3, 1, 2) / 127.5 - 1


def to_images(pixels: Tensor) -> list[Image.Image]:
    arrays = ((pixels.float().clamp(-1, 1) + 1) * 127.5).round().byte().permute(0, 2, 3, 1).cpu().numpy()
    return [Image.fromarray(array) for array in arrays]


def file_digest(path: Path) -> str:
    """Remembered while the file stays as it is. One just written could change again within a tick of the clock."""
    status = os.stat(path)
    stamp = time.time_ns() if time.time() - status.st_ctime < 2 else (status.st_ctime_ns, status.st_mtime_ns)
    return bytes_digest(os.fspath(path), status.st_ino, stamp)


@functools.cache
def bytes_digest(path: str, *version: object) -> str:
    with open(path, "rb", buffering=0) as file:
        return hashlib.sha256(file.read()).hexdigest()[:32]


def photos_under(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder")
    endings = {*Image.registered_extensions(), ".heic"} - {".pdf", ".h5", ".hdf"}
    found = (Path(root, name) for root, _, names in os.walk(folder, followlinks=True) for name in names)
    return sorted(path for path in found if path.suffix.lower() in endings and not path.name.startswith("."))


class PhotoFinder:
    """Finds the photo that a list names, anywhere under a folder and whatever its letter case or extension."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @functools.cached_property
    def by_stem(self) -> dict[str, list[Path]]:
        index: dict[str, list[Path]] = {}
        for path in photos_under(self.folder):
            index.setdefault(unicodedata.normalize("NFC", path.stem).casefold(), []).append(path)
        return index

    def __call__(self, name: str) -> Path:
        """The path need not exist."""
        if os.path.isfile(path := self.folder / name):
            return path
        plain = Path(re.sub(r"#\d+$", "", name).replace("\\", "/"))  # Ambiguous COCO's names end in #id
        if os.path.isfile(self.folder / plain):
            return self.folder / plain
        key = Path(unicodedata.normalize("NFC", str(plain)).casefold())
        found = self.by_stem.get(key.name) or self.by_stem.get(key.stem, [])
        if not plain.is_absolute() and key.parent.name:  # a namesake in another folder is another photo
            found = [path for path in found if path.parent.name.casefold() == key.parent.name]
        if len(found) > 1 and len(set(map(file_digest, found))) > 1:
            raise InputError(f"the photo name {name!r} fits both {found[0]} and {found[1]}")
        return found[0] if found else self.folder / plain


def inspect_photos(paths: Sequence[Path]) -> dict[Path, str | InputError]:
    """For each photo, the digest of its bytes, or why it cannot be used."""

    def inspect(path: Path) -> str | InputError:
        try:
            read_photo(path, 8)
        except InputError as error:
            return error if os.path.isfile(path) else InputError(f"{path}: missing photo")
        return file_digest(path)

    return dict(zip(paths, in_threads(inspect, paths)))


def leave_out(problems: Sequence[str], lost: int, total: int, source: object) -> None:
    for problem in problems:
        note(f"Left out: {problem}")
    if lost > MAX_LEFT_OUT * total:
        raise InputError(f"{source}: {lost} of {total} records cannot be used; mend or remove those named above")


# ------------------ Recipes: every format yields rows, and one function turns a row into a recipe -------------------


@dataclass(slots=True)
class Recipe:
    id: str = ""
    title: str = ""
    ingredients: list[str] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    photos: list[Path] = field(default_factory=list)
    split: str = "train"
    names: list[str] | None = None  # bare ingredient names, where the data gives them


COLUMNS = {
    "id": ("id", "recipeid", ""),
    "title": ("title", "name", "recipename", "recipetitle", "recipe"),
    "ingredients": ("ingredients", "ingredient", "recipeingredient"),
    "steps": ("instructions", "steps", "directions", "method", "recipeinstructions"),
    "photos": ("images", "image", "photos", "photo", "imagename", "imagepath", "picture"),
    "split": ("split", "partition"),
}
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
UNITS = (
    "(a|about|an|and|bag|bottle|box|bunch|c|can|chopped|clove|coarsely|cold|crushed|cup|dash|diced|divided|dried|drop|"
    "extra|finely|for|fresh|freshly|g|gram|grated|ground|halved|head|inch|jar|kg|l|large|lb|lightly|liter|litre|"
    "medium|minced|ml|more|of|optional|or|ounce|oz|package|packed|peeled|piece|pinch|pint|plus|pound|qt|quart|"
    "shredded|slice|sliced|small|sprig|stalk|stick|tablespoon|taste|tbsp|teaspoon|thinly|to|tsp|virgin|whole)(e?s)?"
)


def words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_¼-¾⅐-⅞]+", text.lower())


def ingredient_names(recipe: Recipe) -> list[str]:
    """ "3/4 cup dried cranberry beans, rinsed" is "cranberry beans": no amount, unit, aside or preparation."""
    if recipe.names is None:
        recipe.names = []
        for line in recipe.ingredients:
            clauses = re.split(r"[,;:]| or | for | plus ", re.sub(r"\([^()]*\)", " ", line))
            kept = ([w for w in words(c) if not re.fullmatch(UNITS, w)] for c in clauses)
            recipe.names += [" ".join(name) for name in itertools.islice(filter(None, kept), 1)]
    return recipe.names


def column(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


@functools.lru_cache
def columns_in(*names: str) -> list[str | None]:
    """For each of `COLUMNS`, the name that it has among these."""
    known = {column(name): name for name in names}
    return [next((known[alias] for alias in aliases if alias in known), None) for aliases in COLUMNS.values()]


def as_list(value: Any, separators: str = "\r") -> list[str]:
    """A field as a list of texts: from a list, a list written into a cell, or one item a line."""
    if isinstance(value, str) and "[" in value and re.match(r"""\s*\[\s*[]'"‘’“”]""", value):
        value = ast.literal_eval(value.strip())
    if not isinstance(value, list | dict):
        value = "" if value is None else str(value)
        for separator in separators:
            value = value.replace(separator, "\n")
        value = value.split("\n")
    items = [value] if isinstance(value, dict) else value
    texts = [str(item["text"] if isinstance(item, dict) else item).strip() for item in items if item is not None]
    return [unicodedata.normalize("NFC", text) for text in texts if text]


def to_recipe(row: Any, where: str, find: Callable[[str], Path]) -> Recipe:
    if not isinstance(row, dict):
        raise InputError(f"{where}: expected an object with a title, ingredients or instructions")
    id_, title, ingredients, steps, photos, split = map(row.get, columns_in(*row))
    try:
        id_, title, split = " ".join(as_list(id_)), " ".join(as_list(title)), " ".join(as_list(split))
        ingredients, steps, photos = as_list(ingredients), as_list(steps), as_list(photos, "\r;|")
    except (SyntaxError, ValueError, KeyError, RecursionError) as error:
        raise InputError(f"{where}: a list in this record cannot be read ({error!r})") from None
    if sum(map(len, [title, *ingredients, *steps])) > MAX_RECIPE:
        raise InputError(f"{where}: a recipe may hold {MAX_RECIPE:,} characters")
    if split and split.lower() not in SPLITS:
        raise InputError(f"{where}: the split is {split!r}; use train, val or test")
    id_ = id_ or digest(title, ingredients, steps, photos)[:10]
    split = SPLITS[split.lower()] if split else {0: "test", 1: "val"}.get(int(digest(id_), 16) % 10, "train")
    return Recipe(id_, title, ingredients, steps, [find(name) for name in photos], split, row.get("_names"))


def json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """JSON Lines, one array or one object, streamed."""
    with path.open("rb") as file:
        start = file.read(4096)
        file.seek(3 * start.startswith(b"\xef\xbb\xbf"))
        prefix = "item" if start[file.tell() :].lstrip().startswith(b"[") else ""
        number, mark = 0, 0

        class Bounded:
            def read(self, size: int) -> bytes:
                if file.tell() - mark > 2 * MAX_LINE:
                    raise InputError(f"{path}, record {number + 1}: a recipe may hold {MAX_RECIPE:,} characters")
                return file.read(size)

        try:
            for number, row in enumerate(ijson.items(Bounded(), prefix, multiple_values=True, buf_size=4096), 1):
                mark = file.tell()
                yield f"{path}, record {number}", row
        except (ijson.JSONError, UnicodeDecodeError) as error:
            reason = str(error).splitlines()[0][:80]
            raise InputError(f"{path}, record {number + 1}: not valid JSON in UTF-8 ({reason})") from None


def csv_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """The header is the first line that names two known columns, and that settles the separator."""
    known = {alias for aliases in COLUMNS.values() for alias in aliases if alias}
    csv.field_size_limit(MAX_LINE)
    with path.open(encoding="utf-8-sig") as file:
        lines, number, above = stream_lines(file, path), 0, 0
        for above, line in enumerate(lines, 1):  # noqa: B007
            headers = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for mark in ",;\t|"}
            if marks := [mark for mark, header in headers.items() if len(known & set(map(column, header))) > 1]:
                break
        else:
            raise InputError(f"{path}: found no header with columns such as title, ingredients, instructions, images")
        header = headers[marks[0]]
        if twice := [name for name, count in Counter(map(column, header)).items() if count > 1 and name in known]:
            raise InputError(f"{path}: two columns are named {twice[0]!r}")
        rows = csv.reader(lines, delimiter=marks[0], skipinitialspace=True, strict=True)
        try:
            for number, cells in enumerate(rows, 1):
                if "".join(cells[len(header) :]).strip():
                    raise csv.Error("more cells than the header has; quote cells that hold the separator")
                if "".join(cells).strip() and cells != header:
                    yield f"{path}, row {above + number}", dict(reversed(list(zip(header, cells))))
        except csv.Error as error:
            raise InputError(f"{path}, line {above + rows.line_num}: {error}") from None


def recipe1m_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """layer1.json, joined to its photos and ingredient names. Most of its recipes have no photo and are passed by."""
    folder, where = path.parent, str(path)
    photos: dict[str, list[str]] = {}
    names: dict[str, list[str]] = {}
    try:
        for where, row in json_rows(next(iter(sorted(folder.glob("layer2*.json"))[-1:]), folder / "layer2.json")):  # noqa: B007
            photos[row["id"]] = [image["id"] for image in row["images"]]
        for where, row in json_rows(folder / "det_ingrs.json") if (folder / "det_ingrs.json").exists() else ():  # noqa: B007
            if photos.get(row["id"]):
                valid = itertools.compress(row["ingredients"], row["valid"])
                names[row["id"]] = [sys.intern(" ".join(words(name["text"]))) for name in valid]
        levels = {split: f"{split}/" if (folder / split).is_dir() else "" for split in ("train", "val", "test")}
        for where, row in json_rows(path):
            if ids := photos.pop(row["id"], None):
                images = [f"{levels[row['partition']]}{'/'.join(name[:4])}/{name}" for name in ids]
                yield where, row | {"images": images, "_names": names.pop(row["id"], None)}
    except (KeyError, TypeError) as error:
        raise InputError(f"{where}: not a Recipe1M record ({error!r})") from None


READERS = {".jsonl": json_rows, ".ndjson": json_rows, ".json": json_rows, ".csv": csv_rows, ".tsv": csv_rows}


def recipe_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    files = [p for p in sorted(path.iterdir()) if p.suffix.lower() in READERS and not p.name.startswith((".", "~"))]
    files = [p for p in files if p.stem.lower() in ("layer1", "recipes")] or files
    if len(files) != 1:
        raise InputError(f"{path}: expected one .jsonl, .json or .csv file of recipes, found {len(files)}; name one")
    return files[0]


def read_recipes(path: Path | str, limit: int = 0) -> list[Recipe]:
    """Every recipe of a collection, or the first `limit`. Photos are located but not opened."""
    path = recipe_file(Path(path))
    rows = recipe1m_rows if path.name == "layer1.json" else READERS.get(path.suffix.lower(), csv_rows)
    find = PhotoFinder(path.parent)
    recipes: dict[str, Recipe] = {}
    for where, row in itertools.islice(rows(path), limit or None):
        recipe = to_recipe(row, where, find)
        if recipes.setdefault(recipe.id, recipe) != recipe:
            raise InputError(f"{where}: the id {recipe.id!r} already belongs to another recipe")
    if not any(r.title or r.ingredients or r.steps for r in recipes.values()):
        raise InputError(f"{path}: found no recipe with a title, ingredients or instructions")
    return list(recipes.values())


def read_recipe(path: Path) -> Recipe:
    """One recipe, in any collection format, or as plain text: title, ingredients, a blank line, steps."""
    if path.suffix.lower() not in READERS:
        title, _, rest = "\n".join(read_lines(path)).strip().partition("\n")
        parts = dict(zip(("ingredients", "steps"), re.split(r"\n\s*\n", rest.strip(), maxsplit=1)))
        return to_recipe({"title": title, **parts}, str(path), Path)
    recipes = read_recipes(path, 2)
    if len(recipes) > 1:
        raise InputError(f"{path}: expected one recipe, found several")
    return recipes[0]


def audit(recipes: Sequence[Recipe]) -> tuple[list[Recipe], list[tuple[str, str]]]:
    """The recipes that make sound pairs, and each (kind of fault, message). Of two copies, the held-out one stays."""
    photos = inspect_photos([path for recipe in recipes for path in recipe.photos])
    owners: dict[str, Recipe] = {}
    sound, faults = {}, []

    def is_copy(key: str, recipe: Recipe, what: str) -> bool:
        if (owner := owners.setdefault(key, recipe)) is not recipe:
            kind = "leak across splits" if owner.split != recipe.split else f"duplicate {what}"
            faults.append((kind, f"recipe {recipe.id} ({recipe.split}): same {what} as {owner.id} ({owner.split})"))
        return owner is not recipe

    for recipe in sorted(recipes, key=lambda r: ("test", "val", "train").index(r.split)):
        if not (recipe.photos and (recipe.title or recipe.ingredients or recipe.steps)):
            lacks = "text" if recipe.photos else "photo"
            faults.append((f"no {lacks}", f"recipe {recipe.id}: no {lacks}"))
            continue
        kept = []
        for path in recipe.photos:
            if isinstance(found := photos[path], InputError):
                faults.append(
                    ("unreadable photo" if os.path.isfile(path) else "missing photo", f"id {recipe.id}: {found}")
                )
            elif not is_copy(found, recipe, "photo"):
                kept.append(path)
        if kept and not is_copy(digest(recipe.title.lower(), recipe.ingredients, recipe.steps), recipe, "recipe"):
            sound[recipe.id] = replace(recipe, photos=kept)
    return [sound[recipe.id] for recipe in recipes if recipe.id in sound], faults


def recipes_digest(recipes: Sequence[Recipe]) -> str:
    photos = in_threads(file_digest, [path for recipe in recipes for path in recipe.photos])
    return digest([digest(r.id, r.title, r.ingredients, r.steps, r.split, len(r.photos)) for r in recipes], photos)


def with_readable_photos(recipes: Sequence[Recipe]) -> list[Recipe]:
    """For searching, where a recipe needs no photo and copies do no harm."""
    photos = inspect_photos([path for recipe in recipes for path in recipe.photos])
    leave_out([str(found) for found in photos.values() if isinstance(found, InputError)], 0, 0, "")
    return [replace(r, photos=[path for path in r.photos if isinstance(photos[path], str)]) for r in recipes]


def by_split(recipes: Sequence[Recipe]) -> dict[str, list[Recipe]]:
    """A collection that marks only train and test lends every tenth training recipe to validation."""
    splits = {name: [recipe for recipe in recipes if recipe.split == name] for name in ("train", "val", "test")}
    if not splits["val"]:
        splits["val"] = splits["train"][::10]
        del splits["train"][::10]
    return splits


def read_pairs(path: Path | str, limit: int = 0) -> list[Recipe]:
    """The recipes to train or score on. Every record and photo left out is named."""
    recipes = read_recipes(path, limit)
    sound, faults = audit(recipes)
    leave_out([message for _, message in faults], len(recipes) - len(sound), len(recipes), path)
    return sound


# -------------------------------------------------- Parallel text ---------------------------------------------------


@dataclass
class Sentences:
    """One split. Line i of each list belongs to sentence i."""

    source: list[str]  # lowercased and tokenised
    target: list[str]
    image_names: list[str]  # empty without an image list
    file: Path


@functools.cache
def moses(language: str) -> tuple[Any, Any, Any]:
    from sacremoses import MosesDetokenizer, MosesPunctNormalizer, MosesTokenizer

    return MosesPunctNormalizer(language), MosesTokenizer(language), MosesDetokenizer(language)


def tokenise(line: str, language: str) -> str:
    """Lowercase, normalise and tokenise, as Multi30k's *.lc.norm.tok.* files are."""
    if "&apos;" in line or "&quot;" in line:  # tokenised already
        line = detokenise(line, language)
    line = unicodedata.normalize("NFC", line).lower()
    plain = re.match(r"(?:[a-zß-öø-ÿ]+,? (?=[a-zß-öø-ÿ]))*", line)[0]  # type: ignore[index]
    return plain.replace(",", " ,") + by_moses(line[len(plain) :], language)  # Moses is slow, and endings repeat


@functools.lru_cache(2**16)
def by_moses(text: str, language: str) -> str:
    normaliser, tokeniser, _ = moses(language)
    return tokeniser.tokenize(normaliser.normalize(text), return_str=True)


def detokenise(line: str, language: str) -> str:
    return moses(language)[2].detokenize(line.split())


def check_lengths(lines: Sequence[str], name: object) -> None:
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_WORDS and (len(line) > 20 * MAX_WORDS or len(line.split()) > MAX_WORDS):
            raise InputError(f"{name}, line {number}: over {MAX_WORDS} words; put one sentence on each line")


def text_files(path: Path) -> dict[str, dict[str, Path]]:
    """split -> language -> file, from a plain folder or from anywhere in the multi30k/dataset repository."""
    pattern = r"(train|val|valid|dev|test[\w-]*)(?:\.lc\.norm\.tok)?\.(?!txt)([a-z]{2,3})(?:\.gz)?"
    for folder in (path, path / "tok", path / "task1/tok", path / "data/task1/tok", path / "../tok"):
        files: dict[str, dict[str, Path]] = {}
        for file in sorted(folder.iterdir(), reverse=True) if folder.is_dir() else ():
            if match := re.fullmatch(pattern, file.name.lower()):
                files.setdefault(SPLITS.get(match[1], match[1]), {})[match[2]] = file
        if files:
            return dict(sorted(files.items(), key=lambda item: (item[0].startswith("test"), item[0])))
    raise InputError(f"{path}: found no parallel text such as train.en, train.de, val.en, val.de")


def image_list(text: Path) -> Path | None:
    folder, split = text.parent, text.name.split(".")[0]
    lists = [folder / f"{split}.images", *(folder / up / f"image_splits/{split}.txt" for up in (".", ".."))]
    return next(filter(Path.exists, lists), None)


def read_parallel(path: Path | str, src: str, tgt: str) -> dict[str, Sentences]:
    """Every split that has both languages."""
    splits = {}
    for split, files in text_files(Path(path)).items():
        if src not in files or tgt not in files:
            note(f"Left out: {split}, which has only {', '.join(files)}")
            continue
        source, target, *names = read_aligned(files[src], files[tgt], *filter(None, [image_list(files[src])]))
        sides = {}
        for language, lines in {src: source, tgt: target}.items():
            check_lengths(lines, files[language])
            sides[language] = lines if ".tok." in files[language].name else [tokenise(x, language) for x in lines]
        splits[split] = Sentences(sides[src], sides[tgt], names[0] if names else [], files[src])
    if not splits:
        raise InputError(f"{path}: no split has both .{src} and .{tgt} files")
    return splits


def find_photos(splits: dict[str, Sentences], folder: Path | str) -> dict[str, list[Path | None]]:
    """Each sentence's photo, or None: <split>/<line number>.png as diffusion_images.py writes, or by the image list."""
    find = PhotoFinder(Path(folder))
    numbered = any(path.stem.isdigit() for split in splits for path in Path(folder, split).glob("*.png"))
    named = {}
    for split, text in splits.items():
        if numbered and (Path(folder, "settings.json").exists() or not text.image_names):
            named[split] = [Path(folder, split, f"{line + 1}.png") for line in range(len(text.source))]
        else:
            named[split] = [find(name) if name else Path() for name in text.image_names or [""] * len(text.source)]
    state = inspect_photos([path for path in dict.fromkeys(itertools.chain(*named.values())) if os.path.isfile(path)])
    if not state:
        raise InputError(f"{folder}: holds no photo named in the image lists, and no <split>/<line number>.png")
    broken = [str(error) for error in state.values() if isinstance(error, InputError)]
    leave_out(broken, len(broken), len(state), folder)
    return {split: [p if isinstance(state.get(p), str) else None for p in paths] for split, paths in named.items()}


# -------------------------------------------------- The run folder --------------------------------------------------


@contextmanager
def claim(folder: Path, file: str, settings: Row) -> Iterator[None]:
    """Hold `folder` for one job: it is new, or was started with the same settings, and nobody else is using it."""
    settings = json.loads(json.dumps({"format": FORMAT, **settings}, default=str))
    lock = filelock.FileLock(folder / ".lock", timeout=0)
    if RANK == 0:
        if (folder / file).exists():
            before = check_format(json.loads((folder / file).read_text(encoding="utf-8")), folder)
            names = sorted(
                {k for k in before | settings if before.get(k) != settings.get(k)} - {"out", "data", "images"}
            )
            if changes := [f"{name} was {before.get(name)}, now {settings.get(name)}" for name in names]:
                raise InputError(f"{folder} was made with other settings ({'; '.join(changes)}); choose another --out")
        elif folder.exists() and any(not path.name.startswith(".") for path in folder.iterdir()):
            raise InputError(f"{folder} already holds other files; choose a new or empty --out")
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"{folder} is in use by another process") from None
    try:
        if RANK == 0 and not (folder / file).exists():
            write_lines(folder / file, [json.dumps(settings, indent=1)])
        barrier()
        yield
    finally:
        lock.release()


def check_format(record: Row, folder: Path) -> Row:
    if record.get("format", 0) > FORMAT:
        raise InputError(f"{folder} has format version {record['format']}, and this release reads {FORMAT}; upgrade it")
    return record


class Checkpoint:
    """Keeps models and optimisers safe between epochs. Made again on the same folder, it puts them back."""

    def __init__(self, folder: Path, seed: int, **parts: Any) -> None:
        self.folder, self.seed, self.parts = folder, seed, parts
        self.history: list[Row] = []  # a row for each finished epoch
        self.extra: dict[str, Any] = {}  # other tensors worth keeping, such as the best weights so far
        self.next_save = self.started = time.perf_counter()
        if (folder / "checkpoint.pt").exists():
            try:
                saved = torch.load(folder / "checkpoint.pt", DEVICE, weights_only=True)
            except (pickle.UnpicklingError, RuntimeError, EOFError):
                raise InputError(f"{folder / 'checkpoint.pt'}: damaged; delete it to start this run again") from None
            self.history, self.extra = saved["history"], saved["extra"]
            for name, part in parts.items():
                part.load_state_dict(saved[name])
            note(f"Resuming {folder} after {len(self.history)} epochs")
        barrier()

    def epochs(self, stage: str, count: int) -> Iterator[tuple[int, torch.Generator]]:
        """The epochs still to run, each seeded afresh, with a generator that all processes share for shuffling."""
        for epoch in range(sum(row["stage"] == stage for row in self.history), count):
            self.started, self.left = time.perf_counter(), count - epoch - 1
            torch.manual_seed(int(digest(self.seed, stage, epoch, RANK)[:15], 16))
            yield epoch, torch.Generator().manual_seed(int(digest(self.seed, stage, epoch)[:15], 16))

    def log(self, stage: str, epoch: int, values: dict[str, Any]) -> None:
        """End an epoch. Saving waits a little where it would take over a twentieth of the time."""
        values = {name: float(value) for name, value in values.items()}
        weights = torch.stack([weight.detach().sum() for weight in self.parts["model"].parameters()])
        if not (all(map(math.isfinite, values.values())) and weights.isfinite().all()):
            raise InputError(f"{stage}, epoch {epoch + 1}: the loss is not finite; the last good checkpoint is kept")
        values["seconds"] = time.perf_counter() - self.started
        self.history.append({"stage": stage, "epoch": epoch + 1, **values})
        shown = ", ".join(f"{name} {value:.4g}" for name, value in values.items())
        left = tqdm.format_interval(self.left * values["seconds"])
        note(f"{stage}, epoch {epoch + 1}: {shown} (at most {left} left)")
        if RANK == 0:
            write_lines(self.folder / "metrics.jsonl", map(json.dumps, self.history))
        if RANK == 0 and (start := time.perf_counter()) >= self.next_save:
            state = {name: part.state_dict() for name, part in self.parts.items()}
            with writing(self.folder / "checkpoint.pt") as partial:
                try:
                    torch.save(state | {"history": self.history, "extra": self.extra}, partial)
                except RuntimeError:
                    raise InputError(f"cannot write {partial}; is the disk full? The last checkpoint is kept") from None
            self.next_save = start + 20 * (time.perf_counter() - start)


def snapshot(model: nn.Module) -> dict[str, Tensor]:
    return {name: value.detach().clone() for name, value in model.state_dict().items()}


def save_tensors(path: Path, tensors: dict[str, Tensor], **record: Any) -> None:
    """Tensors and all that is needed to use them, in one file."""
    metadata = {"crossmodal": json.dumps({"format": FORMAT, **record}, default=str)}
    with writing(path) as partial:
        partial.write_bytes(safetensors.torch.save({k: v.contiguous().cpu() for k, v in tensors.items()}, metadata))


def load_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], Row]:
    if not path.exists():
        raise InputError(f"{path.parent} is not a finished run: it has no {path.name}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            record = check_format(json.loads((file.metadata() or {})["crossmodal"]), path.parent)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"{path}: damaged, or not written by crossmodal ({error})") from None
    if record["kind"] != kind:
        raise InputError(f"{path.parent} is a run of {record['kind']}, not of {kind}")
    return tensors, record


def read_results(folder: Path) -> Row | None:
    """A finished run's results."""
    path = folder / "results.json"
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else None


def finish(folder: Path, results: Row) -> Row:
    write_lines(folder / "results.json", [json.dumps(results, indent=1)])
    (folder / "checkpoint.pt").unlink(missing_ok=True)
    note(f"Saved in {folder}")
    return results


# ----------------------------------------------------- Commands -----------------------------------------------------

MULTI30K = "https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/"
MULTI30K_SHA256 = {  # of each split's files, joined in the order that `download` lists them
    "train": "aebc00b0c7e1fe249fe1b9078f477ef55f5d010de99dad55c76d09b82564edc6",
    "val": "caa1e6d29d1caccb20a8505ed3a80ca28e235f3984cce744b05e96e9f95bc060",
    "test_2016_flickr": "cd8ae5e91b135890f34b7318091f07ada7c52d2c5d55e6afa6715bca04d3a0bf",
    "test_2017_flickr": "74272aadb8b00921febc88138bab54469a8255d022c43e97665b7d8f88d1dad7",
    "test_2017_mscoco": "a9c13969ddd165c0d7a0a514b37736952090c28204e4e3451ce0a014a23e5630",
}


def download(name: Literal["multi30k"], folder: Path, /) -> Row:
    """Fetch Multi30k's English, German and French text and its image lists, from a pinned commit."""
    for split, expected in MULTI30K_SHA256.items():
        forms = [f"tok/{split}.lc.norm.tok.{{}}", f"raw/{split}.{{}}.gz"]
        kinds = [form.format(language) for form in forms for language in ("en", "de", "fr")]
        files = [f"data/task1/{file}" for file in (*kinds, f"image_splits/{split}.txt")]
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            paths = [folder / file if (folder / file).exists() else Path(scratch, Path(file).name) for file in files]
            for file, path in zip(files, paths):
                if not path.exists():
                    pooch.HTTPDownloader()(MULTI30K + file, path, None)
            if hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest() != expected:
                raise InputError(f"{name}: the {split} files fail their checksum, and were not written to {folder}")
            for file, path in zip(files, paths):
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                path.replace(folder / file)
    return {"folder": str(folder), "splits": ", ".join(MULTI30K_SHA256)}


def demo(folder: Path, /) -> Row:
    """Write the demo sets, as examples of the formats."""
    evaluate = importlib.import_module(f"{__package__}.evaluate" if __package__ else "evaluate")  # it draws them
    return {name: str(evaluate.demo_set(name, folder)) for name in evaluate.DEMOS}


def check(path: Path, /, src: str = "en", tgt: str = "de", images: Path | None = None) -> Row:
    """Say what a recipe collection, or a parallel text and its --images, holds."""
    try:
        text_files(path)
    except InputError:
        recipes = read_recipes(path)
        sound, faults = audit(recipes)
        for _, message in faults:
            note(message)
        found, usable = Counter(r.split for r in recipes), Counter(r.split for r in sound)
        file, kinds = recipe_file(path), Counter(kind for kind, _ in faults)
        return {
            "format": "Recipe1M" if file.name == "layer1.json" else f"recipes as {file.suffix}",
            "splits": [{"split": s, "recipes": found[s], "usable": usable[s]} for s in ("train", "val", "test")],
            **{f"with {k}": sum(bool(getattr(r, k)) for r in recipes) for k in ("title", "ingredients", "steps")},
            "faults": [{"fault": kind, "count": count} for kind, count in kinds.items()] or "none",
        }
    splits = read_parallel(path, src, tgt)
    photos = find_photos(splits, images) if images else {}
    hashes = {split: [file_digest(p) for p in paths if p] for split, paths in photos.items()}
    seen = set(zip(splits["train"].source, splits["train"].target)) if "train" in splits else set()
    rows = []
    for split, text in splits.items():
        pairs = list(zip(text.source, text.target))
        row: Row = {"split": split, "sentences": len(pairs), "blank": sum(not all(pair) for pair in pairs)}
        row["also in train"] = sum(pair in seen for pair in pairs) if split != "train" else None
        if images:
            own, trained_on = hashes[split], hashes.get("train", [])
            row |= {"with a photo": len(own), "duplicate photos": len(own) - len(set(own))}
            row["photos also in train"] = len(set(own) & set(trained_on)) if split != "train" else None
        rows.append(row)
    return {"format": f"parallel text, {src} to {tgt}", "splits": rows}


def main() -> None:
    main_of(__doc__, {"check": check, "demo": demo, "download": download})


if __name__ == "__main__":
    main()
