"""All that needs a CUDA GPU, in one go and with no download.

python -m bench.gpu [--text MULTI30K] [--cnn FOLDER] [--epochs 10]

It times RDEGAN's paper steps, trains those networks on the drawn dishes, times the default
translator if --text is given, and runs the tests. Without --cnn, the ResNet-50 starts at random.
"""

import functools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
import transformers
import tyro

import data
import evaluate
import mnmt
import rdegan
from bench.races import ROOT, Job
from bench.speed import seconds
from support import demos, devices, encoders, pixels
from support.console import Row, render


@torch.no_grad()
def random_resnet(folder: Path, config: transformers.ResNetConfig) -> str:
    """RDEGAN leaves a ResNet's batch statistics as they come, so they are taken from the dishes."""
    resnet = transformers.ResNetModel(config).to(devices.DEVICE).train()
    for layer in resnet.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    recipes = data.read_recipes(demos.folder("dishes"), 64)
    images = pixels.read(data.photos_of(recipes), rdegan.PAPER.photo_size)
    mean = pixels.imagenet_mean().to(devices.DEVICE)
    std = pixels.imagenet_std().to(devices.DEVICE)
    resnet((images - mean) / std)
    resnet.save_pretrained(folder)
    return str(folder)


def dish_steps(cfg: rdegan.Config) -> Iterator[tuple[int, Job]]:
    """A training step of each of RDEGAN's stages, on the drawn dishes."""
    recipes = data.read_recipes(demos.folder("dishes"), 400)
    labels = rdegan.derive_labels(rdegan.Reader(cfg), recipes)
    pairs = rdegan.Pairs(rdegan.Inputs(cfg, labels, encoders.Frozen({})), recipes)
    model = rdegan.Model(cfg, labels, rdegan.Sizes())
    devices.place(model)
    for stage, size in {1: cfg.batch, 2: cfg.drawn}.items():
        batch = pairs.batch(torch.arange(size))
        optimisers = rdegan.make_optimisers(model, stage)
        model.train(stage == 1)
        yield stage, functools.partial(rdegan.training_step, model, batch, stage, optimisers)


def rdegan_steps(cfg: rdegan.Config) -> Row:
    rows = []
    for stage, step in dish_steps(cfg):
        step()
        rows.append({"stage": stage, "seconds a step": seconds(step)})
    return {f"RDEGAN's {cfg.preset} preset, at batch {cfg.batch}": rows}


def rdegan_on_dishes(cfg: rdegan.Config, out: Path) -> Row:
    start = time.perf_counter()
    results = rdegan.train(cfg, out=out, fid_model="", judge="")
    row = {"seconds": time.perf_counter() - start, **evaluate.headline_scores(results)}
    return {f"the same on the drawn dishes, {cfg.epochs} + {cfg.map_epochs} epochs": [row]}


def translator(text: str, out: Path) -> Row:
    """From the raw files to the scores, as a user would time it."""
    start = time.perf_counter()
    results = mnmt.train(data=text, out=out)
    elapsed = time.perf_counter() - start
    bleu = {row["split"]: row["BLEU"] for row in results["scores"]}
    return {"the default translator": [{"seconds": elapsed, **bleu}]}


def main(text: str = "", cnn: str = "", epochs: int = 10) -> None:
    if not devices.ON_GPU:
        sys.exit("error: torch finds no CUDA GPU. Other kinds are not used")
    show = functools.partial(print, flush=True)
    show(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {devices.fast_dtype()}")
    with tempfile.TemporaryDirectory() as scratch:
        cnn = cnn or random_resnet(Path(scratch, "resnet"), transformers.ResNetConfig())
        cfg = replace(rdegan.PAPER, cnn=cnn, epochs=epochs, map_epochs=epochs)
        show(render(rdegan_steps(cfg)))
        show(render(rdegan_on_dishes(cfg, Path(scratch, "rdegan"))))
        show(render(translator(text, Path(scratch, "mnmt"))) if text else "No --text: no BLEU")
    torch.cuda.empty_cache()
    on_the_gpu = ["-k", "not processes"]  # those tests start CPU processes
    tests = subprocess.run([sys.executable, "-m", "pytest", "-q", *on_the_gpu], cwd=ROOT)
    sys.exit(tests.returncode)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
