"""The pictures that runs leave. Users' text stays text, in any script that a font here has."""

import math
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
lazy import matplotlib.figure
lazy import matplotlib.font_manager

from . import files, photos
from .console import Row, harmless

Cell = tuple[photos.Photo | None, str]  # a picture and its caption
WIDE_FONTS = "CJK|Unicode|YaHei|Malgun|Nirmala|Noto Sans (Deva|Thai)"
COUNTERS = ("stage", "epoch", "seconds", "updates")


@contextmanager
def figure(path: Path, rows: int, columns: int, cell: tuple[float, float]) -> Iterator[np.ndarray]:
    """A grid of axes, each `cell` inches wide and high, saved on leaving."""
    installed = {font.name for font in matplotlib.font_manager.fontManager.ttflist}
    fonts = ["DejaVu Sans", *sorted(name for name in installed if re.search(WIDE_FONTS, name))]
    style: Any = {"text.parse_math": False, "font.size": 7, "axes.titlesize": 7}
    style["font.family"] = fonts
    width, height = cell
    with matplotlib.rc_context(style), warnings.catch_warnings(), files.writing(path) as partial:
        warnings.filterwarnings("ignore", "Glyph")
        canvas = matplotlib.figure.Figure((columns * width, rows * height), layout="constrained")
        yield canvas.subplots(rows, columns, squeeze=False)
        canvas.savefig(partial, dpi=110)


def curves(history: Sequence[Row], path: Path) -> None:
    """A panel for each logged value of each stage."""
    panels: dict[str, list[tuple[int, float]]] = {}
    for row in history:
        for name, value in row.items():
            if name not in COUNTERS:
                panels.setdefault(f"{row['stage']}: {name}", []).append((row["epoch"], value))
    with figure(path, math.ceil(len(panels) / 4), min(4, len(panels)), (2.6, 1.8)) as axes:
        for axis, (title, points) in zip(axes.flat, panels.items()):
            axis.plot(*zip(*points), marker=".")
            axis.set(title=title, xlabel="epoch")
        for axis in axes.flat[len(panels) :]:
            axis.set_axis_off()


def wrapped(caption: str, lines: int) -> str:
    return "\n".join(textwrap.wrap(harmless(caption), 22, max_lines=lines, placeholder="…"))


def sheet(rows: Sequence[Sequence[Cell]], path: Path, inches: float = 1.25) -> None:
    """A cell without a picture shows its caption in the middle."""
    with figure(path, len(rows), max(map(len, rows)), (inches, inches + 0.2)) as axes:
        for axis in axes.flat:
            axis.set_axis_off()
        for row, row_axes in zip(rows, axes):
            for (picture, caption), axis in zip(row, row_axes):
                if picture:
                    axis.imshow(photos.read(picture, round(110 * inches)))
                    axis.set_title(wrapped(caption, 2))
                else:
                    axis.text(0.5, 0.5, wrapped(caption, 8), ha="center", va="center")


def side_by_side(images: Sequence[Image.Image], columns: int = 0, gap: int = 2) -> Image.Image:
    """Images of one size, in rows of `columns`."""
    columns = columns or len(images)
    width = images[0].width + gap
    height = images[0].height + gap
    rows = math.ceil(len(images) / columns)
    whole = Image.new("RGB", (columns * width - gap, rows * height - gap), "white")
    for place, image in enumerate(images):
        row, column = divmod(place, columns)
        whole.paste(image, (column * width, row * height))
    return whole


def add_sample(grid: Image.Image, stage: int, epoch: int, folder: Path) -> None:
    """Keep an epoch's grid, and renew samples.png and the strip that shows the learning."""
    labelled = Image.new("RGB", (grid.width, grid.height + 14), "white")
    labelled.paste(grid, (0, 14))
    ImageDraw.Draw(labelled).text((2, 1), f"stage {stage}, epoch {epoch + 1}", "black")
    photos.save(labelled, folder / f"samples/stage{stage}-epoch{epoch + 1:04}.png")
    photos.save(labelled, folder / "samples.png")
    chosen = []
    for number in range(1, stage + 1):
        kept = sorted(folder.glob(f"samples/stage{number}-*.png"))
        places = np.linspace(0, len(kept) - 1, min(len(kept), 5 if number == stage else 2))
        chosen += [photos.read(kept[round(place)]) for place in places]
    photos.save(side_by_side(chosen, gap=10), folder / "learning.png")


