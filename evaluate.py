"""The scores of both papers. Only those that run a pretrained model need torch.

python evaluate.py retrieval PHOTOS.npy RECIPES.npy   MedR and recall, both ways
python evaluate.py fid DIR DIR                        Fréchet distance between folders of images
python evaluate.py bleu HYPOTHESES REFERENCES         sacreBLEU, with its signature
python evaluate.py compare RUN...                     runs in one table, grouped over their seeds
python evaluate.py clipscore CAPTIONS IMAGES          how well images fit their captions
"""

import signal

if __name__ == "__main__":  # Ctrl-C during the imports ends quietly
    signal.signal(signal.SIGINT, signal.SIG_DFL)

import itertools
import math
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

# A lazy import waits for its first use, so that a brief score starts at once
lazy import numpy as np
lazy import sacrebleu
lazy from numpy.typing import ArrayLike
lazy from PIL import Image
lazy from sacrebleu.significance import PairedTest

if TYPE_CHECKING or not __package__:
    from support.console import InputError, Row, first_line, note, progress
    lazy import data
    lazy from support import cli, encoders, files, moses, photos, runs, words
else:
    from .support.console import InputError, Row, first_line, note, progress
    lazy from . import data
    lazy from .support import cli, encoders, files, moses, photos, runs, words

INCEPTION = "timm/inception_v3.tv_in1k"
CLIP = "openai/clip-vit-base-patch32"

# ------------------------------------------- Retrieval -------------------------------------------


def unit(vectors: ArrayLike) -> np.ndarray:
    rows = np.asarray(vectors, np.float32)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12)


def ranks(V: ArrayLike, R: ArrayLike) -> np.ndarray:
    """(2, pairs): each photo's rank for its recipe, then each recipe's for its photo, from 1.

    A tie (within rounding, 1e-6) counts against the model, so a collapsed model comes last.
    """
    V = unit(V)
    R = unit(R)
    true_cosine = (V * R).sum(1) - 1e-6
    counts = np.zeros((2, len(V)), int)
    blocks = [slice(start, start + 2048) for start in range(0, len(V), 2048)]
    for rows, columns in itertools.product(blocks, repeat=2):
        cosines = V[rows] @ R[columns].T  # one product serves both directions
        if rows == columns:
            np.fill_diagonal(cosines, np.inf)  # the true match always counts
        counts[0, rows] += (cosines >= true_cosine[rows, None]).sum(1, np.int16)
        counts[1, columns] += (cosines >= true_cosine[columns]).sum(0, np.int16)
    return counts


def recall_row(direction: str, found: np.ndarray) -> Row:
    """found: ranks, (pools, pairs)"""
    row = {
        "direction": direction,
        "pool": found.shape[1],
        "MedR": float(np.median(found, 1).mean()),
    }
    return row | {f"R@{k}": float(100 * (found <= k).mean()) for k in (1, 5, 10)}


def retrieval_scores(V: ArrayLike, R: ArrayLike, pool: int = 1000, seed: int = 0) -> list[Row]:
    """The protocol of Salvador et al. 2017: the mean over 10 random pools of pairs.

    If there are no more pairs than a pool holds, they are all used once.
    """
    V = np.asarray(V)
    R = np.asarray(R)
    if V.ndim != 2 or V.shape != R.shape or not V.size:
        raise InputError(f"need two (pairs, width) arrays, but got {V.shape} and {R.shape}")
    if pool < 1 or seed < 0:
        raise InputError("--pool must be at least 1, and --seed at least 0")
    if not (np.isfinite(V).all() and np.isfinite(R).all()):
        raise InputError("the embeddings hold NaN or infinity")
    if len(V) > 1 and min(unit(side[:2000]).var(0).sum() for side in (V, R)) < 1e-4:
        note("The embeddings have collapsed: nearly all point the same way")
    if pool >= len(V):
        found = ranks(V, R)[:, None]
    else:
        rng = np.random.default_rng(seed)
        pools = [rng.choice(len(V), pool, replace=False) for _ in range(10)]
        found = np.stack([ranks(V[rows], R[rows]) for rows in pools], 1)  # (2, pools, pairs)
    every_rank = np.arange(1, found.shape[2] + 1)[None]
    return [
        recall_row("photo to recipe", found[0]),
        recall_row("recipe to photo", found[1]),
        recall_row("chance", every_rank),
    ]


