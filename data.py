"""Recipes and parallel text: what they are, and how they are read and checked.

python data.py check PATH                                what a collection or a text holds
python data.py download recipes|multi30k|flickr8k DIR    fetch a public data set
python data.py demo DIR                                  write the drawn demo sets, as examples
"""

import signal

if __name__ == "__main__":  # Ctrl-C during the imports ends quietly
    signal.signal(signal.SIGINT, signal.SIG_DFL)

import functools
import itertools
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING or not __package__:
    from support import cli, demos, downloads, files, moses, photos, records, words
    from support.console import InputError, Row, leave_out, listed, note
else:
    from .support import cli, demos, downloads, files, moses, photos, records, words
    from .support.console import InputError, Row, leave_out, listed, note

MAX_RECIPE = 100_000  # characters in a recipe
MAX_WORDS = 250  # in a sentence, punctuation marks included
SPLITS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}

# ------------------------------------------- Recipes -------------------------------------------


@dataclass(slots=True)
class Recipe:
    id: str = ""
    title: str = ""
    ingredients: list[str] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    photos: list[Path] = field(default_factory=list)
    split: str = ""  # as the data marks it; `by_split` places the unmarked
    names: list[str] | None = None  # bare ingredient names, where the data gives them

    @property
    def has_text(self) -> bool:
        return bool(self.title or self.ingredients or self.steps)


def ingredient_names(
    recipe: Recipe, name_in: Callable[[str], str] = words.ingredient_name
) -> list[str]:
    """What the encoders see of the ingredients: no amount, unit, aside or preparation."""
    if recipe.names is not None:
        return recipe.names
    return [name for name in map(name_in, recipe.ingredients) if name]


def content_digest(recipe: Recipe) -> str:
    """The same for the same words, whatever the id, the photo's path or the file's format."""
    text = " ".join([recipe.title, *recipe.ingredients, *recipe.steps])
    return files.digest(re.findall(r"[^\s,;]+", text.lower()))


def own_splits(recipes: Sequence[Recipe], by_id: bool = False) -> dict[str, list[Recipe]]:
    """Unmarked recipes go 8 : 1 : 1 by a hash of their text. Runs of format 1 split `by_id`."""
    splits: dict[str, list[Recipe]] = {"train": [], "val": [], "test": []}
    for recipe in recipes:
        if not recipe.split:
            digest = files.digest(recipe.id) if by_id else content_digest(recipe)
            recipe = replace(recipe, split={0: "test", 1: "val"}.get(int(digest, 16) % 10, "train"))
        splits[recipe.split].append(recipe)
    return splits


def by_split(recipes: Sequence[Recipe], by_id: bool = False) -> dict[str, list[Recipe]]:
    """A collection without validation recipes lends that split every tenth training recipe."""
    splits = own_splits(recipes, by_id)
    if not splits["val"]:
        in_order = splits["train"] if by_id else sorted(splits["train"], key=content_digest)
        lent = {recipe.id for recipe in in_order[::10]}
        splits["val"] = [recipe for recipe in splits["train"] if recipe.id in lent]
        splits["train"] = [recipe for recipe in splits["train"] if recipe.id not in lent]
    return splits


# For each field, patterns for the simplified names of its column: the best first
COLUMNS = {
    "id": ["id", "recipeid", ""],
    "title": [
        "title",
        "name",
        "recipename",
        "recipetitle",
        "recipe",
        ".*(title|(recipe|dish)name)",
    ],
    "ingredients": ["ingredients", "ingredient", "recipeingredient", ".*ingredient.*"],
    "steps": [
        "instructions",
        "steps",
        "directions",
        "method",
        ".*(instruction|direction|step|preparation|procedure).*",
    ],
    "photos": ["images?", "photos?", "imagename", "filename", ".*(image|photo|picture|img).*"],
    "split": ["split", "partition"],
}
ABOUT_A_FIELD = re.compile(
    "(n|num|numberof|has)(step|ingr|instr|image|photo).*"
    "|.*(count|time|minutes|quantit|amount|width|height|size|credit|caption|licen[cs]e).*"
)
RECIPE_LAYOUT = "title, ingredients, instructions, images"


@functools.lru_cache(256)
def columns_for(names: tuple[str, ...]) -> dict[str, list[str]]:
    """For each field, the names among these that could hold it, the best first."""
    usable = [name for name in names if not ABOUT_A_FIELD.fullmatch(records.simplified(name))]
    taken = {name for name in usable if name.startswith("@")}
    columns: dict[str, list[str]] = {}
    for kind in ("id", "split", "photos", "ingredients", "steps", "title"):
        columns[kind] = []
        for pattern, name in itertools.product(COLUMNS[kind], usable):
            if name not in taken and re.fullmatch(pattern, records.simplified(name)):
                columns[kind].append(name)
                taken.add(name)
    return columns


def is_recipe_header(cells: list[str]) -> bool:
    named = tuple(cell for cell in cells if 0 < len(cell) < 40)
    return sum(map(bool, columns_for(named).values())) > 1


