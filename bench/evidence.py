"""Do the papers' ideas make the numbers? Each row is a set of flags, trained over several seeds.

python -m bench.evidence dishes --out DIR
python -m bench.evidence recipes --data PATH --out DIR
python -m bench.evidence untrained --data PATH
python -m bench.evidence photos --data MULTI30K --images DIR --out DIR

Finished runs are reused and a killed one resumes, so the same command carries on.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import data
import evaluate
import mnmt
import rdegan

NO_DRAWING: data.Row = {"w_generation": 0, "w_disentangle": 0, "w_reconstruction": 0, "w_pixel": 0}
LADDER: dict[str, dict[str, Any]] = {
    "triplet": NO_DRAWING | {"w_class": 0, "w_alignment": 0},
    "class": NO_DRAWING | {"w_alignment": 0},
    "alignment": NO_DRAWING,
    "generation": {"first_shape": "none", "w_reconstruction": 0, "map_epochs": 0},  # eq. 5 now only classifies, as ACME
    "disentangling": {},
}


def summary(
    rows: dict[str, Any], only: tuple[str, ...], seeds: int, figures: Callable[[str, int], data.Row]
) -> data.Row:
    table = []
    for name in only or rows:
        runs = [figures(name, seed) for seed in range(1, seeds + 1)]
        columns = {key: [run[key] for run in runs] for key in runs[0]}
        table.append(
            {"row": name}
            | {
                k: f"{np.mean(v):.1f}" + (f" ± {np.std(v, ddof=1):.1f}" if seeds > 1 else "")
                for k, v in columns.items()
            }
        )
    return {"seeds": seeds, "mean ± standard deviation": table}


def ladder(
    base: rdegan.Config, rows: dict[str, dict[str, Any]], out: Path, only: tuple[str, ...], seeds: int
) -> data.Row:
    def figures(name: str, seed: int) -> data.Row:
        result = rdegan.train(replace(base, **rows[name], seed=seed, out=str(out / f"{name}-{seed}")))
        found = {f"R@1 {way['direction']}": way["R@1"] for way in result["retrieval"][:2]}
        for row in result.get("generation", [])[::2]:  # with the meaning from the photo
            found |= {f"stage {row['stage']} {k}": row[k] for k in ("FID", "meaning kept", "shape kept") if k in row}
        return found

    return summary(rows, only, seeds, figures)


def dishes(out: Path, only: tuple[str, ...] = (), seeds: int = 3) -> data.Row:
    """The losses, added one by one, on the drawn dishes; then without eqs. 5 and 6, and both stages at once."""
    epochs = 4 * rdegan.DEMO.map_epochs  # as many steps as stage 2 takes
    at_once: data.Row = {"first_shape": "map", "epochs": epochs, "map_epochs": 0}
    changes = {"no-eq-5-6": {"w_disentangle": 0, "w_reconstruction": 0}, "at-once": at_once}
    whole_map: data.Row = {"map_channels": 0, "shape_noise": 0}  # as in the paper
    rows = LADDER | changes | {"whole-map": whole_map}
    rows |= {f"whole-map-{name}": whole_map | flags for name, flags in changes.items()}
    return ladder(rdegan.DEMO, rows, out, only, seeds)


def recipes(data_: data.DataFlag, out: Path, only: tuple[str, ...] = (), seeds: int = 3) -> data.Row:
    """The same ladder on real recipes, scored on validation; then the paper's LSTMs, and each field alone."""
    rows = LADDER | {"alignment-as-paper": NO_DRAWING | {"w_alignment": rdegan.PAPER.w_alignment}}
    rows["no-title"] = NO_DRAWING | {"fields": rdegan.PAPER.fields}
    lstm = {"text_encoder": "", "width": 256, "word_width": 128, "epochs": 12, "batch": 128, "lr": 2e-3}
    rows["lstm"] = rows["no-title"] | lstm
    rows |= {field: NO_DRAWING | {"fields": (field,)} for field in rdegan.FIELDS}
    return ladder(replace(rdegan.QUICK, data=str(data_), score="val"), rows, out, only, seeds)


def untrained(data_: data.DataFlag, split: str = "val") -> data.Row:
    """SigLIP as it comes: what a training run has to beat, and what cheaper ways of running it cost in recall."""
    pairs, rows = data.by_split(data.read_pairs(data_))[split], []
    for dtype, size in dict.fromkeys([(torch.float32, 224), (data.fast_dtype(), 224), (data.fast_dtype(), 160)]):
        encoder = evaluate.Encoder(rdegan.SIGLIP, dtype)
        encoder.processor.size = {"height": size, "width": size}
        resized = functools.partial(encoder.model.get_image_features, interpolate_pos_encoding=size != 224)
        encoder.model.get_image_features = resized
        inputs = rdegan.Inputs(replace(rdegan.QUICK, **NO_DRAWING), rdegan.derive_labels(pairs))
        inputs.frozen = {rdegan.SIGLIP: encoder}.get  # type: ignore[assignment]
        photos = inputs.photos([pair.photos[0] for pair in pairs])[:][:, 0]
        texts = data.to_device(torch.stack([text.features for text in inputs.recipes(pairs)]))
        for reads, vectors in {"title and ingredients": texts.sum(1), "title": texts[:, 0]}.items():
            found = {f"R@1 {way['direction']}": way["R@1"] for way in evaluate.retrieval_scores(photos, vectors)[:2]}
            rows.append({"precision": str(dtype), "pixels": size, "reads": reads} | found)
    return {"split": split, "untrained": rows}


def photos(data_: data.DataFlag, images: Path, out: Path, only: tuple[str, ...] = (), seeds: int = 3) -> data.Row:
    """Translation trained and scored on the photographed sentences alone: with and without photos, plain and masked."""
    splits = data.read_parallel(data_, "en", "de")
    for split, paths in data.find_photos(splits, images).items():
        text = splits[split]
        for ending, lines in {
            "lc.norm.tok.en": text.source,
            "lc.norm.tok.de": text.target,
            "images": text.image_names,
        }.items():
            if any(paths):
                data.write_lines(out / f"text/{split}.{ending}", [line for line, path in zip(lines, paths) if path])
    base = replace(mnmt.QUICK, data=str(out / "text"), merges=4000, batch_tokens=2048, both_ways=0, epochs=16)
    masks: dict[str, Any] = {"plain": "none", "masked": "colours"}
    rows = {
        f"{k}-{name}": replace(base, mask=mask, images=folder)
        for k, mask in masks.items()
        for name, folder in (("text", ""), ("photos", str(images)))
    }

    def figures(name: str, seed: int) -> data.Row:
        result = mnmt.train(replace(rows[name], seed=seed, out=str(out / f"{name}-{seed}")))
        row = result["on the sentences with photos" if rows[name].images else "scores"][-1]
        return {key: row[key] for key in ("BLEU", "BLEU, shuffled", "right", "right, shuffled") if key in row}

    return summary(rows, only, seeds, figures)


if __name__ == "__main__":
    data.main_of(__doc__, {"dishes": dishes, "recipes": recipes, "untrained": untrained, "photos": photos})