# ---------------------------------------- Generated images ----------------------------------------


def frechet_distance(first: ArrayLike, second: ArrayLike) -> float:
    """‖μa - μb‖² + tr(Σa + Σb - 2 √(Σa Σb)) for (samples, width) features, in float64.

    With Σa = RᵀR, Σa Σb has the eigenvalues of the symmetric R Σb Rᵀ, so the trace of its root is
    real at any rank.
    """
    a = np.asarray(first)
    b = np.asarray(second)
    if min(len(a), len(b)) < 2:
        raise InputError("FID needs at least two images on each side")
    gap = a.mean(0, np.float64) - b.mean(0, np.float64)
    sigma_a = np.cov(a.T)
    sigma_b = np.cov(b.T)
    if len(a) <= len(sigma_a):
        root = (a - a.mean(0, np.float64)) / math.sqrt(len(a) - 1)
    else:
        values, vectors = np.linalg.eigh(sigma_a)
        root = (vectors * np.sqrt(values.clip(0))).T
    trace_of_root = np.sqrt(np.linalg.eigvalsh(root @ sigma_b @ root.T).clip(0)).sum()
    return max(0.0, float(gap @ gap + sigma_a.trace() + sigma_b.trace() - 2 * trace_of_root))


def fid_features(encoder: encoders.Encoder, images: Sequence[photos.Photo]) -> np.ndarray:
    parts = progress(files.batched(images, 16), "FID")
    return np.concatenate([encoder.patches(part).float().mean(1).cpu() for part in parts])


def photo_vectors(encoder: encoders.Encoder, images: Sequence[photos.Photo]) -> np.ndarray:
    parts = progress(files.batched(images, 8), "Judging")
    return np.concatenate([encoder.photos(part).cpu() for part in parts])


def named(cosines: np.ndarray, wanted: ArrayLike) -> float:
    """How often a judge picks the wanted title among ten, the other nine being drawn at random.

    cosines: (images, titles), by the judge. wanted: each image's column. Chance is 10.
    """
    own = cosines[np.arange(len(cosines)), np.asarray(wanted)]
    beaten = (cosines < own[:, None]).sum(1)
    rivals = min(9, cosines.shape[1] - 1)
    draws = math.comb(cosines.shape[1] - 1, rivals)
    return 100 * statistics.mean(math.comb(int(count), rivals) / draws for count in beaten)


def layout_kept(swaps: Sequence[Image.Image], shapes: Sequence[Image.Image]) -> float:
    """How often a swap's 8 x 8 grey levels are nearest to those of its own shape photo."""

    def grey_levels(images: Sequence[Image.Image]) -> np.ndarray:
        small = [image.convert("L").resize((8, 8), Image.Resampling.BOX) for image in images]
        return np.array(small, np.float32).reshape(len(images), 64)

    distances = np.square(grey_levels(swaps)[:, None] - grey_levels(shapes)).sum(2)
    return float(100 * (distances.argmin(1) == np.arange(len(swaps))).mean())