def recipes_within(value: object, key: str = "") -> Iterator[Row]:
    """The recipes in a JSON value, however wrapped: by id, in a list, in schema.org's @graph."""
    if isinstance(value, list):
        for item in value:
            yield from recipes_within(item)
    if not isinstance(value, dict):
        return
    columns = columns_for(tuple(value)) if len(value) <= 200 else columns_for(())
    if "@type" in value:
        is_recipe = "recipe" in str(value["@type"]).lower()
    else:
        is_recipe = bool(columns["ingredients"] or columns["steps"])
    if is_recipe:
        yield {"id": key} | value if key and not columns["id"] else value
        return
    is_keyed_by_id = all(isinstance(item, dict) for item in value.values())
    is_wrapper = list(value) in (["recipe"], ["data"])
    for name, item in value.items():
        yield from recipes_within(item, name if is_keyed_by_id and not is_wrapper else "")


def recipe_rows(path: Path) -> Iterator[tuple[str, Row]]:
    if path.name == "layer1.json":
        yield from recipe1m_rows(path)
        return
    for where, value in records.rows(path, is_recipe_header, RECIPE_LAYOUT):
        if not isinstance(value, dict | list):
            raise InputError(f"{where}: expected an object with {RECIPE_LAYOUT}")
        try:
            rows = list(recipes_within(value))
        except RecursionError:
            raise InputError(f"{where}: nested too deeply") from None
        if not rows and isinstance(value, dict) and "@type" not in value:
            rows = [value]  # a title or a photo alone
        elif not rows:
            note(f"Left unread: {where}, which is not a recipe")
        yield from ((where, row) for row in rows)


def to_recipe(row: Row, where: str, find: Callable[[str], Path], read: set[str]) -> Recipe:
    """Also adds to `read` the names of the columns that it took something from."""
    columns = columns_for(tuple(row))

    def take(kind: str, split_line: Callable[[str], list[str]] | None = None) -> list[str]:
        for name in columns[kind]:
            is_list = kind in ("ingredients", "steps", "photos")
            found = records.items(row[name], split_line) if is_list else records.leaves(row[name])
            if found:
                read.add(name)
                return found
        return []

    try:
        title = " ".join(take("title")).replace("\n", " ")
        ingredients = take("ingredients", records.split_line)
        steps = take("steps")
        photo_names = take("photos", records.split_paths)
        split = " ".join(take("split")).lower()
        recipe_id = " ".join(take("id"))
    except SyntaxError, ValueError, TypeError, RecursionError, MemoryError:
        raise InputError(
            f"{where}: a list in this record is cut short or wrongly quoted; "
            "write it as JSON, or one item a line"
        ) from None
    if sum(map(len, [title, *ingredients, *steps])) > MAX_RECIPE:
        raise InputError(f"{where}: a recipe may hold {MAX_RECIPE:,} characters")
    if split and split not in SPLITS:
        raise InputError(f"{where}: the split is {split!r}; use train, val or test")
    return Recipe(
        id=recipe_id or files.digest(title, ingredients, steps, photo_names)[:10],
        title=title,
        ingredients=ingredients,
        steps=steps,
        photos=[find(name) for name in photo_names],
        split=SPLITS.get(split, ""),
        names=row.get("@names"),
    )


def visible_files(folder: Path) -> list[Path]:
    paths = sorted(folder.iterdir())
    return [path for path in paths if path.is_file() and not path.name.startswith((".", "~"))]


def is_table(path: Path) -> bool:
    return files.plain_name(path).suffix in records.ENDINGS


def split_named_by(path: Path, root: Path) -> str:
    """The split of train.csv, or of train/metadata.jsonl."""
    names = [files.plain_name(path).stem, *path.relative_to(root).parts[:-1]]
    return next((SPLITS[name.lower()] for name in names if name.lower() in SPLITS), "")


