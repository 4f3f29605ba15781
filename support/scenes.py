"""The translator's demo: drawn scenes with captions, whose objects can be read from pixels."""

import itertools
import random
import re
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


def scene(rng: random.Random, complete: bool) -> tuple[Image.Image, str, str]:
    """A picture with its English and German captions, which leave objects out unless `complete`."""
    figures = rng.sample(list(FIGURES), rng.randint(1, 3))
    objects = [(rng.choice(list(COLOURS)), figure) for figure in figures]
    image = Image.new("RGB", (32, 32))
    for (colour, figure), corner in zip(objects, rng.sample(CORNERS, 3)):
        image.paste(draw_object(colour, figure, rng.randint(-1, 1), rng.randint(-1, 1)), corner)
    named = objects if complete else objects[: rng.randint(1, 2)]
    vague = rng.randrange(len(named)) if rng.random() < 0.5 else None
    english = []
    german = []
    for place, (colour, figure) in enumerate(named):
        english.append(f"{VAGUE if place == vague else colour} {figure}")
        german.append(f"{GERMAN_COLOURS[colour]} {FIGURES[figure]}")
    return image, f"A {' and a '.join(english)}.", f"Ein {' und ein '.join(german)}."


def write(folder: Path, rng: random.Random, complete: bool = False) -> None:
    (folder / "images").mkdir(parents=True)
    for split, count in {"train": 3000, "val": 200, "test": 300}.items():
        images, english, german = zip(*(scene(rng, complete) for _ in range(count)))
        names = [f"{split}{number}.png" for number in range(count)]
        for image, name in zip(images, names):
            image.save(folder / "images" / name)
        files.write_lines(folder / f"{split}.en", english)
        files.write_lines(folder / f"{split}.de", german)
        files.write_lines(folder / f"{split}.images", names)


def is_scene(caption: str) -> bool:
    return bool(re.fullmatch(rf"(a \w+ ({ANY_FIGURE})( and | ?\.))+", caption))


def scores(captions: Sequence[str], images: Sequence[Path]) -> Row:
    """The share of images that show each named object, that show no other, and both."""
    objects = list(itertools.product(COLOURS, FIGURES, (-1, 0, 1), (-1, 0, 1)))
    quarters = [draw_object(*item) for item in objects]
    empty = Image.new("RGB", (16, 16))
    counts = dict.fromkeys(("named objects present", "others gone", "both"), 0)
    for caption, path in zip(captions, images):
        image = photos.read(path).resize((32, 32))
        seen = []
        for x, y in CORNERS:
            match = photos.nearest(image.crop((x, y, x + 16, y + 16)), [*quarters, empty])
            if match < len(objects):
                colour, figure, *_ = objects[match]
                seen.append({(colour, figure), (VAGUE, figure)})
        named = re.findall(rf"(\w+) ({ANY_FIGURE})", caption)
        shown = len(set(named) & set().union(*seen))
        counts["named objects present"] += shown == len(named)
        counts["others gone"] += shown == len(seen)
        counts["both"] += shown == len(named) == len(seen)
    return {name: 100 * count / len(captions) for name, count in counts.items()}
