"""Does converting a photo help the translator? A sweep over `strength`, on the crowded scenes.

python -m bench.strength --out DIR [--seeds 3] [--split val]

It trains a small diffusion model first. The same command resumes.
"""

import statistics
from pathlib import Path

import tyro

import data
import diffusion_images
import mnmt
from bench.evidence import over_seeds
from support import demos, figures, scenes
from support.console import Row, render

STRENGTHS = (0.2, 0.35, 0.5, 0.65, 0.8)
DIFFUSION: Row = {"whiten": True, "epochs": 60}
GUIDANCE = 4.0  # chosen on validation: at 7.5, a model this small spoils the named objects too
TRANSLATOR: Row = {"epochs": 60, "batch_tokens": 512}  # chosen on the original photos alone
PANELS = {
    "distractors removed": "Distractors removed, %",
    "clue kept": "Clue kept, %",
    "named kept": "Named objects kept, %",
    "right": "Hidden colours translated right, %",
}


def drawn_for(system: str, seed: int, out: Path) -> Path:
    """The folder of a system's images."""
    folder = demos.folder("scenes-crowded")
    if system == "original":
        return folder / "images"
    images = out / f"images/{system}-{seed}"
    settings: Row = {"data": folder, "model": out / "diffusion", "seed": seed, "out": images}
    settings["guidance"] = GUIDANCE
    if system == "generated":
        diffusion_images.generate("demo", **settings)
    else:
        strength = float(system.removeprefix("strength "))
        diffusion_images.convert("demo", **settings, images=folder / "images", strength=strength)
    return images


def scores_of(system: str, seed: int, split: str, out: Path) -> Row:
    """Each seed draws its own images, and trains its own translator on them."""
    folder = demos.folder("scenes-crowded")
    images = "" if system == "text only" else drawn_for(system, seed, out)
    run = out / f"translators/{system}-{seed}"
    results = mnmt.train("demo", **TRANSLATOR, data=folder, images=images, seed=seed, out=run)
    (row,) = [row for row in results["scores"] if row["split"] == split]
    scores = {"BLEU": row["BLEU"], "right": row["right"]}
    if images:
        text = {split: data.read_parallel(folder, "en", "de")[split]}
        originals = data.find_photos(text, folder / "images")[split]
        drawn = data.find_photos(text, images)[split]
        triples = [(x, a, b) for x, a, b in zip(text[split].source, originals, drawn) if a and b]
        scores |= scenes.changes(*zip(*triples))
    return scores


def draw_figure(scores: dict[str, list[Row]], path: Path) -> None:
    """Conversion against strength, with each seed as a dot. The other systems are level lines."""
    with figures.figure(path, 1, len(PANELS), (2.4, 2.4)) as axes:
        for axis, (score, title) in zip(axes.flat, PANELS.items()):
            by_strength = [[row[score] for row in scores[f"strength {x}"]] for x in STRENGTHS]
            axis.plot(STRENGTHS, list(map(statistics.mean, by_strength)), "C0", label="converted")
            axis.plot(STRENGTHS, by_strength, "C0.")
            for system, style in {"original": "-", "generated": "--", "text only": ":"}.items():
                if values := [row[score] for row in scores[system] if score in row]:
                    axis.axhline(statistics.mean(values), color="k", linestyle=style, label=system)
            axis.set(title=title, xlabel="strength", xticks=STRENGTHS, ylim=(-3, 103))
        axes[0, 0].legend(*axes[0, -1].get_legend_handles_labels(), loc="lower right")


def main(out: Path, seeds: int = 3, split: str = "test") -> None:
    diffusion_images.train(**DIFFUSION, out=out / "diffusion")
    systems = ["text only", "original", "generated", *(f"strength {x}" for x in STRENGTHS)]
    scores = {}
    for system in systems:
        scores[system] = [scores_of(system, seed, split, out) for seed in range(1, seeds + 1)]
    draw_figure(scores, out / "strength.png")
    print(render(over_seeds(systems, seeds, lambda system, seed: scores[system][seed - 1])))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