def recipe_files(path: Path) -> list[Path]:
    """One file; or one for each split; or, in a folder with none, all those below it."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [path]
    tables = [file for file in visible_files(path) if is_table(file)]
    chosen = [file for file in tables if files.plain_name(file).stem in ("layer1", "recipes")]
    for_splits = [file for file in tables if split_named_by(file, path)]
    if len(chosen or tables) == 1:
        return chosen or tables
    if for_splits and not chosen:
        return for_splits
    if tables:
        names = listed([file.name for file in tables])
        raise InputError(
            f"{path}: holds several files that could be the recipes; name one: {names}"
        )
    below = list(photos.walk(path))
    if tables := [file for file in below if is_table(file)]:
        return [file for file in tables if file.name == "layer1.json"][:1] or tables
    for file in below:
        files.refuse_if_not_text(file)
    raise InputError(f"{path}: found no .jsonl, .json or .csv file with {RECIPE_LAYOUT}")


def read_recipe_file(path: Path, unread: set[str]) -> Generator[tuple[str, Recipe]]:
    """Also adds to `unread` the columns that hold something and were never read."""
    find = (
        recipe1m_finder(path.parent) if path.name == "layer1.json" else photos.Finder(path.parent)
    )
    filled: set[str] = set()
    read: set[str] = set()
    try:
        for where, row in recipe_rows(path):
            filled.update(name for name, value in row.items() if value not in (None, "", []))
            yield where, to_recipe(row, where, find, read)
    finally:
        unread.update(name for name in filled - read if not name.startswith("@"))


def read_recipes(path: Path | str, limit: int = 0) -> list[Recipe]:
    """Every recipe of a collection, or the first `limit`. Photos are located but not opened."""
    root = Path(path)
    sources = recipe_files(root)
    recipes: dict[str, Recipe] = {}
    unread: set[str] = set()
    for file in sources:
        with closing(read_recipe_file(file, unread)) as reader:
            found = list(itertools.islice(reader, limit - len(recipes) if limit else None))
        split = split_named_by(file, root) if len(sources) > 1 else ""
        is_alone = len(found) == 1 and root in file.parent.parents
        for where, recipe in found:
            recipe.split = recipe.split or split
            if is_alone and not any(photo.is_file() for photo in recipe.photos):
                recipe.photos = own_photo(file.parent) or recipe.photos
            if len(sources) > 1:  # each file may count its ids from 0
                recipe.id = f"{file.relative_to(root).with_suffix('').as_posix()}/{recipe.id}"
            if recipes.setdefault(recipe.id, recipe) != recipe:
                raise InputError(f"{where}: the id {recipe.id!r} already belongs to another recipe")
    if not any(recipe.has_text for recipe in recipes.values()):
        has = f"; it has {listed(sorted(unread))}" if unread else ""
        raise InputError(f"{root}: found no recipe with a title, ingredients or instructions{has}")
    if unread:
        note(f"Left unread: the fields {listed(sorted(unread), 50)}")
    if root.is_dir():
        used = (*RECIPE1M_FILES, "layer2+.json") if sources[0].name == "layer1.json" else ()
        note_unread_files(root, [*sources, *(root / name for name in used)])
    return list(recipes.values())


def own_photo(folder: Path) -> list[Path]:
    """Recipe managers give each recipe a folder. Its largest photo is the dish's."""
    if sum(map(is_table, visible_files(folder))) > 1:
        return []
    return sorted(photos.under(folder), key=os.path.getsize)[-1:]


def note_unread_files(folder: Path, read: Sequence[Path]) -> None:
    """Name the text and data files that lie beside those that were read."""
    unread = []
    for file in visible_files(folder):
        name = files.plain_name(file)
        is_data = (
            is_table(file) or name.suffix in (".txt", ".parquet", ".xlsx") or language_of(file)
        )
        if is_data and file not in read:
            unread.append(file.name)
    if unread:
        note(f"Left unread in {folder}: {listed(unread, 50)}")


def read_recipe(path: Path | str) -> Recipe:
    """One recipe, in any format or as plain text: title, ingredients, a blank line, steps."""
    path = Path(path)
    if is_table(path):
        recipes = read_recipes(path, 2)
        if len(recipes) > 1:
            raise InputError(f"{path}: expected one recipe, found several")
        return recipes[0]
    title, _, rest = "\n".join(files.read_lines(path)).strip().partition("\n")
    parts = re.split(r"\n\s*\n", rest.strip(), maxsplit=1)
    row = {"title": title, **dict(zip(("ingredients", "steps"), parts))}
    return to_recipe(row, str(path), Path, set())


# ------------------------------------------- Recipe1M -------------------------------------------

RECIPE1M_FILES = ("layer2.json", "det_ingrs.json", "remove1M.txt")
RECIPE1M_BENCHMARK = {"train": 238_407, "val": 51_118, "test": 51_303}  # the paper's pairs
TOO_LONG = 20  # steps or ingredients: im2recipe's mk_dataset.py drops such recipes


def recipe1m_table(path: Path) -> Iterator[tuple[str, Row]]:
    for where, row in records.json_rows(path):
        if not (isinstance(row, dict) and isinstance(row.get("id"), str)):
            raise InputError(f"{where}: not a Recipe1M record: it has no id")
        yield where, row