def swap_grid(
    swaps: Sequence[Image.Image], meanings: Sequence[Cell], shapes: Sequence[Path], path: Path
) -> None:
    """The meaning comes from the left column, and the shape from the top row."""

    def shown(photo: photos.Photo | None) -> Image.Image | None:
        return photos.square(photos.read(photo), swaps[0].width) if photo else None

    rows: list[list[Cell]] = [[(None, "shape →  meaning ↓")]]
    rows[0] += [(shown(photo), "") for photo in shapes]
    for (photo, title), images in zip(meanings, files.batched(swaps, len(shapes))):
        rows.append([(shown(photo), title), *((image, "") for image in images)])
    sheet(rows, path)


def retrieval_sheet(V: np.ndarray, R: np.ndarray, pairs: Sequence[Cell], path: Path) -> None:
    """The first recipes, each with its five nearest photos."""
    rows = []
    for own, scores in enumerate(R[:6] @ V.T):
        row: list[Cell] = [(None, pairs[own][1])]
        for found in np.argsort(-scores)[:5]:
            photo, title = pairs[found]
            row.append((photo, f"✓ {title}" if found == own else title))
        rows.append(row)
    sheet(rows, path)


def hits_sheet(query: Cell, hits: Sequence[Row], path: Path) -> None:
    """A query, then its first 30 hits. A photo that has moved leaves only its title."""
    cells = [query]
    for hit in hits[:30]:
        photo = hit.get("photo", "")
        cells.append((photo if Path(photo).is_file() else None, hit["title"] or hit["id"]))
    sheet(files.batched(cells, 6), path)


def embedding_map(V: np.ndarray, R: np.ndarray, titles: Sequence[str], path: Path) -> None:
    """Photos and recipes along the two directions in which they vary most, with pairs joined."""
    both = np.concatenate([V[:1000], R[:1000]])
    both = both - both.mean(0)
    _, _, directions = np.linalg.svd(both, full_matrices=False)
    photo_points, recipe_points = np.split(both @ directions[:2].T, 2)
    with figure(path, 1, 1, (7.5, 6)) as axes:
        axis = axes[0, 0]
        axis.scatter(*photo_points.T, s=6, alpha=0.5, label="photos")
        axis.scatter(*recipe_points.T, s=6, alpha=0.5, marker="s", label="recipes")
        for photo, recipe, title in zip(photo_points, recipe_points, titles[:8]):
            axis.plot(*zip(photo, recipe), color="black", linewidth=0.6)
            axis.annotate(wrapped(title, 1), recipe)
        axis.set(xlabel="first principal component", ylabel="second principal component")
        axis.legend()


def lit(image: Image.Image, weights: np.ndarray) -> Image.Image:
    """A square image, bright where the weights of its patches are large."""
    side = math.isqrt(len(weights))
    grid = weights[-side * side :].reshape(side, side)  # class and register tokens come first
    levels = 70 + 185 * np.sqrt(grid / max(grid.max(), 1e-9))
    light = Image.fromarray(levels.astype(np.uint8)).resize(image.size)
    return Image.composite(image, Image.new("RGB", image.size), light)


def attention_row(
    photo: photos.Photo, words: Sequence[str], gates: np.ndarray, attention: np.ndarray
) -> list[Cell]:
    """A photo, then for each of the first words its gate and where it looks."""
    image = photos.square(photos.read(photo), 128)
    row: list[Cell] = [(image, "")]
    for word, gate, weights in zip(words[:9], gates, attention):
        row.append((lit(image, weights), f"{word}  λ {gate:.2f}"))
    return row
