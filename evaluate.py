"""Measuring: frozen encoders and their cache, drawn sets whose truth is known, scores, and figures.

python evaluate.py retrieval PHOTOS.npy RECIPES.npy   MedR and recall, both ways
python evaluate.py fid DIR DIR                        Fréchet distance between two folders of images
python evaluate.py bleu HYPOTHESES REFERENCES         sacreBLEU, with its signature
python evaluate.py compare RUN...                     translation runs in one table, with significance
python evaluate.py clipscore CAPTIONS IMAGES          how well images fit their captions
"""

import functools
import itertools
import json
import os
import random
import re
import tempfile
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import filelock
import numpy as np
import sacrebleu.significance
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

if TYPE_CHECKING or not __package__:
    import data
else:
    from . import data

INCEPTION = "timm/inception_v3.tv_in1k"
CLIP = "openai/clip-vit-base-patch32"

# ---------------------------- Frozen models that read photos and text, and their cache -----------------------------


def pretrained(loader: Any, name: str, **options: Any) -> Any:
    """`loader.from_pretrained`, for a hub id or a folder, asking the network only for what is not on disk."""
    import huggingface_hub
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        try:
            return loader.from_pretrained(name, local_files_only=True, trust_remote_code=False, **options)
        except (OSError, ValueError, TypeError, AttributeError):
            if Path(name).is_dir():
                raise
            huggingface_hub.model_info(name, timeout=10)  # fails at once, where a download would keep retrying
            return loader.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # the hub, its HTTP client and each model class raise their own kinds
        reason = str(error).strip().partition("\n")[0][:200]
        raise data.InputError(f"cannot load the model {name} ({reason}); pass a folder that holds it") from None