def recipe1m_rows(path: Path) -> Iterator[tuple[str, Row]]:
    """The benchmark's recipes in layer1.json, joined to their photos and ingredient names."""
    layer2, detected, duplicates = (path.with_name(name) for name in RECIPE1M_FILES)
    if path.with_name("layer2+.json").exists():  # Recipe1M+, whose photos include Recipe1M's
        layer2 = path.with_name("layer2+.json")
    removed = set(files.read_lines(duplicates)) if duplicates.exists() else set()
    images = {}
    names = {}
    kept: Counter[str] = Counter()
    where = str(path)
    try:
        for where, row in recipe1m_table(layer2):  # noqa: B007
            if row["images"] and row["id"] not in removed:
                images[row["id"]] = [image["id"] for image in row["images"]]
        for where, row in recipe1m_table(detected) if detected.exists() else ():  # noqa: B007
            if row["id"] in images:
                valid = itertools.compress(row["ingredients"], row["valid"])
                names[row["id"]] = [sys.intern(" ".join(words.words(x["text"]))) for x in valid]
        for where, row in recipe1m_table(path):
            if row["id"] not in images:
                continue
            own_names = names.pop(row["id"], None)
            ingredient_count = len(row["ingredients"] if own_names is None else own_names)
            if 0 < ingredient_count < TOO_LONG and len(row["instructions"]) < TOO_LONG:
                kept[row["partition"]] += 1
                own = [f"{row['partition']}/{name}" for name in images.pop(row["id"])]
                yield where, row | {"images": own, "@names": own_names}
    except (KeyError, TypeError) as error:
        raise InputError(f"{where}: not a Recipe1M record: {error} is missing or wrong") from None
    here = " / ".join(f"{kept[split]:,}" for split in RECIPE1M_BENCHMARK)
    paper = " / ".join(f"{count:,}" for count in RECIPE1M_BENCHMARK.values())
    lacking = [file.name for file in (detected, duplicates) if not file.exists()]
    note(
        f"Recipe1M: {here} recipes have a photo in {layer2.name} and under {TOO_LONG} steps and "
        f"ingredients. The paper's benchmark has {paper}"
        + (f", and is also filtered by {' and '.join(lacking)}, not found here" if lacking else "")
    )


def recipe1m_finder(folder: Path) -> Callable[[str], Path]:
    """Photos lie in [val/]e/f/3/d/ef3dc0de11.jpg: with the JSON files, or beside their folder."""
    parent = folder.resolve().parent
    roots = [folder, folder / "images", parent, parent / "images"]

    @functools.cache
    def root_of(split: str) -> Path:
        for root in [*(root / split for root in roots), *roots]:
            if any((root / digit).is_dir() for digit in "0123456789abcdef"):
                return root
        return folder

    def find(name: str) -> Path:
        split, _, image = name.partition("/")
        return root_of(split).joinpath(*image[:4], image)

    return find


# --------------------------------------- Checking recipes ---------------------------------------


class Fault(NamedTuple):
    kind: str
    message: str


def photos_of(recipes: Sequence[Recipe]) -> list[Path]:
    return list(itertools.chain.from_iterable(recipe.photos for recipe in recipes))


def audit(recipes: Sequence[Recipe], by_id: bool = False) -> tuple[list[Recipe], list[Fault]]:
    """The recipes that make sound pairs, and the faults. Of two copies, the held-out one stays."""
    verdicts = photos.inspect(photos_of(recipes))
    owners: dict[str, Recipe] = {}
    sound = {}
    faults = []

    def is_copy(digest: str, recipe: Recipe, what: str) -> bool:
        owner = owners.setdefault(digest, recipe)
        if owner is not recipe:
            kind = "leak across splits" if owner.split != recipe.split else f"duplicate {what}"
            same = f"same {what} as {owner.id} ({owner.split})"
            faults.append(Fault(kind, f"recipe {recipe.id} ({recipe.split}): {same}"))
        return owner is not recipe

    splits = own_splits(recipes, by_id)
    for recipe in [*splits["test"], *splits["val"], *splits["train"]]:
        if not (recipe.photos and recipe.has_text):
            lack = "no text" if recipe.photos else "no photo"
            faults.append(Fault(lack, f"recipe {recipe.id}: {lack}"))
            continue
        kept = []
        for path in recipe.photos:
            verdict = verdicts[path]
            if isinstance(verdict, InputError):
                kind = "unreadable photo" if os.path.isfile(path) else "missing photo"
                faults.append(Fault(kind, f"recipe {recipe.id}: {verdict}"))
            elif not is_copy(verdict, recipe, "photo"):
                kept.append(path)
        if kept and not is_copy(content_digest(recipe), recipe, "recipe"):
            sound[recipe.id] = replace(recipe, photos=kept)
    return [sound[recipe.id] for recipe in recipes if recipe.id in sound], faults


def note_empty_fields(recipes: Sequence[Recipe]) -> None:
    for name in ("title", "ingredients", "steps", "photos"):
        if not any(getattr(recipe, name) for recipe in recipes):
            note(f"No recipe has any {name}. The columns that are read: {RECIPE_LAYOUT}")


def read_pairs(path: Path | str, limit: int = 0, by_id: bool = False) -> list[Recipe]:
    """The recipes to train or score on. Every record and photo left out is named."""
    recipes = read_recipes(path, limit)
    note_empty_fields(recipes)
    sound, faults = audit(recipes, by_id)
    leave_out([fault.message for fault in faults], len(recipes) - len(sound), len(recipes), path)
    return sound


def with_readable_photos(recipes: Sequence[Recipe]) -> list[Recipe]:
    """For searching, where a recipe needs no photo and copies do no harm."""
    verdicts = photos.inspect(photos_of(recipes))
    broken = {path for path, verdict in verdicts.items() if isinstance(verdict, InputError)}
    for path in sorted(broken):
        note(f"Left out: {verdicts[path]}")
    readable = []
    for recipe in recipes:
        readable.append(replace(recipe, photos=[x for x in recipe.photos if x not in broken]))
    return readable


