"""Scores, and the figures that show them.

python evaluate.py retrieval PHOTOS.npy RECIPES.npy   MedR and recall, both ways
python evaluate.py fid DIR DIR                        Fréchet distance between two folders of images
python evaluate.py bleu HYPOTHESES REFERENCES         sacreBLEU, with its signature
python evaluate.py compare RUN...                     translation runs in one table, with significance
python evaluate.py clipscore CAPTIONS IMAGES          how well images fit their captions
"""

import itertools
import json
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import sacrebleu.significance
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

if TYPE_CHECKING or not __package__:
    import data
else:
    from . import data

INCEPTION = "timm/inception_v3.tv_in1k"
CLIP = "openai/clip-vit-base-patch32"

# ----------------------------------------------------- Retrieval -----------------------------------------------------


def ranks(photos: Tensor, recipes: Tensor) -> Tensor:
    """(2, pairs): each photo's rank for its recipe, then each recipe's for its photo. By cosine, from 1.

    A tie (within rounding, 1e-6) counts against the model, so a collapsed model comes last, not first.
    """
    photos, recipes = F.normalize(photos.float()), F.normalize(recipes.float())
    true = (photos * recipes).sum(1) - 1e-6
    counts = photos.new_zeros(2, len(photos))
    for i, j in itertools.product([slice(s, s + 2048) for s in range(0, len(photos), 2048)], repeat=2):
        similarity = photos[i] @ recipes[j].T
        if i == j:
            similarity.fill_diagonal_(2)  # the true match always counts
        counts[0, i] += torch.ge(similarity, true[i, None], out=torch.empty_like(similarity)).sum(1)
        counts[1, j] += similarity.ge_(true[j]).sum(0)
    return counts.long()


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
    pools: list[Any] = (
        [rng.choice(len(photos), pool, replace=False) for _ in range(10)] if pool < len(photos) else [...]
    )
    found = np.stack([ranks(photos[p], recipes[p]).cpu() for p in pools], 1)  # (2, pools, pairs)
    return [
        {"direction": name, "pool": pool, "MedR": float(np.median(r, 1).mean())}
        | {f"R@{k}": float(100 * (r <= k).mean()) for k in (1, 5, 10)}
        for name, r in zip(("photo to recipe", "recipe to photo", "chance"), (*found, np.arange(1, pool + 1)[None]))
    ]


# -------------------------------------------------- Generated images --------------------------------------------------


def frechet_distance(a: Tensor, b: Tensor) -> float:
    """‖μa - μb‖² + tr(Σa + Σb - 2 √(Σa Σb)) for (samples, width) features, in float64.

    With Σ = RᵀR, the trace of the root is the sum of the singular values of Ra Rbᵀ: real and exact, at any rank.
    """
    if min(len(a), len(b)) < 2:
        raise data.InputError("FID needs at least two images on each side")
    a, b = a.double().cpu(), b.double().cpu()
    ra, rb = (torch.linalg.qr((x - x.mean(0)) / (len(x) - 1) ** 0.5, mode="r").R for x in (a, b))
    spread = ra.square().sum() + rb.square().sum() - 2 * torch.linalg.svdvals(ra @ rb.T).sum()
    return float((a.mean(0) - b.mean(0)).square().sum() + spread)


def fid_features(encoder: data.Encoder, images: Sequence[Image.Image | Path]) -> Tensor:
    parts = data.progress(data.batched(images, 16), "FID")
    return torch.cat(
        [encoder.patches([data.read_photo(x) if isinstance(x, Path) else x for x in p]).float().mean(1) for p in parts]
    )


def clip_score(caption: Tensor, image: Tensor) -> Tensor:
    """Eq. 7 of the translation paper: 2.5 · max(cos(c, v), 0) for each pair."""
    return 2.5 * F.cosine_similarity(caption, image).clamp_min(0)


def mean_clip_score(encoder: data.Encoder, captions: Sequence[str], photos: Sequence[Path]) -> float:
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
        encoder = data.Encoder(model, torch.float32)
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
    choices, values = [*data.DISH_MEANING.values(), *data.DISH_SHAPE.values()], photo.stem.split("-")
    return len(values) == len(choices) and all(value in allowed for value, allowed in zip(values, choices))


def swap_scores(swaps: Sequence[Image.Image], meanings: Sequence[Path], shapes: Sequence[Path]) -> data.Row:
    """On the demo dishes: the share of swaps that show the meaning of one photo, and the shape of the other.

    An attribute is right if, of the true dish drawn with each of its possible values, the true value is nearest.
    """
    choices, cut = [*data.DISH_MEANING.values(), *data.DISH_SHAPE.values()], len(data.DISH_MEANING)
    right = np.zeros((len(swaps), len(choices)), bool)
    for row, (swap, meaning, shape) in enumerate(zip(swaps, meanings, shapes)):
        truth = meaning.stem.split("-")[:cut] + shape.stem.split("-")[cut:]
        for i, values in enumerate(choices):
            drawn = [data.draw_dish(*truth[:i], value, *truth[i + 1 :]).resize(swap.size) for value in values]
            right[row, i] = values[nearest(swap, drawn)] == truth[i]
    kept = {"meaning kept": right[:, :cut], "shape kept": right[:, cut:], "both": right}
    return {name: float(100 * columns.all(1).mean()) for name, columns in kept.items()}


def is_scene(caption: str) -> bool:
    return bool(re.fullmatch(rf"(a \w+ ({'|'.join(data.FIGURES)})( and | ?\.))+", caption))