def naming_scores(
    judge: encoders.Encoder,
    titles: Sequence[str],
    real: Sequence[Image.Image],
    swaps: dict[str, list[Image.Image]],
) -> list[Row]:
    """Each list of swaps shows dish i in the shape of the real photo i + 1."""
    title_vectors = judge.text_rows([title.lower() for title in titles]).float().numpy()
    own = np.arange(len(titles))
    lender = np.roll(own, -1)
    cosines = photo_vectors(judge, real) @ title_vectors.T
    rows: list[Row] = [{"images": "real photos", "dish named": named(cosines, own)}]
    for source, images in swaps.items():
        cosines = photo_vectors(judge, images) @ title_vectors.T
        rows.append(
            {
                "images": f"drawn from the {source}",
                "dish named": named(cosines, own),
                "shape photo's dish named": named(cosines, lender),
                "layout kept": layout_kept(images, [*real[1:], real[0]]),
            }
        )
    chance = 100 / min(10, len(titles))
    by_chance = {"dish named": chance, "shape photo's dish named": chance}
    return [*rows, {"images": "chance", **by_chance, "layout kept": 100 / len(titles)}]


def clip_score(caption: ArrayLike, image: ArrayLike) -> np.ndarray:
    """Eq. 7 of the translation paper: 2.5 · max(cos(c, v), 0) for each pair."""
    cosine = (unit(caption) * unit(image)).sum(1)
    return 2.5 * np.maximum(cosine, 0)


def clip_model(name: str) -> encoders.Encoder:
    """In float32, as the scores that others publish are."""
    encoder = encoders.Encoder(name, exact=True)
    if not encoder.two_towers:
        raise InputError(f"{name} is not a CLIP-like model: it does not read both text and images")
    return encoder


def mean_clip_score(
    encoder: encoders.Encoder, captions: Sequence[str], found: data.Photos
) -> float:
    """As Hessel et al. 2021 define it, with their prefix, times 100."""
    pairs = [(caption, photo) for caption, photo in zip(captions, found) if caption and photo]
    scores = []
    for part in progress(files.batched(pairs, 16), "CLIPScore"):
        texts = encoder.texts([f"A photo depicts {caption}" for caption, _ in part])
        images = encoder.photos([photos.read(photo, 2048) for _, photo in part])
        scores.append(clip_score(texts.cpu(), images.cpu()))
    return 100 * float(np.concatenate(scores).mean())


def clip_table(
    model: str,
    splits: dict[str, data.Sentences],
    systems: dict[str, dict[str, data.Photos]],
    src: str,
) -> Row:
    """CLIPScore of each system's test images, where the model is at hand."""
    if not (model and systems):
        return {}
    try:
        encoder = clip_model(model)
    except InputError as error:
        return {"CLIPScore": f"not computed: {error} (--clip)"}
    rows = []
    for name, found in systems.items():
        row: Row = {"images": name}
        for split, text in splits.items():
            if split.startswith("test") and any(found[split]):
                captions = [moses.detokenise(line, src) for line in text.source]
                row[split] = mean_clip_score(encoder, captions, found[split])
        rows.append(row)
    return {"CLIPScore": rows, "CLIPScore model": model}


# ------------------------------------------ Translation ------------------------------------------


def fitting_tokeniser(references: Sequence[str]) -> str:
    """The papers score tokenised text as it stands. A script without spaces has to be split."""
    sample = " ".join(references[:200])
    if not words.lacks_spaces(sample):
        return "none"
    is_chinese = re.search("[一-鿿]", sample) and not re.search("[ぁ-ヿ]", sample)
    return "zh" if is_chinese else "char"


def corpus_bleu(
    hypotheses: Sequence[str], references: Sequence[str], tokenize: str = ""
) -> tuple[float, str]:
    """BLEU and its signature."""
    tokenize = tokenize or fitting_tokeniser(references)
    if tokenize not in sacrebleu.BLEU.TOKENIZERS:
        raise InputError(f"--tokenize must be one of {', '.join(sacrebleu.BLEU.TOKENIZERS)}")
    try:
        metric = sacrebleu.BLEU(tokenize=tokenize, force=True)
    except (ImportError, RuntimeError) as error:
        reason = " ".join(str(error).split())
        raise InputError(
            f"--tokenize {tokenize} needs a package that is missing: {reason}"
        ) from None
    return metric.corpus_score(hypotheses, [references]).score, str(metric.get_signature())