def recipes_digest(recipes: Sequence[Recipe]) -> str:
    """Changes with any text, split or photo."""
    texts = []
    for x in recipes:
        texts.append(files.digest(x.id, x.title, x.ingredients, x.steps, x.split, len(x.photos)))
    return files.digest(texts, photos.digests(photos_of(recipes)))


def example_digests(recipes: Sequence[Recipe]) -> dict[str, Sequence[str]]:
    """id -> digests of the recipe's text and of its photos, to tell overlap with training by."""
    of_photo = photos.inspect(photos_of(recipes))
    digests: dict[str, Sequence[str]] = {}
    for recipe in recipes:
        digests[recipe.id] = [content_digest(recipe), *(str(of_photo[x]) for x in recipe.photos)]
    return digests


# ----------------------------------------- Parallel text -----------------------------------------


@dataclass
class Sentences:
    """One split. Line i of each list belongs to sentence i."""

    source: list[str]  # lowercased and tokenised
    target: list[str]
    image_names: list[str]  # empty without an image list
    file: Path


Photos = list[Path | None]  # for each sentence
TEXT_LAYOUT = "train.en, train.de, val.en, val.de with a sentence on each line"
NOT_LANGUAGES = set("txt py md sh js ts csv tsv log bin idx npy npz pt pth png jpg gif tif".split())
NOT_LANGUAGES |= set("pdf zip tar yml ini cfg pkl db xml out bak tok bpe ids src tgt".split())
PROCESSING = re.compile(r"\.(lc|norm|tok|bpe|tc|clean)\b")


def language_of(file: Path) -> str:
    ending = files.plain_name(file).suffix.removeprefix(".")
    return ending if re.fullmatch("[a-z]{2,3}", ending) and ending not in NOT_LANGUAGES else ""


def split_of(file: Path) -> str:
    """train, val or a name that starts with test, such as test.2016. Otherwise ""."""
    name = PROCESSING.sub("", files.plain_name(file).stem)
    return SPLITS.get(name, name if name.startswith("test") else "")


def text_files(path: Path, languages: Sequence[str]) -> dict[str, dict[str, Path]]:
    """split -> language -> file, in a plain folder or anywhere in the multi30k/dataset repository.

    A table such as train.jsonl, with a column for each language, stands for all of them.
    """
    folders = [path, path / "tok", path / "task1/tok", path / "data/task1/tok"]
    if path.resolve().name == "image_splits":
        folders = [path / "../tok"]
    for folder in filter(Path.is_dir, folders):
        found: dict[str, dict[str, Path]] = {}
        tokenised_first = sorted(visible_files(folder), key=lambda file: ".tok." not in file.name)
        for file in filter(split_of, tokenised_first):
            own = languages if has_columns(file, languages) else [language_of(file)]
            for language in filter(None, own):
                earlier = found.setdefault(split_of(file), {}).setdefault(language, file)
                if earlier != file and (".tok." in earlier.name) == (".tok." in file.name):
                    raise InputError(
                        f"{folder}: {earlier.name} and {file.name} are both the "
                        f"{split_of(file)} split; move one away"
                    )
        if found:
            return dict(sorted(found.items(), key=lambda x: (x[0].startswith("test"), x[0])))
    return {}


def paired_rows(file: Path, languages: Sequence[str]) -> Iterator[tuple[str, Row]]:
    """Rows such as {"en": ..., "de": ...}, also inside Hugging Face's {"translation": ...}."""

    def is_header(cells: list[str]) -> bool:
        return set(languages) <= {records.simplified(cell) for cell in cells}

    for where, row in records.rows(file, is_header, ", ".join(languages)):
        if isinstance(row, dict) and isinstance(row.get("translation"), dict):
            row = row.pop("translation") | row
        if not (isinstance(row, dict) and is_header(list(row))):
            raise InputError(f"{where}: expected the fields {', '.join(languages)}")
        yield where, {records.simplified(name): value for name, value in row.items()}


def has_columns(file: Path, languages: Sequence[str]) -> bool:
    try:
        return is_table(file) and bool(next(paired_rows(file, languages), None))
    except InputError:
        return False


def image_list(text: Path) -> Path | None:
    """The file that names a photo for each line of a text."""
    split = PROCESSING.sub("", Path(text.name.removesuffix(".gz")).stem)
    candidates = [
        text.parent / f"{split}.images",
        text.parent / f"image_splits/{split}.txt",
        text.parent / f"../image_splits/{split}.txt",
    ]
    return next(filter(Path.exists, candidates), None)


def check_lengths(lines: Sequence[str], name: object, first: int = 1) -> None:
    for number, line in enumerate(lines, first):
        is_long = len(line) > MAX_WORDS
        if is_long and (len(line) > 20 * MAX_WORDS or len(line.split()) > MAX_WORDS):
            raise InputError(
                f"{name}, line {number}: over {MAX_WORDS} words and marks; "
                "put one sentence on each line"
            )


