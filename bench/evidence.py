"""Do the papers' ideas make the numbers? Each row is a set of flags, trained over several seeds.

python -m bench.evidence dishes --out DIR
python -m bench.evidence claim --out DIR
python -m bench.evidence recipes --data PATH --out DIR
python -m bench.evidence additions --data PATH --out DIR
python -m bench.evidence untrained --data PATH [--split test]
python -m bench.evidence photos --data MULTI30K --images DIR --out DIR
python -m bench.evidence copying --run TRANSLATOR

Finished runs are reused and a killed one resumes, so the same command carries on.
"""

import itertools
import json
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import data
import evaluate
import mnmt
import rdegan
from support import cli, demos, encoders, files, pixels
from support.console import Row, note

NO_DRAWING: Row = {"w_generation": 0, "w_disentangle": 0, "w_reconstruction": 0, "w_pixel": 0}
LADDER: dict[str, Row] = {
    "triplet": NO_DRAWING | {"w_class": 0, "w_alignment": 0},
    "class": NO_DRAWING | {"w_alignment": 0},
    "alignment": NO_DRAWING,
    "generation": {"first_shape": "none", "w_reconstruction": 0, "map_epochs": 0},  # as ACME
    "disentangling": {},
}
# 250 training recipes and 1,760 steps, which leave the triplet loss alone well short of 100
CLAIM: Row = {"limit": 550, "batch": 16, "channels": 32, "epochs": 110, "map_epochs": 0}


def over_seeds(names: Sequence[str], seeds: int, scores_of: Callable[[str, int], Row]) -> Row:
    table = []
    for name in names:
        runs = [scores_of(name, seed) for seed in range(1, seeds + 1)]
        note(f"{name}: {json.dumps(runs)}")
        row = {"row": name}
        for score in runs[0]:
            values = [run[score] for run in runs]
            row[score] = f"{statistics.mean(values):.1f}"
            if seeds > 1:
                row[score] += f" ± {statistics.stdev(values):.1f}"
        table.append(row)
    return {"seeds": seeds, "mean ± standard deviation": table}


def ladder(
    base: rdegan.Config, rows: dict[str, Row], out: Path, only: Sequence[str], seeds: int
) -> Row:
    def scores_of(name: str, seed: int) -> Row:
        results = rdegan.train(base, **rows[name], seed=seed, out=out / f"{name}-{seed}")
        return evaluate.headline_scores(results)

    return over_seeds(only or list(rows), seeds, scores_of)


def dishes(out: Path, only: tuple[str, ...] = (), seeds: int = 3) -> Row:
    """The losses added one by one; then without eqs. 5 and 6, and with both stages at once."""
    as_many_steps_as_stage_2 = 4 * rdegan.DEMO.map_epochs
    changes: dict[str, Row] = {
        "no-eq-5-6": {"w_disentangle": 0, "w_reconstruction": 0},
        "at-once": {"first_shape": "map", "epochs": as_many_steps_as_stage_2, "map_epochs": 0},
    }
    whole_map: Row = {"map_channels": 0, "shape_noise": 0}  # as in the paper
    rows = LADDER | {"stage-1": {"map_epochs": 0}} | changes | {"whole-map": whole_map}
    rows |= {f"whole-map-{name}": whole_map | flags for name, flags in changes.items()}
    return ladder(rdegan.DEMO, rows, out, only, seeds)


def claim(out: Path, only: tuple[str, ...] = (), seeds: int = 3) -> Row:
    """Does disentangling improve retrieval, where recall has room to rise?

    Stage 2 cannot change retrieval, so it is left out, and stage 1 draws every pair of a batch.
    """
    base = replace(rdegan.DEMO, **CLAIM)
    rows = LADDER | {"disentangling-map": {"first_shape": "map"}}  # which learns to draw sooner
    results = {}
    for name in ("dishes-one-photo", "dishes-biased"):
        on_this_set = replace(base, data=str(demos.folder(name)))
        results[name] = ladder(on_this_set, rows, out / name, only, seeds)
    return results


def recipes(data_: cli.DataFlag, out: Path, only: tuple[str, ...] = (), seeds: int = 3) -> Row:
    """The same ladder on real recipes, on validation; then the paper's LSTMs, and each field."""
    rows = LADDER | {"alignment-as-paper": NO_DRAWING | {"w_alignment": rdegan.PAPER.w_alignment}}
    rows["no-title"] = NO_DRAWING | {"fields": rdegan.PAPER.fields}
    lstm_sizes = {"width": 256, "word_width": 128, "epochs": 12, "batch": 128, "lr": 2e-3}
    rows["lstm"] = rows["no-title"] | {"text_encoder": ""} | lstm_sizes
    rows |= {field: NO_DRAWING | {"fields": (field,)} for field in rdegan.FIELDS}
    return ladder(replace(rdegan.QUICK, data=str(data_), score="val"), rows, out, only, seeds)


def without(*additions: str) -> dict[str, Row]:
    """A row with every addition, and one with each of these switched off."""
    rows = {f"no-{name}": {name: getattr(rdegan.PAPER, name)} for name in additions}
    return {"all": {}, **rows}