def paired_bootstrap(baseline: list[str], output: list[str], references: list[str]) -> float:
    """The p-value of the difference in BLEU, over 1,000 resamples of the sentences."""
    if output == baseline:
        return 1.0
    tokenize = fitting_tokeniser(references)
    metric = sacrebleu.BLEU(tokenize=tokenize, force=True, references=[references])
    systems: list[tuple[str, Sequence[str]]] = [("baseline", baseline), ("other", output)]
    _, scores = PairedTest(systems, {"BLEU": metric}, None, "bs")()
    return float(getattr(scores["BLEU"][1], "p_value", math.nan))


# ----------------------------------------- Comparing runs -----------------------------------------


def results_of(run: Path, kind: str) -> Row:
    results = runs.read_results(run) or {}
    if kind not in results:
        wanted = "translation" if kind == "scores" else "RDEGAN"
        raise InputError(f"{run} is not a finished {wanted} run")
    return results


def mean_and_spread(values: Sequence[float]) -> Row:
    spread = statistics.stdev(values) if len(values) > 1 else None
    return {"mean": statistics.mean(values), "spread": spread}


def translations_of(run: Path, split: str) -> tuple[list[str], list[str]]:
    """A run's output for a split, and its references."""
    for reference in sorted((run / "references").iterdir()):
        if reference.stem == split:
            return files.read_lines(run / reference.name), files.read_lines(reference)
    raise InputError(f"{run} has lost its references for {split}")


def compare_translators(systems: dict[str, list[Path]]) -> Row:
    """Every seed; then each system's mean, spread and best seed on validation, as the paper picks.

    p compares that seed with the first system's.
    """
    seeds = []
    summary = []
    first: dict[str, tuple[list[str], list[str]]] = {}
    for name, folders in systems.items():
        bleu: dict[Path, dict[str, float]] = {}
        for run in folders:
            results = results_of(run, "scores")
            rows = results["scores"]
            bleu[run] = {row["split"]: row["BLEU"] for row in rows}
            colours = {f"{x['split']} colours right": x["right"] for x in rows if "right" in x}
            seeds.append({"system": name, "run": run.name, **bleu[run], **colours})
        best = max(bleu, key=lambda run: bleu[run]["val"])  # noqa: B023
        for split, score in bleu[best].items():
            output, references = translations_of(best, split)
            baseline, expected = first.setdefault(split, (output, references))
            if references != expected:
                raise InputError(f"{best} was scored on other {split} sentences than the first run")
            p = None if baseline is output else paired_bootstrap(baseline, output, references)
            over_seeds = mean_and_spread([bleu[run][split] for run in folders])
            summary.append(
                {"system": name, "split": split, **over_seeds, "best on val": score, "p": p}
            )
    return {"seeds": seeds, "BLEU": summary, "signature": results["signature"]}


def headline_scores(results: Row) -> dict[str, float]:
    """Of an RDEGAN run: recall at 1, and its last stage's pictures."""
    to_recipe, to_photo, *_ = results["retrieval"]
    scores = {"R@1 photo to recipe": to_recipe["R@1"], "R@1 recipe to photo": to_photo["R@1"]}
    rows = [row for row in results.get("generation", []) if row["meaning from"] == "photo"]
    rows += [row for row in results.get("swaps", []) if row["images"] == "drawn from the recipe"]
    for row in rows:
        scores |= {name: value for name, value in row.items() if isinstance(value, float)}
    return scores