def tokenised(lines: list[str], language: str, file: Path) -> list[str]:
    check_lengths(lines, file)
    if ".tok." in file.name:
        return [moses.without_bpe(line) for line in lines]
    lines = [moses.tokenise(line, language) for line in lines]
    check_lengths(lines, file)
    return lines


def read_split(source_file: Path, target_file: Path, src: str, tgt: str) -> Sentences:
    names: list[str] = []
    if is_table(source_file):
        rows = [row for _, row in paired_rows(source_file, (src, tgt))]
        source = [" ".join(records.leaves(row[src])) for row in rows]
        target = [" ".join(records.leaves(row[tgt])) for row in rows]
        columns = tuple(rows[0])
        photo_column = columns_for(columns)["photos"][:1]
        for column in photo_column:
            names = [" ".join(records.leaves(row.get(column))) for row in rows]
        if unread := [name for name in columns if name not in (src, tgt, *photo_column)]:
            note(f"Left unread in {source_file}: the fields {listed(unread)}")
    elif names_file := image_list(source_file):
        source, target, names = files.read_aligned(source_file, target_file, names_file)
    else:
        source, target = files.read_aligned(source_file, target_file)
    source = tokenised(source, src, source_file)
    target = source if src == tgt else tokenised(target, tgt, target_file)
    return Sentences(source, target, names, source_file)


def half_blank(text: Sentences) -> list[str]:
    """A message for each line that has only one of its two sides."""
    messages = []
    for number, (source, target) in enumerate(zip(text.source, text.target), 1):
        if bool(source) != bool(target):
            side = "translation" if source else "source"
            messages.append(f"{text.file}, line {number}: the {side} is blank")
    return messages


def read_parallel(path: Path | str, src: str, tgt: str) -> dict[str, Sentences]:
    """Every split that has both languages."""
    found = text_files(Path(path), (src, tgt))
    splits = {}
    read = []
    for split, by_language in found.items():
        if src in by_language and tgt in by_language:
            splits[split] = read_split(by_language[src], by_language[tgt], src, tgt)
            read += [by_language[src], by_language[tgt]]
    if not splits:
        raise no_parallel_text(Path(path), src, tgt)
    note_unread_files(read[0].parent, read)
    for split, text in splits.items():
        if split != "train" and (blank := half_blank(text)):
            if len(blank) > len(text.source) / 4:
                raise InputError(f"{blank[0]}, as on {len(blank) - 1} more lines of {split}")
            note(f"Scored as they stand, which lowers BLEU: {listed(blank)}")
    return splits


def no_parallel_text(path: Path, src: str, tgt: str) -> InputError:
    if not path.exists():
        return InputError(f"{path}: no such folder")
    inside = visible_files(path) if path.is_dir() else [path]
    for file in inside:
        files.refuse_if_not_text(file)
        if is_table(file) and split_of(file):
            next(paired_rows(file, (src, tgt)), None)  # refuses it, with the reason
    wanted = TEXT_LAYOUT.replace(".en", f".{src}").replace(".de", f".{tgt}")
    holds = listed([file.name for file in inside]) or "no file"
    return InputError(
        f"{path}: found no parallel text, only {holds}. It needs a folder of {wanted}, "
        f"or of train.jsonl and val.jsonl with the fields {src} and {tgt}"
    )


def numbered_photos(folder: Path, count: int) -> list[Path]:
    """<line number>.png, counted from 1 unless there is a 0.png."""
    first = 0 if (folder / "0.png").exists() else 1
    if first == 0 and (folder / f"{count}.png").exists():
        raise InputError(f"{folder}: holds both 0.png and {count}.png for {count} sentences")
    if first == 0:
        note(f"{folder} holds 0.png, so its photos are counted from 0")
    return [folder / f"{first + line}.png" for line in range(count)]


def find_photos(splits: dict[str, Sentences], folder: Path | str) -> dict[str, Photos]:
    """Each sentence's photo or None: by the image list, or as <split>/<line number>.png."""
    folder = Path(folder)
    find = photos.Finder(folder)
    is_ours = (folder / "settings.json").exists()  # written by diffusion_images.py
    named = {}
    for split, text in splits.items():
        if text.image_names and not is_ours:
            named[split] = [find(name) if name else folder for name in text.image_names]
        else:
            named[split] = numbered_photos(folder / split, len(text.source))
    verdicts = photos.inspect(list(filter(os.path.isfile, itertools.chain(*named.values()))))
    if not verdicts:
        raise InputError(
            f"{folder}: holds no photo named in the image lists, and no <split>/<line number>.png"
        )
    broken = [str(verdict) for verdict in verdicts.values() if isinstance(verdict, InputError)]
    leave_out(broken, len(broken), len(verdicts), folder)
    found = {}
    for split, paths in named.items():
        found[split] = [path if isinstance(verdicts.get(path), str) else None for path in paths]
    return found


