"""RDEGAN's demo: drawn dishes whose meaning and shape are known, and can be read from pixels."""

import itertools
import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

from . import files, photos
from .console import Row

FOODS = {
    "tomato": "#d62718",
    "spinach": "#1d7a2a",
    "corn": "#f7d917",
    "carrot": "#f5820d",
    "beetroot": "#8e1a78",
    "lentil": "#5c3317",
    "pea": "#9be04a",
    "salmon": "#ff9fa8",
}
MEANING = {
    "base": list(FOODS),
    "topping": list(FOODS),
    "sauce": list(FOODS),
    "cut": ["cubes", "strips", "rings"],
}
SHAPE = {
    "plate": ["round", "square"],
    "glaze": ["white", "skyblue", "silver"],
    "table": ["black", "navy", "teal", "slategray"],
    "x": ["12", "16", "20"],
    "y": ["12", "16", "20"],
}
CHOICES = MEANING | SHAPE
PIECES = {  # half the width, half the height, right, down
    "cubes": [(2, 2, -6, 0), (2, 2, 6, 0), (2, 2, 0, -6), (2, 2, 0, 6)],
    "strips": [(6, 2, 0, -6), (6, 2, 0, 6)],
}


class Dish(NamedTuple):
    base: str
    topping: str
    sauce: str
    cut: str
    plate: str
    glaze: str
    table: str
    x: str
    y: str


def draw(dish: Dish) -> Image.Image:
    """32 x 32 pixels."""
    image = Image.new("RGB", (128, 128), dish.table)
    pen = ImageDraw.Draw(image)

    def box(wide: int, high: int, right: int = 0, down: int = 0) -> list[int]:
        left = 4 * (int(dish.x) + right - wide)
        top = 4 * (int(dish.y) + down - high)
        return [left, top, left + 8 * wide - 1, top + 8 * high - 1]

    pen.rounded_rectangle(box(12, 12), 48 if dish.plate == "round" else 8, dish.glaze)
    pen.ellipse(box(10, 10), FOODS[dish.base])
    if dish.cut == "rings":
        pen.ellipse(box(8, 8), outline=FOODS[dish.topping], width=12)
    for piece in PIECES.get(dish.cut, []):
        pen.rectangle(box(*piece), FOODS[dish.topping])
    pen.ellipse(box(3, 3), FOODS[dish.sauce])
    return image.reduce(4)


def record(number: int, dishes: Sequence[Dish], split: str, folder: Path) -> Row:
    """One recipe, with its photos drawn into the folder. A photo's name lists its attributes."""
    names = [f"images/{'-'.join(dish)}.png" for dish in dishes]
    for dish, name in zip(dishes, names):
        draw(dish).save(folder / name)
    base, topping, sauce, cut, *_ = dishes[0]
    return {
        "id": f"dish{number}",
        "title": f"{base} stew with {topping} {cut} and {sauce} sauce".capitalize(),
        "ingredients": [f"2 cups {base} stew", f"100 g {topping} {cut}", f"1 tbsp {sauce} sauce"],
        "instructions": [
            f"Simmer the {base}.",
            f"Cut the {topping} into {cut}.",
            f"Finish with {sauce} sauce.",
        ],
        "images": names,
        "split": split,
    }


def all_meanings(rng: random.Random) -> list[tuple[str, ...]]:
    """The 1,008 recipes with three different foods, shuffled."""
    meanings = [x for x in itertools.product(*MEANING.values()) if len(set(x)) == len(x)]
    rng.shuffle(meanings)
    return meanings


def usual_shape(meaning: Sequence[str], rng: random.Random) -> list[str]:
    """Nine times in ten, the plate goes with the base, its glaze with the topping, and so on."""
    shape = []
    for values, (attribute, value) in zip(SHAPE.values(), itertools.cycle(zip(MEANING, meaning))):
        usual = values[MEANING[attribute].index(value) % len(values)]
        shape.append(usual if rng.random() < 0.9 else rng.choice(values))
    return shape


def write(folder: Path, rng: random.Random, photos_each: int = 12, biased: bool = False) -> None:
    """If `biased`, the shape goes with the recipe in training, but not in val or test."""
    (folder / "images").mkdir(parents=True)
    all_shapes = list(itertools.product(*SHAPE.values()))
    splits = itertools.chain(["test"] * 150, ["val"] * 150, itertools.repeat("train"))
    rows = []
    for number, (meaning, split) in enumerate(zip(all_meanings(rng), splits)):
        shapes = rng.sample(all_shapes, photos_each if split == "train" else 1)
        if biased and split == "train":
            shapes = [tuple(usual_shape(meaning, rng)) for _ in shapes]
        rows.append(record(number, [Dish(*meaning, *shape) for shape in shapes], split, folder))
    files.write_lines(folder / "recipes.jsonl", map(json.dumps, rows))


def dish_of(photo: Path) -> Dish:
    return Dish(*photo.stem.split("-"))


def is_dish(photo: Path) -> bool:
    values = photo.stem.split("-")
    fitting = [value in allowed for value, allowed in zip(values, CHOICES.values())]
    return len(values) == len(CHOICES) and all(fitting)


def read(image: Image.Image, guess: Dish) -> Dish:
    """Each attribute is read by drawing the dish with each of its values, and taking the nearest.

    The shape is read first, so that the right food on a misplaced plate still counts.
    """
    for attribute, values in reversed(CHOICES.items()):
        variants = [guess._replace(**{attribute: value}) for value in values]
        guess = variants[photos.nearest(image, [draw(x).resize(image.size) for x in variants])]
    return guess


def swap_scores(
    swaps: Sequence[Image.Image], meanings: Sequence[Path], shapes: Sequence[Path]
) -> Row:
    """The share of swaps that show the meaning of one photo, and the shape of the other."""
    counts = dict.fromkeys(("meaning kept", "shape kept", "both"), 0)
    for swap, meaning, shape in zip(swaps, meanings, shapes):
        food = {name: getattr(dish_of(meaning), name) for name in MEANING}
        wanted = dish_of(shape)._replace(**food)
        seen = read(swap, wanted)
        counts["meaning kept"] += all(getattr(seen, x) == getattr(wanted, x) for x in MEANING)
        counts["shape kept"] += all(getattr(seen, x) == getattr(wanted, x) for x in SHAPE)
        counts["both"] += seen == wanted
    return {name: 100 * count / len(swaps) for name, count in counts.items()}
