"""The translator's demo: drawn scenes with captions, whose objects can be read from pixels."""

import functools
import itertools
import random
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw

from . import files, photos
from .console import Row

COLOURS = {"red": "#e83030", "green": "#30d040", "blue": "#3860ff", "yellow": "#f0e030"}
GERMAN_COLOURS = {"red": "roter", "green": "grüner", "blue": "blauer", "yellow": "gelber"}
FIGURES = {"circle": "Kreis", "square": "Würfel", "triangle": "Keil"}
CORNERS = [(0, 0), (16, 0), (0, 16), (16, 16)]
VAGUE = "coloured"  # where only the picture tells which colour
ANY_FIGURE = "|".join(FIGURES)
NAMED = re.compile(rf"(\w+) ({ANY_FIGURE})")


def draw_object(colour: str, figure: str, right: int, down: int) -> Image.Image:
    """One 16 x 16 quarter of a scene."""
    image = Image.new("RGB", (64, 64))
    pen = ImageDraw.Draw(image)
    x = 8 + 4 * right
    y = 8 + 4 * down
    if figure == "triangle":
        pen.polygon([(x, y + 47), (x + 47, y + 47), (x + 24, y)], COLOURS[colour])
    elif figure == "circle":
        pen.ellipse((x, y, x + 47, y + 47), COLOURS[colour])
    else:
        pen.rectangle((x, y, x + 47, y + 47), COLOURS[colour])
    return image.reduce(4)


def lookalike(named: Sequence[tuple[str, str]], rng: random.Random) -> tuple[str, str]:
    """An object of a figure that is not named, half of the time in a named object's colour."""
    colour = rng.choice(named)[0] if rng.random() < 0.5 else rng.choice(list(COLOURS))
    unnamed = [figure for figure in FIGURES if all(figure != own for _, own in named)]
    return colour, rng.choice(unnamed)


def scene(rng: random.Random, complete: bool, crowded: bool) -> tuple[Image.Image, str, str]:
    """A picture with its English and German captions, which leave objects out unless `complete`."""
    figures = rng.sample(list(FIGURES), rng.randint(1, 3))
    objects = [(rng.choice(list(COLOURS)), figure) for figure in figures]
    corners = rng.sample(CORNERS, 4 if crowded else 3)
    shifts = [(rng.randint(-1, 1), rng.randint(-1, 1)) for _ in (corners if crowded else objects)]
    named = objects if complete else objects[: rng.randint(1, 2)]
    if crowded:
        objects = named + [lookalike(named, rng) for _ in corners[len(named) :]]
    image = Image.new("RGB", (32, 32))
    for (colour, figure), shift, corner in zip(objects, shifts, corners):
        image.paste(draw_object(colour, figure, *shift), corner)
    vague = rng.randrange(len(named)) if rng.random() < 0.5 else None
    english = []
    german = []
    for place, (colour, figure) in enumerate(named):
        english.append(f"{VAGUE if place == vague else colour} {figure}")
        german.append(f"{GERMAN_COLOURS[colour]} {FIGURES[figure]}")
    return image, f"A {' and a '.join(english)}.", f"Ein {' und ein '.join(german)}."


def write(
    folder: Path,
    rng: random.Random,
    complete: bool = False,
    crowded: bool = False,
    training: int = 3000,
) -> None:
    """If `crowded`, every corner that the caption leaves over holds a distractor."""
    (folder / "images").mkdir(parents=True)
    for split, count in {"train": training, "val": 200, "test": 300}.items():
        images, english, german = zip(*(scene(rng, complete, crowded) for _ in range(count)))
        names = [f"{split}{number}.png" for number in range(count)]
        for image, name in zip(images, names):
            image.save(folder / "images" / name)
        files.write_lines(folder / f"{split}.en", english)
        files.write_lines(folder / f"{split}.de", german)
        files.write_lines(folder / f"{split}.images", names)


def is_scene(caption: str) -> bool:
    return bool(re.fullmatch(rf"(a \w+ ({ANY_FIGURE})( and | ?\.))+", caption))


def objects_in(path: Path) -> list[tuple[str, str]]:
    """The colour and figure in each quarter that is not empty."""
    image = photos.read(path).resize((32, 32))
    choices, quarters = every_quarter()
    found = [photos.nearest(image.crop((x, y, x + 16, y + 16)), quarters) for x, y in CORNERS]
    return [choices[match] for match in found if match < len(choices)]


@functools.cache
def every_quarter() -> tuple[list[tuple[str, str]], list[Image.Image]]:
    """Each object in each position with its drawing, and last the drawing of an empty quarter."""
    objects = list(itertools.product(COLOURS, FIGURES, (-1, 0, 1), (-1, 0, 1)))
    drawings = [draw_object(*item) for item in objects]
    return [item[:2] for item in objects], [*drawings, Image.new("RGB", (16, 16))]


def scores(captions: Sequence[str], images: Sequence[Path]) -> Row:
    """The share of images that show each named object, that show no other, and both."""
    counts = dict.fromkeys(("named objects present", "others gone", "both"), 0)
    for caption, path in zip(captions, images):
        seen = [{(colour, figure), (VAGUE, figure)} for colour, figure in objects_in(path)]
        named = NAMED.findall(caption)
        shown = len(set(named) & set().union(*seen))
        counts["named objects present"] += shown == len(named)
        counts["others gone"] += shown == len(seen)
        counts["both"] += shown == len(named) == len(seen)
    return {name: 100 * count / len(captions) for name, count in counts.items()}


def changes(captions: Sequence[str], originals: Sequence[Path], images: Sequence[Path]) -> Row:
    """What became of the photos' objects, as shares of those objects.

    The clue is the colour that a caption leaves vague. A distractor that has only changed stays.
    """
    counts: dict[str, list[bool]] = {"distractors removed": [], "clue kept": [], "named kept": []}
    for caption, original, image in zip(captions, originals, images):
        before = objects_in(original)
        after = objects_in(image)
        named = NAMED.findall(caption)
        for colour, figure in named:
            is_kept = any(item in after for item in before if item[1] == figure)
            counts["clue kept" if colour == VAGUE else "named kept"].append(is_kept)
        left = max(0, len(after) - len(named))
        counts["distractors removed"] += [n >= left for n in range(len(before) - len(named))]
    return {name: 100 * statistics.mean(values) for name, values in counts.items()}