def shared_photos(systems: dict[str, dict[str, Photos]]) -> dict[str, dict[str, Photos]]:
    """Keep a sentence's photo only where every system has one, so that all see the same lines."""
    shared: dict[str, dict[str, Photos]] = {name: {} for name in systems}
    for name, found in systems.items():
        for split, own in found.items():
            lines = zip(own, *(other[split] for other in systems.values()))
            shared[name][split] = [line[0] if all(line) else None for line in lines]
    return shared


def listed_photos(path: Path, sentences: Sequence[str]) -> Photos:
    """From a file with a photo's name, or a blank, for each sentence."""
    names = [name.strip() for name in files.read_lines(path)]
    if any(names[len(sentences) :]) or any(line.strip() for line in sentences[len(names) :]):
        raise InputError(f"{len(sentences)} sentences, but {path} has {len(names)} lines")
    find = photos.Finder(path.parent)
    names += [""] * len(sentences)
    return [find(name) if name else None for name in names[: len(sentences)]]


def sentence_digests(text: Sentences) -> dict[str, Sequence[str]]:
    """ "line 7" -> the digest of its source, to tell overlap with training by."""
    numbered = enumerate(text.source, 1)
    return {f"line {number}": [files.digest(line)] for number, line in numbered if line}


def usual_casing(path: Path | str, src: str, tgt: str) -> dict[str, str]:
    """lowercase word -> how the training translations usually write it inside a sentence."""
    file = text_files(Path(path), (src, tgt))["train"][tgt]
    raw = file.parent.parent / f"raw/train.{tgt}.gz"
    if is_table(file):
        lines = [str(row[tgt]) for _, row in paired_rows(file, (src, tgt))]
    else:
        lines = files.read_lines(raw if ".tok." in file.name and raw.exists() else file)
    counts: Counter[str] = Counter()
    for line in lines:
        counts.update(re.findall(r"\w+", moses.without_bpe(line))[1:])
    usual = {word.lower(): word for word, _ in reversed(counts.most_common())}
    return {lower: word for lower, word in usual.items() if lower != word}


CAPTION_COLUMNS = ("caption", "captions", "comment", "description", "sentence", "text")
PHOTO_CELL = re.compile(r'\.(jpe?g|png|webp)(#\d+)?"?([,;|\t]|$)', re.IGNORECASE)


def caption_columns(names: Sequence[str]) -> list[str]:
    """The photos' column and the captions', if there are both."""
    short = tuple(name for name in names if len(name) < 20)  # a clause of a caption is no column
    captions = [name for name in short if records.simplified(name) in CAPTION_COLUMNS]
    photo_columns = columns_for(short)["photos"] if captions else []
    return [photo_columns[0], captions[0]] if photo_columns else []


def captions_in_table(path: Path) -> Sentences:
    """A row holds a photo's name and its caption or, in JSON, a list of them."""
    captions: list[str] = []
    names: list[str] = []
    for where, row in records.rows(path, caption_columns, "image, caption"):
        if not (isinstance(row, dict) and (columns := caption_columns(list(row)))):
            raise InputError(f"{where}: expected the fields image and caption")
        photo, own_captions = (records.leaves(row[column]) for column in columns)
        captions += own_captions
        names += [" ".join(photo)] * len(own_captions)
    return Sentences(captions, captions, names, path)


def read_captions(path: Path, names: Path | None, src: str) -> Sentences:
    """Lines with an image list, a table, or Flickr's "photo#0<tab>caption"."""
    names = names or image_list(path)
    if names:
        lines, image_names = files.read_aligned(path, names)
    elif records.is_json(path):
        return captions_in_table(path)
    else:
        (lines,) = files.read_aligned(path)
        *_, header = records.find_header(iter(lines), caption_columns)
        if header:
            return captions_in_table(path)
        image_names = []
        if all(re.match(r"\S+\.\w+(#\d+)?\t", line) for line in lines if line):
            image_names = [line.partition("\t")[0] for line in lines]
            lines = [line.partition("\t")[2] for line in lines]
        elif sum(bool(PHOTO_CELL.search(line)) for line in lines) > len(lines) / 2:
            raise InputError(f"{path}: its lines name photos; add a header, such as image,caption")
    if ".tok." in path.name:
        lines = [moses.detokenise(line, src) for line in lines]
    return Sentences(lines, lines, image_names, path)


# ------------------------------------------- Commands -------------------------------------------


def check_recipes(path: Path) -> Row:
    recipes = read_recipes(path)
    note_empty_fields(recipes)
    sound, faults = audit(recipes)
    for fault in faults:
        note(fault.message)
    found = own_splits(recipes)
    usable = own_splits(sound)
    file = recipe_files(path)[0]
    first = recipes[0]
    kinds = Counter(fault.kind for fault in faults)
    return {
        "format": "Recipe1M" if file.name == "layer1.json" else f"recipes as {file.suffix}",
        "splits": [
            {"split": split, "recipes": len(found[split]), "usable": len(usable[split])}
            for split in found
        ],
        "with title": sum(bool(recipe.title) for recipe in recipes),
        "with ingredients": sum(bool(recipe.ingredients) for recipe in recipes),
        "with steps": sum(bool(recipe.steps) for recipe in recipes),
        "faults": [{"fault": kind, "count": count} for kind, count in kinds.items()] or "none",
        "the first recipe, as the model reads it": {
            "title": first.title,
            "ingredient names": ingredient_names(first),
            "steps": first.steps,
            "photos": [str(photo) for photo in first.photos],
        },
    }