def additions(
    data_: cli.DataFlag, out: Path, limit: int = 3000, epochs: int = 2, seeds: int = 1
) -> Row:
    """Each of quick's additions taken away once, on validation. `epochs` is stage 2's length."""
    base = replace(rdegan.QUICK, data=str(data_), limit=limit, score="val", fid_model="", judge="")
    retrieving = replace(base, **NO_DRAWING)
    for_retrieval = without("dropout", "drop_fields", "softness", "hubs")
    for_pictures = without(
        "backbone", "map_channels", "shape_noise", "w_pixel", "augment", "map_lr_factor"
    )
    pairs = data.by_split(data.read_pairs(data_, limit))["val"][: rdegan.JUDGED]
    paths = [pair.photos[0] for pair in pairs]
    shapes = [*paths[1:], paths[0]]
    judge = encoders.Encoder(rdegan.SIGLIP)
    titles = judge.text_rows([pair.title.lower() for pair in pairs]).float().numpy()

    def pictures_of(name: str, seed: int) -> Row:
        """Stage 2 alone, on a stage 1 that drew nothing."""
        flags = for_pictures[name] | {"seed": seed}
        channels = flags.get("map_channels", base.map_channels)  # which `init_from` hands down
        first = out / f"first/{channels}-{seed}"
        second = out / f"second/{name}-{seed}"
        rdegan.train(retrieving, map_channels=channels, seed=seed, out=first)
        rdegan.train(base, **flags, init_from=first, epochs=0, map_epochs=epochs, out=second)
        run = rdegan.load(second)
        swaps = run.draw(run.embed_recipes(pairs), shapes)
        cosines = evaluate.photo_vectors(judge, swaps) @ titles.T
        own = np.arange(len(pairs))
        lent = pixels.to_images(pixels.read(shapes, base.size))
        return {
            "dish named": evaluate.named(cosines, own),
            "shape photo's dish named": evaluate.named(cosines, np.roll(own, -1)),
            "layout kept": evaluate.layout_kept(swaps, lent),
        }

    retrieval = ladder(retrieving, for_retrieval, out / "retrieval", (), seeds)
    pictures = over_seeds(list(for_pictures), seeds, pictures_of)
    return {"retrieval": retrieval, "pictures": pictures}


def untrained(
    data_: cli.DataFlag, split: str = "val", model: str = rdegan.QUICK.photo_encoder
) -> Row:
    """The frozen encoder as it comes, which a run has to beat: with hubs treated alike, and not."""
    splits = data.by_split(data.read_pairs(data_))
    encoder = encoders.Encoder(model)

    def vectors(pairs: Sequence[data.Recipe]) -> dict[str, torch.Tensor]:
        V = encoder.photo_rows([pair.photos[0] for pair in pairs], cached=True)[:][:, 0]
        titles = encoder.text_rows([pair.title.lower() for pair in pairs])
        names = encoder.text_rows([", ".join(data.ingredient_names(pair)) for pair in pairs])
        found = {"photo": V.cpu(), "title and ingredient names": titles + names, "title": titles}
        return {name: F.normalize(x.float()) for name, x in found.items()}

    scored = vectors(splits[split])
    known = vectors(splits["train"][:8192])
    rows = []
    for reads, hubs in itertools.product(list(scored)[1:], (0, rdegan.QUICK.hubs)):
        V = rdegan.mark_down_hubs(scored["photo"], known[reads], hubs, of_photos=True)
        R = rdegan.mark_down_hubs(scored[reads], known["photo"], hubs, of_photos=False)
        *directions, _chance = evaluate.retrieval_scores(V, R)
        rows += [{"reads": reads, "hubs": hubs, **row} for row in directions]
    return {"split": split, "model": model, "untrained": rows}


def photos(
    data_: cli.DataFlag, images: Path, out: Path, only: tuple[str, ...] = (), seeds: int = 3
) -> Row:
    """The photographed sentences alone: with and without photos, plain and masked."""
    splits = data.read_parallel(data_, "en", "de")
    for split, found in data.find_photos(splits, images).items():
        text = splits[split]
        sides = {"lc.norm.tok.en": text.source, "lc.norm.tok.de": text.target}
        for ending, lines in (sides | {"images": text.image_names}).items():
            if any(found):
                files.write_lines(out / f"text/{split}.{ending}", itertools.compress(lines, found))
    base = replace(
        mnmt.QUICK, merges=4000, batch_tokens=2048, both_ways=0, epochs=16, copying=False
    )
    rows: dict[str, Row] = {
        "plain-text": {},
        "plain-photos": {"images": images},
        "masked-text": {"mask": "colours"},
        "masked-photos": {"mask": "colours", "images": images},
    }

    def scores_of(name: str, seed: int) -> Row:
        run = out / f"{name}-{seed}"
        results = mnmt.train(base, **rows[name], data=out / "text", seed=seed, out=run)
        row = (results.get("on the sentences with photos") or results["scores"])[-1]
        wanted = ("BLEU", "BLEU, shuffled", "right", "right, shuffled")
        return {score: row[score] for score in wanted if score in row}

    return over_seeds(only or list(rows), seeds, scores_of)


def copying(run: Path) -> Row:
    """How many of our 100 sentences keep each of their [names and numbers], to the letter?"""
    marked = files.read_lines(Path(__file__).with_name("names_and_numbers.txt"))
    outputs = mnmt.load(run).translate([re.sub(r"[][]", "", line) for line in marked])
    missed = []
    for line, output in zip(marked, outputs):
        wanted = map(re.escape, re.findall(r"\[(.*?)\]", line))
        if not all(re.search(rf"(?<!\w){text}(?!\d)", output) for text in wanted):
            missed.append({"sentence": line, "translation": output})
    return {"sentences": len(marked), "kept whole": len(marked) - len(missed), "missed": missed}


if __name__ == "__main__":
    cli.run(__doc__, dishes, claim, recipes, additions, untrained, photos, copying)