def scene_scores(captions: Sequence[str], images: Sequence[Path]) -> data.Row:
    """On the demo scenes: the share of images with every named object, with no other, and both. Read from the pixels."""
    objects = list(itertools.product(data.COLOURS, data.FIGURES, (-1, 0, 1), (-1, 0, 1)))
    drawn = [data.draw_object(*item) for item in objects] + [Image.new("RGB", (16, 16))]
    right = []
    for caption, path in zip(captions, images):
        image = data.read_photo(path).resize((32, 32))
        matches = [nearest(image.crop((x, y, x + 16, y + 16)), drawn) for x in (0, 16) for y in (0, 16)]
        found = [objects[i][:2] for i in matches if i < len(objects)]
        named = re.findall(rf"(\w+) ({'|'.join(data.FIGURES)})", caption)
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
    """The probe of Caglayan et al. 2019: of the reference's colours that the source hides, how many does each output have?

    With two outputs, the last column is the first's gain. Intervals are 95%, from resampling sentences.
    """

    def colours(line: str, language: str) -> Counter[int]:
        return Counter(i for i, pattern in enumerate(colour_patterns(language)) for _ in re.finditer(pattern, line))

    counts = np.zeros((len(sources), 1 + len(outputs)))  # hidden, then right in each output
    for i, (source, reference) in enumerate(zip(sources, references)):
        if MASK in source or VAGUE in source:
            visible = colours(source, src)
            hidden = colours(reference, tgt) - visible
            counts[i] = (
                hidden.total(),
                *(((colours(lines[i], tgt) - visible) & hidden).total() for lines in outputs.values()),
            )
    counts = counts[counts[:, 0] > 0]
    row: data.Row = {"hidden": int(counts[:, 0].sum())}
    if len(counts):
        columns = dict(zip(outputs, counts[:, 1:].T)) | (
            {"gain": counts[:, 1] - counts[:, 2]} if len(outputs) == 2 else {}
        )
        draws = np.random.default_rng(0).integers(len(counts), size=(1000, len(counts)))
        for name, right in columns.items():
            low, high = np.percentile(100 * right[draws].sum(1) / counts[draws, 0].sum(1), [2.5, 97.5])
            row |= {name: float(100 * right.sum() / row["hidden"]), f"{name}, 95%": f"{low:.1f} to {high:.1f}"}
    return row


def compare_systems(systems: dict[str, list[Path]]) -> data.Row:
    """Every seed; then for each system the mean, the spread, and the seed that is best on validation, as the paper selects.

    p is from a paired bootstrap (1,000 resamples) of that seed against the first system's.
    """
    seeds, summary = [], []
    first: dict[str, tuple[list[str], list[str]]] = {}
    for name, runs in systems.items():
        results = [data.read_results(run) or {} for run in runs]
        if unfit := [run for run, result in zip(runs, results) if "scores" not in result]:
            raise data.InputError(f"{unfit[0]} is not a finished translation run")
        scores = [{row["split"]: row["BLEU"] for row in result["scores"]} for result in results]
        seeds += [{"system": name, "run": run.name, **score} for run, score in zip(runs, scores)]
        best = int(np.argmax([score["val"] for score in scores]))
        for split in scores[best]:
            reference = next((runs[best] / "references").glob(f"{split}.*"))
            output, references = data.read_lines(runs[best] / reference.name), data.read_lines(reference)
            values = [score[split] for score in scores]
            row = {"system": name, "split": split, "mean": float(np.mean(values))}
            row |= {
                "spread": float(np.std(values, ddof=1)) if len(values) > 1 else None,
                "best on val": values[best],
                "p": None,
            }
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
    wide = sorted(
        name for name in installed if re.search("CJK|Unicode|YaHei|Malgun|Nirmala|Noto Sans (Deva|Thai)", name)
    )
    style: Any = {"text.parse_math": False, "font.size": 7, "axes.titlesize": 7, "font.family": ["DejaVu Sans", *wide]}
    with matplotlib.rc_context(style), warnings.catch_warnings(), data.writing(path) as partial:
        warnings.filterwarnings("ignore", "Glyph")
        canvas = matplotlib.figure.Figure((columns * cell[0], rows * cell[1]), layout="constrained")
        yield canvas.subplots(rows, columns, squeeze=False)
        canvas.savefig(partial, dpi=110)


def draw_curves(history: Sequence[data.Row], path: Path) -> None:
    """A panel for each logged value of each stage."""
    names = dict.fromkeys(
        (r["stage"], k) for r in history for k in r if k not in ("stage", "epoch", "seconds", "updates")
    )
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
        lights = [
            Image.fromarray((40 + 215 * g / g.max().clamp_min(1e-9)).byte().numpy()).resize(image.size)
            for g in grids[:9]
        ]
        rows.append(
            [
                (image, ""),
                *((Image.composite(image, Image.new("RGB", image.size), x), w) for x, w in zip(lights, sentence)),
            ]
        )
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
    folders, encoder = [data.photos_under(folder) for folder in (first, second)], data.Encoder(model)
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
    score = mean_clip_score(data.Encoder(model, torch.float32), [x for x, _ in pairs], [p for _, p in pairs])
    return {"CLIPScore": score, "pairs": len(pairs), "captions": len(lines), "model": model}


def main() -> None:
    data.main_of(
        __doc__, {"retrieval": retrieval, "fid": fid, "bleu": bleu, "compare": compare, "clipscore": clipscore}
    )


if __name__ == "__main__":
    main()