def check_text(path: Path, src: str, tgt: str, images: Path | None) -> Row:
    splits = read_parallel(path, src, tgt)
    found = find_photos(splits, images) if images else {}
    digests = {split: photos.digests(list(filter(None, found[split]))) for split in found}
    trained_on = set(splits["train"].source) if "train" in splits else set()
    rows = []
    for split, text in splits.items():
        blank = sum(not (source and target) for source, target in zip(text.source, text.target))
        row: Row = {"split": split, "sentences": len(text.source), "blank": blank}
        if split != "train":
            row["also in train"] = sum(line in trained_on for line in text.source)
        if images:
            own = digests[split]
            row["with a photo"] = len(own)
            row["duplicate photos"] = len(own) - len(set(own))
            if split != "train":
                row["photos also in train"] = len(set(own) & set(digests.get("train", [])))
        rows.append(row)
    split, text = next(iter(splits.items()))
    first = {
        f"{src}, tokenised": text.source[0],
        f"{tgt}, tokenised": text.target[0],
        f"{src}, restored": moses.detokenise(text.source[0], src),
        f"{tgt}, restored": moses.detokenise(text.target[0], tgt),
    }
    if images:
        first["photo"] = str(found[split][0])
    return {
        "format": f"parallel text, {src} to {tgt}",
        "splits": rows,
        "the first pair, as the model reads it": first,
    }


def holds_sentences(path: Path, src: str, tgt: str) -> bool:
    """Is it meant as parallel text, in a layout that we read or not?"""
    if not path.is_dir():
        return bool(language_of(path)) or has_columns(path, (src, tgt))
    if any(src in by_language for by_language in text_files(path, (src, tgt)).values()):
        return True
    inside = visible_files(path)
    if any(map(is_table, inside)):
        return any(has_columns(file, (src, tgt)) for file in inside)
    return any(language_of(file) or file.suffix == ".txt" for file in inside) and not any(
        map(is_table, photos.walk(path))
    )


def check(path: Path, /, src: str = "en", tgt: str = "de", images: Path | None = None) -> Row:
    """Say what a recipe collection, or a parallel text and its --images, holds."""
    if holds_sentences(path, src, tgt):
        return check_text(path, src, tgt, images)
    return check_recipes(path)


def write_our_recipes(folder: Path, split_of_id: dict[str, str]) -> int:
    """recipes.jsonl: the rows of Kaggle's CSV that our split lists, in its order."""
    tables = sorted(folder.glob("*Mapping.csv"))
    if not tables:
        raise InputError(f"{folder}: the archive lacks Kaggle's CSV file of recipes")
    find = photos.Finder(folder)
    rows: dict[str, Row] = {}
    for where, row in recipe_rows(tables[0]):
        recipe_id = downloads.recipe_id(row.get("Image_Name", ""))
        if recipe_id in split_of_id and recipe_id not in rows:
            recipe = to_recipe(row, where, find, set())
            rows[recipe_id] = {
                "id": recipe_id,
                "title": recipe.title,
                "ingredients": recipe.ingredients,
                "instructions": recipe.steps,
                "images": [photo.relative_to(folder).as_posix() for photo in recipe.photos],
                "split": split_of_id[recipe_id],
            }
    if len(rows) < len(split_of_id):
        note(f"The download has only {len(rows)} of the {len(split_of_id)} recipes of our split")
    lines = [json.dumps(rows[recipe_id]) for recipe_id in sorted(rows)]
    target = folder / "recipes.jsonl"
    if target.exists() and files.read_lines(target) != lines:
        raise InputError(f"{target} already holds other recipes; move it, or name another folder")
    files.write_lines(target, lines)
    return len(rows)


def download(name: Literal["recipes", "multi30k", "flickr8k"], folder: Path, /) -> Row:
    """Fetch the Kaggle recipes with our split, Multi30k's text, or Flickr8k's photos."""
    if name == "multi30k":
        downloads.multi30k(folder)
        return {"folder": str(folder), "splits": ", ".join(downloads.MULTI30K_SPLITS)}
    if name == "flickr8k":
        downloads.unpack(downloads.FLICKR8K, folder / "flickr8k.zip")
        return {"folder": str(folder), "photos": len(photos.under(folder))}
    downloads.unpack(downloads.KAGGLE, folder / "recipes.zip")
    return {"folder": str(folder), "recipes": write_our_recipes(folder, downloads.recipe_splits())}


def demo(folder: Path, /) -> Row:
    """Write the demo sets, as examples of the formats."""
    return {name: str(demos.folder(name, folder)) for name in demos.WRITERS}


def main() -> None:
    cli.run(__doc__, check, demo, download)


if __name__ == "__main__":
    main()