def compare_rdegans(systems: dict[str, list[Path]]) -> Row:
    seeds = []
    summary = []
    scored_on = set()
    for name, folders in systems.items():
        by_score: dict[str, list[float]] = {}
        for run in folders:
            scores = headline_scores(results_of(run, "retrieval"))
            seeds.append({"system": name, "run": run.name, **scores})
            for score, value in scores.items():
                by_score.setdefault(score, []).append(value)
            scored_on.add(files.digest(files.read_lines(run / "ids.txt")))
            if len(scored_on) > 1:
                raise InputError(f"{run} was scored on other recipes than the first run")
        for score, values in by_score.items():
            summary.append({"system": name, "score": score, **mean_and_spread(values)})
    return {"seeds": seeds, "over the seeds": summary}


# -------------------------------------------- Commands --------------------------------------------


def retrieval(photos: Path, recipes: Path, /, pool: int = 1000, seed: int = 0) -> Row:
    """MedR and recall from two .npy arrays whose rows are pairs."""
    try:
        V = np.load(photos).astype(np.float32, copy=False)
        R = np.load(recipes).astype(np.float32, copy=False)
    except (ValueError, EOFError, AttributeError) as error:
        reason = first_line(error)
        raise InputError(
            f"{photos} and {recipes} must be .npy arrays of numbers ({reason})"
        ) from None
    return {"retrieval": retrieval_scores(V, R, pool, seed)}


def images_in(folder: Path) -> list[Path]:
    """Without the sheet that diffusion_images.py leaves beside its settings."""
    found = photos.under(folder)
    return [
        x for x in found if not (x.name == "sheet.png" and x.with_name("settings.json").exists())
    ]


def fid(first: Path, second: Path, /, model: str = INCEPTION) -> Row:
    """FID between two folders of images, each resized by the model's own preprocessing."""
    sides = [images_in(first), images_in(second)]
    if min(map(len, sides)) < 2:
        raise InputError(f"FID needs at least two images in each of {first} and {second}")
    encoder = encoders.Encoder(model)
    distance = frechet_distance(fid_features(encoder, sides[0]), fid_features(encoder, sides[1]))
    return {"FID": distance, "images": [len(side) for side in sides], "model": model}


def bleu(hypotheses: Path, references: Path, /, tokenize: str = "") -> Row:
    """BLEU of tokenised text as the papers score it. For raw text, add --tokenize 13a."""
    outputs, targets = files.read_aligned(hypotheses, references)
    if blank := [n for n, line in enumerate(targets, 1) if outputs[n - 1] and not line]:
        note(f"{references}: {len(blank)} references are blank, the first on line {blank[0]}")
    outputs = [moses.without_bpe(line) for line in outputs]
    targets = [moses.without_bpe(line) for line in targets]
    score, signature = corpus_bleu(outputs, targets, tokenize)
    return {"BLEU": score, "signature": signature}


def compare(folders: list[Path], /) -> Row:
    """Compare runs. Those that differ only in their seed are one system; the first is the base."""
    if not folders:
        raise InputError("name at least one run folder")
    systems = runs.group_by_system(folders)
    if "retrieval" in (runs.read_results(folders[0]) or {}):
        return compare_rdegans(systems)
    return compare_translators(systems)


def clipscore(
    captions: Path, images: Path, /, names: Path | None = None, model: str = CLIP, src: str = "en"
) -> Row:
    """CLIPScore of a file of captions. IMAGES holds <line number>.png, or the photos of --names.

    An image list beside the captions, as in Multi30k, is found by itself. A table with the
    columns image and caption needs none.
    """
    text = data.read_captions(captions, names, src)
    split = data.split_of(captions)
    key = split if split and (images / split).is_dir() else "."
    found = data.find_photos({key: text}, images)[key]
    pairs = sum(bool(caption and photo) for caption, photo in zip(text.source, found))
    if not pairs:
        raise InputError(f"{images}: holds no photo of a line of {captions} that has a caption")
    score = mean_clip_score(clip_model(model), text.source, found)
    return {"CLIPScore": score, "pairs": pairs, "captions": len(text.source), "model": model}


def main() -> None:
    cli.run(__doc__, retrieval, fid, bleu, compare, clipscore)


if __name__ == "__main__":
    main()