def weights_digest(model: torch.nn.Module) -> str:
    """Tells models apart by a sample of every tensor."""
    return data.digest([x.flatten()[:: x.numel() // 64 + 1].tolist() for x in model.state_dict().values()])


class Encoder:
    """A frozen model from the hub or a folder, with its own preprocessing: CLIP-like, vision-only or text-only."""

    def __init__(self, name: str, dtype: torch.dtype | None = None) -> None:
        import transformers

        self.name, self.classes = name, transformers
        self.model = pretrained(transformers.AutoModel, name, dtype=dtype or data.fast_dtype())
        self.model.eval().to(data.DEVICE, memory_format=torch.channels_last)  # twice as fast for a CNN
        self.two_towers = hasattr(self.model, "get_text_features")

    @functools.cached_property
    def processor(self) -> Any:
        return pretrained(self.classes.AutoImageProcessor, self.name)

    @functools.cached_property
    def tokenizer(self) -> Any:
        return pretrained(self.classes.AutoTokenizer, self.name)

    def pixels(self, images: Sequence[Image.Image]) -> Tensor:
        return self.processor(list(images), return_tensors="pt")["pixel_values"].to(data.DEVICE, self.model.dtype)

    @torch.no_grad()
    def patches(self, images: Sequence[Image.Image]) -> Tensor:
        """(images, patches, width)"""
        hidden = (self.model.vision_model if self.two_towers else self.model)(self.pixels(images)).last_hidden_state
        return hidden.flatten(2).mT if hidden.ndim == 4 else hidden

    @torch.no_grad()
    def photos(self, images: Sequence[Image.Image]) -> Tensor:
        """(images, width), of unit length"""
        if not self.two_towers:
            return F.normalize(self.patches(images).mean(1).float())
        pooled = self.model.get_image_features(self.pixels(images)).pooler_output
        return F.normalize(pooled.float())

    @torch.no_grad()
    def texts(self, texts: Sequence[str]) -> Tensor:
        """(texts, width), of unit length. Text past the model's context is not read."""
        length = min(512, self.model.config.get_text_config().max_position_embeddings, self.tokenizer.model_max_length)
        padding = "max_length" if "siglip" in self.model.config.model_type else True  # SigLIP pools the last position
        tokens = self.tokenizer(list(texts), padding=padding, truncation=True, max_length=length, return_tensors="pt")
        tokens = tokens.to(data.DEVICE)
        if self.two_towers:
            pooled = self.model.get_text_features(**tokens).pooler_output
        else:
            pooled = (self.model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
        return F.normalize(pooled.float())

    def identity(self, side: Literal["photos", "texts"]) -> str:
        """Changes whenever the features would."""
        preprocessing = self.processor.to_dict() if side == "photos" else self.tokenizer("A pinch of Sél")["input_ids"]
        return data.digest(weights_digest(self.model), preprocessing)


@dataclass
class Features:
    """Rows of a memory-mapped float16 file, read only when indexed."""

    store: np.ndarray
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Tensor:
        return data.to_device(torch.from_numpy(np.take(self.store, self.rows[index], axis=0)))


def cached(name: str, items: Sequence[Any], compute: Callable[[Sequence[Any]], Tensor], batch: int = 16) -> Features:
    """`compute(items)` for photos (paths) or texts, each computed once, ever.

    A row is filed under the digest of its item's content, in a folder named for the computation, so it cannot go
    stale. Rows are written before their keys, so a kill loses one batch at most.
    """
    folder = data.cache_folder() / "features" / name
    folder.mkdir(parents=True, exist_ok=True)
    index, store, shape, lock = folder / "keys", folder / "rows.f16", folder / "shape.json", folder / "lock"
    index.touch()
    keys = data.in_threads(lambda item: data.file_digest(item) if isinstance(item, Path) else data.digest(item), items)

    def rows() -> dict[str, int]:
        return {key: row for row, key in reversed(list(enumerate(re.findall(".{32}", index.read_text()))))}

    known = rows()
    data.barrier()
    missing = list({key: item for key, item in zip(keys, items) if key not in known}.items())
    mine = data.batched(missing, batch)[data.RANK :: data.WORLD]
    for part in data.progress(mine, f"Caching {len(missing)} features"):
        with torch.no_grad():
            values = compute([item for _, item in part]).half().cpu().numpy()
        if not np.isfinite(values).all():
            raise data.InputError(f"the encoder gave NaN or overflowed near {part[0][1]}")
        with filelock.FileLock(lock), index.open("r+b") as key_file, store.open("ab") as row_file:
            count = index.stat().st_size // 32
            if count == 0:
                data.write_lines(shape, [json.dumps(values.shape[1:])])
            row_file.truncate(count * values[0].nbytes)
            row_file.write(values.tobytes())
            row_file.flush()
            os.fsync(row_file.fileno())
            key_file.seek(count * 32)
            key_file.write("".join(key for key, _ in part).encode())
    data.barrier()
    known = rows()
    size = (max(known.values()) + 1, *json.loads(shape.read_text()))
    return Features(np.memmap(store, np.float16, "r", shape=size), np.array([known[key] for key in keys]))


class PhotoFiles:
    """Like `Features`, but of pixels, decoded whenever they are indexed."""

    def __init__(self, paths: Sequence[Path], size: int) -> None:
        self.paths, self.size = np.array(paths), size

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: Any) -> Tensor:
        return data.read_pixels(self.paths[index].tolist(), self.size)


def photo_pixels(paths: Sequence[Path], size: int, cache: bool = True) -> Features | PhotoFiles:
    """Thumbnails are worth caching. Larger pixels would fill the disk."""
    if cache and size <= 64:
        return cached(f"pixels-{size}", paths, lambda part: data.read_pixels(part, size), 256)
    return PhotoFiles(paths, size)


# --------------------------- The demo sets, drawn from a seed so that the truth is known ----------------------------

FOODS = {
    "tomato": "#d62718", "spinach": "#1d7a2a", "corn": "#f7d917", "carrot": "#f5820d",
    "beetroot": "#8e1a78", "lentil": "#5c3317", "pea": "#9be04a", "salmon": "#ff9fa8",
}  # fmt: skip
DISH_MEANING = {"base": list(FOODS), "topping": list(FOODS), "sauce": list(FOODS), "cut": ["cubes", "strips", "rings"]}
DISH_SHAPE = {
    "plate": ["round", "square"], "glaze": ["white", "skyblue", "silver"],
    "table": ["black", "navy", "teal", "slategray"], "x": ["12", "16", "20"], "y": ["12", "16", "20"],
}  # fmt: skip
DISH_CHOICES = [*DISH_MEANING.values(), *DISH_SHAPE.values()]  # for each argument of `draw_dish`
COLOURS = {
    "red": ("#e83030", "roter"),
    "green": ("#30d040", "grüner"),
    "blue": ("#3860ff", "blauer"),
    "yellow": ("#f0e030", "gelber"),
}
FIGURES = {"circle": "Kreis", "square": "Würfel", "triangle": "Keil"}


def draw_dish(
    base: str, topping: str, sauce: str, cut: str, plate: str, glaze: str, table: str, x: str, y: str
) -> Image.Image:
    """32 x 32 pixels. The first four arguments are the meaning, the rest the shape."""
    image = Image.new("RGB", (128, 128), table)
    pen = ImageDraw.Draw(image)

    def box(wide: int, high: int, right: int = 0, down: int = 0) -> list[int]:
        left, top = 4 * (int(x) + right - wide), 4 * (int(y) + down - high)
        return [left, top, left + 8 * wide - 1, top + 8 * high - 1]

    pen.rounded_rectangle(box(12, 12), 48 if plate == "round" else 8, glaze)
    pen.ellipse(box(10, 10), FOODS[base])
    if cut == "rings":
        pen.ellipse(box(8, 8), outline=FOODS[topping], width=12)
    pieces = {
        "cubes": [(2, 2, i, j) for i, j in ((-6, 0), (6, 0), (0, -6), (0, 6))],
        "strips": [(6, 2, 0, -6), (6, 2, 0, 6)],
    }
    for piece in pieces.get(cut, []):
        pen.rectangle(box(*piece), FOODS[topping])
    pen.ellipse(box(3, 3), FOODS[sauce])
    return image.reduce(4)


def write_dishes(folder: Path, rng: random.Random) -> None:
    """1,008 different recipes. A photo's name lists the arguments that drew it."""
    meanings = [m for m in itertools.product(*DISH_MEANING.values()) if len(set(m)) == 4]
    rng.shuffle(meanings)
    (folder / "images").mkdir(parents=True)
    rows = []
    for number, (base, topping, sauce, cut) in enumerate(meanings):
        split = "test" if number < 150 else "val" if number < 300 else "train"
        shapes = rng.sample(list(itertools.product(*DISH_SHAPE.values())), 12 if split == "train" else 1)
        names = ["-".join((base, topping, sauce, cut, *shape)) for shape in shapes]
        for name in names:
            draw_dish(*name.split("-")).save(folder / f"images/{name}.png")
        row = {"id": f"dish{number}", "title": f"{base} stew with {topping} {cut} and {sauce} sauce".capitalize()}
        ingredients = [f"2 cups {base} stew", f"100 g {topping} {cut}", f"1 tbsp {sauce} sauce"]
        steps = [f"Simmer the {base}.", f"Cut the {topping} into {cut}.", f"Finish with {sauce} sauce."]
        images = [f"images/{name}.png" for name in names]
        rows.append(row | {"ingredients": ingredients, "instructions": steps, "images": images, "split": split})
    data.write_lines(folder / "recipes.jsonl", map(json.dumps, rows))


def draw_object(colour: str, figure: str, right: int, down: int) -> Image.Image:
    """One 16 x 16 quarter of a scene."""
    image = Image.new("RGB", (64, 64))
    pen, x, y = ImageDraw.Draw(image), 8 + 4 * right, 8 + 4 * down
    if figure == "triangle":
        pen.polygon([(x, y + 47), (x + 47, y + 47), (x + 24, y)], COLOURS[colour][0])
    else:
        (pen.ellipse if figure == "circle" else pen.rectangle)((x, y, x + 47, y + 47), COLOURS[colour][0])
    return image.reduce(4)


def write_scenes(folder: Path, rng: random.Random, complete: bool = False) -> None:
    """Captions leave objects out unless `complete`, and say "coloured" where only the picture tells which colour."""
    (folder / "images").mkdir(parents=True)
    for split, count in {"train": 3000, "val": 200, "test": 300}.items():
        rows = []
        for number in range(count):
            objects = [(rng.choice(list(COLOURS)), figure) for figure in rng.sample(list(FIGURES), rng.randint(1, 3))]
            image = Image.new("RGB", (32, 32))
            for item, corner in zip(objects, rng.sample([(0, 0), (16, 0), (0, 16), (16, 16)], 3)):
                image.paste(draw_object(*item, rng.randint(-1, 1), rng.randint(-1, 1)), corner)
            image.save(folder / f"images/{split}{number}.png")
            named = objects if complete else objects[: rng.randint(1, 2)]
            vague = rng.randrange(len(named)) if rng.random() < 0.5 else None
            english = " and ".join(f"a {'coloured' if i == vague else c} {f}" for i, (c, f) in enumerate(named))
            german = " und ".join(f"ein {COLOURS[c][1]} {FIGURES[f]}" for c, f in named)
            rows.append((f"A{english[1:]}.", f"E{german[1:]}.", f"{split}{number}.png"))
        for ending, lines in zip(("en", "de", "images"), zip(*rows)):
            data.write_lines(folder / f"{split}.{ending}", lines)


DEMOS = {
    "dishes": write_dishes,
    "scenes": write_scenes,
    "scenes-complete": functools.partial(write_scenes, complete=True),
}


def demo_set(name: str, root: Path | None = None) -> Path:
    """The folder of a demo set, drawn on first use."""
    folder = (root or data.cache_folder() / "demo-1") / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.parent / ".lock"), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        if not folder.exists():
            DEMOS[name](Path(scratch, name), random.Random(name))  # type: ignore[operator]
            Path(scratch, name).rename(folder)
    data.note(f"The drawn demo set '{name}' is in {folder}")
    return folder


# ----------------------------------------------------- Retrieval -----------------------------------------------------


def dot_products(a: Tensor, b: Tensor) -> Tensor:
    """a @ b.T in float32, without gradients. On AMD processors oneDNN is up to twice as fast as torch's default."""
    return F.linear(a.to_mkldnn(), b).to_dense() if a.is_cpu and torch.backends.mkldnn.is_available() else a @ b.T


def ranks(photos: Tensor, recipes: Tensor) -> Tensor:
    """(2, pairs): each photo's rank for its recipe, then each recipe's for its photo. By cosine, from 1.

    A tie (within rounding, 1e-6) counts against the model, so a collapsed model comes last, not first.
    """
    photos, recipes = F.normalize(photos.float()), F.normalize(recipes.float())
    true = (photos * recipes).sum(1) - 1e-6
    counts = photos.new_zeros(2, len(photos))
    for i, j in itertools.product([slice(s, s + 2048) for s in range(0, len(photos), 2048)], repeat=2):
        similarity = dot_products(photos[i], recipes[j])
        if i == j:
            similarity.fill_diagonal_(2)  # the true match always counts
        counts[0, i] += torch.ge(similarity, true[i, None], out=torch.empty_like(similarity)).sum(1)
        counts[1, j] += similarity.ge_(true[j]).sum(0)
    return counts.long()


def mark_down_hubs(x: Tensor, others: Tensor, weight: float, of_photos: bool) -> Tensor:
    """Lengthen unit vectors, so that 3 times the cosine of a photo's and a recipe's is cos(V, R) - hub(V) - hub(R).

    A hub is near to everything on the other side, and steals first places. Its mean cosine to its 16 nearest
    training neighbours marks it down (Chowdhury et al. 2024). Four more coordinates carry that at a fixed length.
    """
    others = F.normalize(others)
    nearest = torch.cat([(part @ others.T).topk(min(16, len(others))).values for part in x.split(1024)])
    hub = weight * nearest.mean(1)
    own, other = [-hub, (1 - hub**2).sqrt()], [torch.ones_like(hub), torch.zeros_like(hub)]
    return torch.cat([x, torch.stack(own + other if of_photos else other + own, 1)], 1) / 3**0.5


def retrieval_scores(photos: Tensor, recipes: Tensor, pool: int = 1000, seed: int = 0) -> list[data.Row]:
    """The protocol of Salvador et al. 2017: the mean over 10 random pools of pairs, or all pairs if there are fewer."""
    if photos.ndim != 2 or photos.shape != recipes.shape or not len(photos) or pool < 1:
        raise data.InputError(
            f"need two (pairs, width) arrays and a pool: got {[*photos.shape]}, {[*recipes.shape]}, {pool}"
        )
    if not (photos.isfinite().all() and recipes.isfinite().all()):
        raise data.InputError("the embeddings hold NaN or infinity")
    if len(photos) > 1 and min(F.normalize(x.float()).var(0).sum() for x in (photos, recipes)) < 1e-4:
        data.note("The embeddings have collapsed: nearly all point the same way")
    rng, pool = np.random.default_rng(seed), min(pool, len(photos))
    pools: list[Any] = [...] if pool == len(photos) else [rng.choice(len(photos), pool, False) for _ in range(10)]
    found = np.stack([ranks(photos[p], recipes[p]).cpu() for p in pools], 1)  # (2, pools, pairs)
    return [
        {"direction": name, "pool": pool, "MedR": float(np.median(r, 1).mean())}
        | {f"R@{k}": float(100 * (r <= k).mean()) for k in (1, 5, 10)}
        for name, r in zip(("photo to recipe", "recipe to photo", "chance"), (*found, np.arange(1, pool + 1)[None]))
    ]


# -------------------------------------------------- Generated images --------------------------------------------------


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """‖μa - μb‖² + tr(Σa + Σb - 2 √(Σa Σb)) for (samples, width) features, in float64.

    With Σa = RᵀR, Σa Σb has the eigenvalues of the symmetric R Σb Rᵀ, so the trace of its root is real at any rank.
    """
    if min(len(first), len(second)) < 2:
        raise data.InputError("FID needs at least two images on each side")
    a, b = first.cpu().numpy(), second.cpu().numpy()
    gap, (sigma_a, sigma_b) = a.mean(0, np.float64) - b.mean(0, np.float64), (np.cov(x.T) for x in (a, b))
    if len(a) <= len(sigma_a):
        root = (a - a.mean(0, np.float64)) / (len(a) - 1) ** 0.5
    else:
        values, vectors = np.linalg.eigh(sigma_a)
        root = (vectors * values.clip(0) ** 0.5).T
    shared = (np.linalg.eigvalsh(root @ sigma_b @ root.T).clip(0) ** 0.5).sum()
    return max(0.0, float(gap @ gap + sigma_a.trace() + sigma_b.trace() - 2 * shared))


def fid_features(encoder: Encoder, images: Sequence[Image.Image | Path]) -> Tensor:
    parts = data.progress(data.batched(images, 16), "FID")
    opened = ([data.read_photo(x) if isinstance(x, Path) else x for x in part] for part in parts)
    return torch.cat([encoder.patches(part).float().mean(1) for part in opened])


def generation_scores(draw: Any, stages: int, V: Tensor, R: Tensor, photos: list[Path], model: str) -> list[data.Row]:
    """Up to 1,000 meanings, each drawn in another photo's shape by `draw(meanings, photos, stage)`.

    FID compares them with the real photos' central squares, reduced to the same size.
    """
    photos, rows, real = photos[:1000], [], None
    shapes, extractor = photos[1:] + photos[:1], Encoder(model) if model and len(photos) > 1 else None
    for stage, (source, meanings) in itertools.product(range(1, stages + 1), {"photo": V, "recipe": R}.items()):
        images = draw(meanings[: len(photos)], shapes, stage)
        rows.append({"stage": stage, "meaning from": source, "images": len(images)})
        if extractor and real is None:
            real = fid_features(extractor, data.to_images(data.read_pixels(photos, images[0].width)))
        if extractor and real is not None:
            rows[-1] |= {"FID": frechet_distance(real, fid_features(extractor, images)), "by": model}
        if all(map(is_dish, photos)):
            rows[-1] |= swap_scores(images, photos, shapes)
    return rows


def clip_score(caption: Tensor, image: Tensor) -> Tensor:
    """Eq. 7 of the translation paper: 2.5 · max(cos(c, v), 0) for each pair."""
    return 2.5 * F.cosine_similarity(caption, image).clamp_min(0)


def mean_clip_score(encoder: Encoder, captions: Sequence[str], photos: Sequence[Path]) -> float:
    """As Hessel et al. 2021 define it, with their prefix, times 100."""
    if not encoder.two_towers:
        raise data.InputError(f"{encoder.name} is not a CLIP-like model: it does not read both text and images")
    scores = []
    for part in data.progress(data.batched(list(zip(captions, photos)), 16), "CLIPScore"):
        texts, images = [f"A photo depicts {c}" for c, _ in part], [data.read_photo(p, 2048) for _, p in part]
        scores.append(clip_score(encoder.texts(texts), encoder.photos(images)))
    return 100 * float(torch.cat(scores).mean())


def clip_table(
    model: str, splits: dict[str, data.Sentences], systems: dict[str, dict[str, list[Any]]], src: str
) -> data.Row:
    """CLIPScore of each system's test images, where the model is at hand."""
    if not (model and systems):
        return {}
    try:
        encoder = Encoder(model, torch.float32)
    except data.InputError as error:
        return {"CLIPScore": f"not computed: {error} to --clip"}
    rows: list[data.Row] = [{"images": name} for name in systems]
    for row, photos in zip(rows, systems.values()):
        for split in (split for split in splits if split.startswith("test") and any(photos[split])):
            captions = [data.detokenise(line, src) for line, photo in zip(splits[split].source, photos[split]) if photo]
            row[split] = mean_clip_score(encoder, captions, list(filter(None, photos[split])))
    return {"CLIPScore": rows, "CLIPScore model": model}


def nearest(image: Image.Image, candidates: Sequence[Image.Image]) -> int:
    return int(np.square(np.stack(candidates) - np.asarray(image, np.float32)).sum((1, 2, 3)).argmin())  # type: ignore[arg-type]


def is_dish(photo: Path) -> bool:
    values = photo.stem.split("-")
    return len(values) == len(DISH_CHOICES) and all(value in allowed for value, allowed in zip(values, DISH_CHOICES))


def swap_scores(swaps: Sequence[Image.Image], meanings: Sequence[Path], shapes: Sequence[Path]) -> data.Row:
    """On the demo dishes: the share of swaps that show the meaning of one photo, and the shape of the other.

    Each attribute is read by drawing the dish with each of its values, and taking the nearest. The shape is read
    first, so that the right food on a misplaced plate still counts as the meaning.
    """
    cut = len(DISH_MEANING)
    right = np.zeros((len(swaps), len(DISH_CHOICES)), bool)
    for row, (swap, meaning, shape) in enumerate(zip(swaps, meanings, shapes)):
        seen = meaning.stem.split("-")[:cut] + shape.stem.split("-")[cut:]  # the truth, until it is read
        for i, values in reversed(list(enumerate(DISH_CHOICES))):
            variants = [[*seen[:i], value, *seen[i + 1 :]] for value in values]
            found = values[nearest(swap, [draw_dish(*variant).resize(swap.size) for variant in variants])]
            right[row, i], seen[i] = found == seen[i], found
    kept = {"meaning kept": right[:, :cut], "shape kept": right[:, cut:], "both": right}
    return {name: float(100 * columns.all(1).mean()) for name, columns in kept.items()}


def is_scene(caption: str) -> bool:
    return bool(re.fullmatch(rf"(a \w+ ({'|'.join(FIGURES)})( and | ?\.))+", caption))


def scene_scores(captions: Sequence[str], images: Sequence[Path]) -> data.Row:
    """On the demo scenes, read from the pixels: the share of images with each named object, with no other, and both."""
    objects = list(itertools.product(COLOURS, FIGURES, (-1, 0, 1), (-1, 0, 1)))
    drawn = [draw_object(*item) for item in objects] + [Image.new("RGB", (16, 16))]
    right = []
    for caption, path in zip(captions, images):
        image = data.read_photo(path).resize((32, 32))
        matches = [nearest(image.crop((x, y, x + 16, y + 16)), drawn) for x in (0, 16) for y in (0, 16)]
        found = [objects[i][:2] for i in matches if i < len(objects)]
        named = re.findall(rf"(\w+) ({'|'.join(FIGURES)})", caption)
        shown = sum(any(f == figure and colour in (c, VAGUE) for c, f in found) for colour, figure in named)
        right.append((shown == len(named), shown == len(found), shown == len(named) == len(found)))
    return dict(zip(("named objects present", "others gone", "both"), (100 * np.mean(right, 0)).tolist()))


# ---------------------------------------------------- Translation ----------------------------------------------------

MASK, VAGUE = "■", "coloured"  # what stands for a hidden colour: under --mask colours, and in the demo scenes
COLOUR_WORDS = {  # the same eleven colours in each language, matched at the start of a word
    "en": r"black\b white\b red\b blue\b green\b yellow\b brown\b gr[ae]y\b orange\b pink\b (purple|violet)\b",
    "de": r"schwarz weiß rot(e.?|haar.*)?\b blau grün gelb braun grau orange (rosa|pink) (lila|violett)",
    "fr": r"noir blanc rouge bleu verte?s?\b jaune (marron|brun) gris orange rose (violet|mauve)",
}


def corpus_bleu(hypotheses: Sequence[str], references: Sequence[str], tokenize: str = "none") -> tuple[float, str]:
    """BLEU and its signature. The papers score lowercased, tokenised text as it stands."""
    metric = sacrebleu.BLEU(tokenize=tokenize, force=True)
    return metric.corpus_score(hypotheses, [references]).score, str(metric.get_signature())


def colour_patterns(language: str) -> list[str]:
    if language not in COLOUR_WORDS:
        raise data.InputError(f"colour words are known for {', '.join(COLOUR_WORDS)}, not for {language}")
    return [rf"\b(?:hell|dunkel)?{pattern}\w*" for pattern in COLOUR_WORDS[language].split()]


def mask_colours(line: str, language: str) -> str:
    return re.sub("|".join(colour_patterns(language)), MASK, line)


def colour_accuracy(
    sources: Sequence[str], references: Sequence[str], outputs: dict[str, list[str]], src: str, tgt: str
) -> data.Row:
    """The probe of Caglayan et al. 2019: how many of the colours that the source hides does each output get right?

    With two outputs, the last column is the first's gain. Intervals are 95%, from resampling sentences.
    """

    def colours(line: str, language: str) -> Counter[int]:
        return Counter(i for i, pattern in enumerate(colour_patterns(language)) for _ in re.finditer(pattern, line))

    counts = np.zeros((len(sources), 1 + len(outputs)))  # hidden, then right in each output
    for i, (source, reference) in enumerate(zip(sources, references)):
        if MASK in source or VAGUE in source:
            visible = colours(source, src)
            hidden = colours(reference, tgt) - visible
            right = [((colours(lines[i], tgt) - visible) & hidden).total() for lines in outputs.values()]
            counts[i] = hidden.total(), *right
    counts = counts[counts[:, 0] > 0]
    row: data.Row = {"hidden": int(counts[:, 0].sum())}
    if len(counts):
        columns = dict(zip(outputs, counts[:, 1:].T))
        if len(outputs) == 2:
            columns["gain"] = counts[:, 1] - counts[:, 2]
        draws = np.random.default_rng(0).integers(len(counts), size=(1000, len(counts)))
        for name, right in columns.items():
            low, high = np.percentile(100 * right[draws].sum(1) / counts[draws, 0].sum(1), [2.5, 97.5])
            row |= {name: float(100 * right.sum() / row["hidden"]), f"{name}, 95%": f"{low:.1f} to {high:.1f}"}
    return row


def compare_systems(systems: dict[str, list[Path]]) -> data.Row:
    """Every seed; then each system's mean, spread and best seed on validation, as the paper selects.

    p is from a paired bootstrap (1,000 resamples) of that seed against the first system's.
    """
    seeds, summary = [], []
    first: dict[str, tuple[list[str], list[str]]] = {}
    for name, runs in systems.items():
        results = [data.read_results(run) or {} for run in runs]
        if unfit := [run for run, result in zip(runs, results) if "scores" not in result]:
            raise data.InputError(f"{unfit[0]} is not a finished translation run")
        scores = [{row["split"]: row["BLEU"] for row in result["scores"]} for result in results]
        for run, score, result in zip(runs, scores, results):
            colours = {f"{row['split']} colours right": row["right"] for row in result["scores"] if "right" in row}
            seeds.append({"system": name, "run": run.name, **score, **colours})
        best = int(np.argmax([score["val"] for score in scores]))
        for split in scores[best]:
            reference = next((runs[best] / "references").glob(f"{split}.*"))
            output, references = data.read_lines(runs[best] / reference.name), data.read_lines(reference)
            values = [score[split] for score in scores]
            row = {"system": name, "split": split, "mean": float(np.mean(values))}
            spread = float(np.std(values, ddof=1)) if len(values) > 1 else None
            row |= {"spread": spread, "best on val": values[best], "p": None}
            baseline, expected = first.setdefault(split, (output, references))
            if references != expected:
                raise data.InputError(f"{runs[best]} was scored on other {split} sentences than the first system")
            if baseline is not output:
                metric = {"BLEU": sacrebleu.BLEU(tokenize="none", force=True, references=[references])}
                test = sacrebleu.significance.PairedTest([("a", baseline), ("b", output)], metric, None, "bs")
                row["p"] = 1.0 if output == baseline else float(test()[1]["BLEU"][1].p_value)  # type: ignore[union-attr, arg-type]
            summary.append(row)
    return {"seeds": seeds, "BLEU": summary, "signature": results[0]["signature"]}


# ------------------------------------------------------ Figures ------------------------------------------------------


@contextmanager
def figure(path: Path, rows: int, columns: int, cell: tuple[float, float]) -> Iterator[np.ndarray]:
    """A grid of axes, saved on leaving. Users' text stays text, in any script that an installed font has."""
    import matplotlib.figure
    import matplotlib.font_manager

    installed = {font.name for font in matplotlib.font_manager.fontManager.ttflist}
    wide = sorted(x for x in installed if re.search("CJK|Unicode|YaHei|Malgun|Nirmala|Noto Sans (Deva|Thai)", x))
    style: Any = {"text.parse_math": False, "font.size": 7, "axes.titlesize": 7, "font.family": ["DejaVu Sans", *wide]}
    with matplotlib.rc_context(style), warnings.catch_warnings(), data.writing(path) as partial:
        warnings.filterwarnings("ignore", "Glyph")
        canvas = matplotlib.figure.Figure((columns * cell[0], rows * cell[1]), layout="constrained")
        yield canvas.subplots(rows, columns, squeeze=False)
        canvas.savefig(partial, dpi=110)


def draw_curves(history: Sequence[data.Row], path: Path) -> None:
    """A panel for each logged value of each stage."""
    counters = ("stage", "epoch", "seconds", "updates")
    names = dict.fromkeys((row["stage"], name) for row in history for name in row if name not in counters)
    with figure(path, (len(names) + 3) // 4, min(4, len(names)), (2.6, 1.8)) as axes:
        for axis, (stage, name) in zip(axes.flat, names):
            axis.plot(*zip(*[(row["epoch"], row[name]) for row in history if row["stage"] == stage]), marker=".")
            axis.set(title=f"{stage}: {name}", xlabel="epoch")
        for axis in axes.flat[len(names) :]:
            axis.set_axis_off()


def draw_sheet(rows: Sequence[Sequence[tuple[Image.Image | Path | None, str]]], path: Path) -> None:
    """Rows of (picture, caption). A cell without a picture shows its caption in the middle."""
    with figure(path, len(rows), max(map(len, rows)), (1.25, 1.45)) as axes:
        for axis in axes.flat:
            axis.set_axis_off()
        for row, row_axes in zip(rows, axes):
            for (picture, caption), axis in zip(row, row_axes):
                text = "\n".join(textwrap.wrap(caption, 22, max_lines=2 if picture else 8, placeholder="…"))
                if picture:
                    axis.imshow(data.read_photo(picture, 128) if isinstance(picture, Path) else picture)
                    axis.set_title(text)
                else:
                    axis.text(0.5, 0.5, text, ha="center", va="center")


def save_retrieval(photos: Tensor, recipes: Tensor, pairs: Sequence[data.Recipe], folder: Path) -> None:
    """The embeddings with their ids, and a sheet of the first recipes' nearest photos."""
    for name, vectors in {"photos": photos, "recipes": recipes}.items():
        with data.writing(folder / f"{name}.npy") as partial:
            np.save(partial, vectors.cpu().numpy())
    data.write_lines(folder / "ids.txt", [pair.id for pair in pairs])
    found = (recipes[:6] @ photos.T).topk(min(5, len(pairs))).indices.tolist()
    rows = [[(pairs[j].photos[0], "✓ " * (i == j) + pairs[j].title) for j in row] for i, row in enumerate(found)]
    draw_sheet([[(None, pair.title or pair.id), *row] for pair, row in zip(pairs, rows)], folder / "retrieval.png")


def swap_grid(
    swaps: Sequence[Image.Image], meanings: Sequence[data.Recipe], shapes: Sequence[Path], path: Path
) -> None:
    """The meaning comes from the left column, and the shape from the top row."""

    def shown(photo: Path) -> Image.Image:
        return data.square(data.read_photo(photo), swaps[0].width)

    top = [(None, "shape →  meaning ↓"), *((shown(photo), "") for photo in shapes)]
    rows = zip(meanings, data.batched(swaps, len(shapes)))
    draw_sheet([top, *([(shown(r.photos[0]), r.title), *((image, "") for image in row)] for r, row in rows)], path)


def attention_sheet(photos: Sequence[Any], words: Sequence[list[str]], maps: Sequence[Tensor], path: Path) -> None:
    """A row for each sentence: its photo, lit where each of its first words looks. maps: (words, patches) each."""
    rows = []
    for photo, sentence, weights in zip(photos, words, maps):
        side, image = int(weights.shape[1] ** 0.5), data.square(data.read_photo(photo), 128)
        grids = weights[:, -(side**2) :].view(-1, side, side)  # class and register tokens come first
        levels = 70 + 185 * (grids[:9] / grids[:9].amax((1, 2), keepdim=True).clamp_min(1e-9)).sqrt()
        lights = [Image.fromarray(level).resize(image.size) for level in levels.byte().numpy()]
        lit = [Image.composite(image, Image.new("RGB", image.size), light) for light in lights]
        rows.append([(image, ""), *zip(lit, sentence)])
    draw_sheet(rows, path)


# ------------------------------------------------------ Commands ------------------------------------------------------


def retrieval(photos: Path, recipes: Path, /, pool: int = 1000, seed: int = 0) -> data.Row:
    """MedR and recall from two .npy arrays whose rows are pairs."""
    try:
        arrays = [torch.from_numpy(np.load(path).astype(np.float32, copy=False)) for path in (photos, recipes)]
    except (ValueError, EOFError, AttributeError) as error:
        raise data.InputError(f"{photos} and {recipes} must be .npy arrays of numbers ({error})") from None
    return {"retrieval": retrieval_scores(arrays[0].to(data.DEVICE), arrays[1].to(data.DEVICE), pool, seed)}


def fid(first: Path, second: Path, /, model: str = INCEPTION) -> data.Row:
    """FID between two folders of images, each resized by the model's own preprocessing."""
    folders, encoder = [data.photos_under(folder) for folder in (first, second)], Encoder(model)
    features = [fid_features(encoder, paths) if paths else torch.empty(0) for paths in folders]
    return {"FID": frechet_distance(*features), "images": [len(paths) for paths in folders], "model": model}


def bleu(hypotheses: Path, references: Path, /, tokenize: str = "none") -> data.Row:
    """BLEU of tokenised text as the papers score it. For raw text, add --tokenize 13a."""
    if tokenize not in sacrebleu.BLEU.TOKENIZERS:
        raise data.InputError(f"--tokenize must be one of {', '.join(sacrebleu.BLEU.TOKENIZERS)}")
    outputs, targets = data.read_aligned(hypotheses, references)
    return dict(zip(("BLEU", "signature"), corpus_bleu(outputs, targets, tokenize)))


def compare(runs: list[Path], /) -> data.Row:
    """Compare translation runs. Those that differ only in their seed are one system; the first is the baseline."""
    names: dict[str, str] = {}
    systems: dict[str, list[Path]] = {}
    for run in runs:
        settings = json.loads((run / "config.json").read_text(encoding="utf-8"))
        name = names.setdefault(data.digest(settings | dict.fromkeys(("seed", "out", "data", "images"))), str(run))
        systems.setdefault(name, []).append(run)
    if not systems:
        raise data.InputError("name at least one run folder")
    return compare_systems(systems)


def clipscore(
    captions: Path, images: Path, /, names: Path | None = None, model: str = CLIP, src: str = "en"
) -> data.Row:
    """CLIPScore of a file of captions. IMAGES holds <line number>.png, or the photos that --names lists.

    An image list beside the captions, as in Multi30k, is found by itself.
    """
    names = names or data.image_list(captions)
    lines, *listed = data.read_aligned(captions, *[names] if names else [])
    split = captions.name.split(".")[0]
    text = data.Sentences(lines, lines, listed[0] if listed else [], captions)
    (photos,) = data.find_photos({split if (images / split).is_dir() else ".": text}, images).values()
    pairs = [(data.detokenise(x, src) if ".tok." in captions.name else x, p) for x, p in zip(lines, photos) if p and x]
    score = mean_clip_score(Encoder(model, torch.float32), [x for x, _ in pairs], [p for _, p in pairs])
    return {"CLIPScore": score, "pairs": len(pairs), "captions": len(lines), "model": model}


def main() -> None:
    data.main_of(
        __doc__, {"retrieval": retrieval, "fid": fid, "bleu": bleu, "compare": compare, "clipscore": clipscore}
    )


if __name__ == "__main__":
    main()
