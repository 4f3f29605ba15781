"""Time each feature beside its peer, turn by turn in one run.

python -m bench.speed [--only NAME...] [--text MULTI30K] [--recipes PATH] [--rdegan-run RUN] [--mnmt-run RUN] ...

A group whose input is not given is passed by. Each group runs in a process of its own.
"""

import concurrent.futures
import csv
import functools
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import psutil
import torch
import transformers
import tyro
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

import data
import evaluate
import mnmt
import rdegan
from bench import peers

ROOT = Path(__file__).parent.parent


@dataclass(frozen=True)
class Options:
    only: tuple[str, ...] = ()  # groups to run; by default all
    turns: int = 3  # timed calls of each side, after one to warm up
    text: str = ""  # Multi30k
    recipes: str = ""  # a JSON Lines collection with photos
    rdegan_run: str = ""  # a finished quick run
    mnmt_run: str = ""  # a finished text-only run without pre-norm, such as --preset paper: Marian takes its weights
    diffusion: str = ""  # a pipeline folder or hub id
    resnet: str = rdegan.PAPER.cnn


class Race(NamedTuple):
    job: str
    peer: str
    units: float  # of work in one call
    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    compute_bound: bool = False


def reading(options: Options, scratch: Path) -> Iterator[Race]:
    """The baselines only parse; we also check every record and find its photos."""
    if options.recipes:
        file = data.recipe_file(Path(options.recipes))
        recipes = data.read_recipes(file)
        read = functools.partial(data.read_recipes, file)
        yield Race("JSON Lines, recipes", "json.loads", len(recipes), read, lambda: list(map(json.loads, file.open())))
        with (table := scratch / "r.csv").open("w", newline="", encoding="utf-8") as out:
            rows = [(r.id, r.title, repr(r.ingredients), "\n".join(r.steps), r.photos[0].resolve()) for r in recipes]
            csv.writer(out).writerows([("id", "title", "ingredients", "instructions", "image"), *rows])
        read = functools.partial(data.read_recipes, table)
        yield Race("CSV, recipes", "csv.DictReader", len(recipes), read, lambda: list(csv.DictReader(table.open())))


def extraction(options: Options, scratch: Path) -> Iterator[Race]:
    if not options.recipes:
        return
    paths = [r.photos[0] for r in data.read_recipes(options.recipes, 16)]
    for name in (rdegan.SIGLIP, mnmt.QUICK.encoder):
        encoder, plain = evaluate.Encoder(name), evaluate.Encoder(name, torch.float32)

        def extract(model: evaluate.Encoder, read: Callable[[Path], Image.Image], batch: int) -> None:
            for part in data.batched(paths, batch):
                model.photos([read(path) for path in part])

        ours, theirs = (
            functools.partial(extract, *x) for x in ((encoder, data.read_photo, 8), (plain, Image.open, 16))
        )
        yield Race(f"{name}, photos", "transformers, float32", len(paths), ours, theirs, True)


def translator_training(options: Options, scratch: Path) -> Iterator[Race]:
    if not options.text:
        return
    text = data.read_parallel(options.text, "en", "de")["train"]
    subwords = mnmt.learn_subwords(text.source + text.target, 10_000)
    corpus = mnmt.Translator(mnmt.PAPER, subwords, {}).corpus(text.source, text.target)
    store = np.lib.format.open_memmap(scratch / "patches.npy", "w+", np.float16, (1000, 577, 768))
    store[:] = torch.randn(50, 577, 768).half().repeat(20, 1, 1)
    seeing = replace(corpus, photo=np.arange(len(text.source)) % 1000, patches=data.Features(store, np.arange(1000)))
    batches = corpus.batches(4096, torch.Generator().manual_seed(7))

    def race(cfg: mnmt.Config, corpus: mnmt.Corpus, batches: list[list[int]]) -> Race:
        model = mnmt.Model(cfg, subwords.get_vocab_size(), 768 if corpus.patches else 0).to(data.DEVICE)
        plain = peers.PlainTranslator(subwords.get_vocab_size()).to(data.DEVICE)
        optimisers, adam = mnmt.make_optimisers(model), torch.optim.Adam(plain.parameters())
        backward = mnmt.backward_on(model)

        def ours() -> None:
            for lines in batches:
                backward(corpus, lines)
                for optimiser in optimisers.values():
                    optimiser.step()

        def theirs() -> None:
            for lines in batches:
                adam.zero_grad()
                plain(*corpus.tensors(lines), corpus.patches and corpus.patches[corpus.photo[lines]]).backward()
                adam.step()

        job = f"mnmt {cfg.preset} step, {'577 × 768 features' if corpus.patches else 'text only'}, target tokens"
        tokens = sum(len(corpus.target[i]) for lines in batches for i in lines)
        return Race(job, "nn.Transformer, float32", tokens, ours, theirs, data.DEVICE.type == "cpu")

    yield race(mnmt.QUICK, seeing, batches[:2])
    yield race(mnmt.QUICK, corpus, batches[:4])
    yield race(mnmt.PAPER, corpus, batches[:4])


def translation(options: Options, scratch: Path) -> Iterator[Race]:
    """All sides hold the same weights and search a beam of 5. Peers get batches sorted by length."""
    if not (options.text and options.mnmt_run):
        return
    translator = mnmt.load(options.mnmt_run)
    marian = peers.marian(translator.model)
    source = data.read_parallel(options.text, "en", "de")["val"].source

    def generate(corpus: mnmt.Corpus) -> None:
        for part in data.batched(sorted(corpus.source, key=len), 512 if data.DEVICE.type == "cuda" else 64):
            ids = mnmt.pad(list(part))
            limit = 2 * ids.shape[1] + 10
            marian.generate(ids, attention_mask=ids != mnmt.PAD, num_beams=5, length_penalty=0.8, max_new_tokens=limit)

    for count in (1, 1000):
        corpus = translator.corpus(source[:count], source[:count])
        ours = functools.partial(translator.decode, corpus)
        yield Race(f"beam 5, {count} sentences", "Marian generate", count, ours, functools.partial(generate, corpus))
    if data.DEVICE.type == "cpu":
        fast = peers.ctranslate2_translator(translator.model, str(scratch))
        tokens = [[*map(str, ids[:-1]), "</s>"] for ids in corpus.source]
        theirs = functools.partial(fast.translate_batch, tokens, max_batch_size=64, beam_size=5, length_penalty=0.8)
        yield Race("beam 5, 1000 sentences", "CTranslate2, float32", 1000, ours, theirs)
    marian.save_pretrained(scratch / "marian")
    data.write_lines(scratch / "one", source[:1])
    script = "import sys, torch, transformers as t; m = t.MarianMTModel.from_pretrained(sys.argv[1]); "
    script += f"m.generate(torch.tensor({corpus.source[:1]}), num_beams=5, max_new_tokens=50)"
    command = python(ROOT / "mnmt.py", "translate", "--run", options.mnmt_run, "--input", scratch / "one")
    yield Race("translate command, 1 sentence", "Marian script", 1, command, python("-c", script, scratch / "marian"))


def python(*args: Any) -> Callable[[], Any]:
    return functools.partial(subprocess.run, [sys.executable, *map(str, args)], check=True, capture_output=True)


def rdegan_training(options: Options, scratch: Path) -> Iterator[Race]:
    """The baseline is the same step in float32, with the default memory layout and torch's default Adam."""
    labels = rdegan.Labels({str(i): i for i in range(1, 1048)}, {str(i): i for i in range(1, 4103)}, {}, [1.0] * 5000)
    pairs, rng = 64 if data.DEVICE.type == "cuda" else 2, np.random.default_rng(0)

    def race(cfg: rdegan.Config, stage: int) -> Race:
        count = cfg.batch if stage == 1 else cfg.drawn
        pixels = torch.rand(cfg.drawn, 3, cfg.photo_size, cfg.photo_size, device=data.DEVICE)
        lengths = [5, 20, 80] if cfg.text_encoder else [9] + [12] * 10  # Recipe1M's mean counts, roughly
        ids, weights = [rng.integers(4000, size=n) for n in lengths], np.ones(sum(lengths), np.float32)
        photos = torch.randn(count, 1, 768, device=data.DEVICE) if cfg.photo_encoder else pixels
        targets = torch.ones(count, dtype=torch.long, device=data.DEVICE), torch.zeros(count, 4102, device=data.DEVICE)
        batch = rdegan.Batch(photos, [rdegan.Text(ids, weights, torch.randn(2, 768))] * count, *targets, pixels)
        model, plain = (rdegan.Model(cfg, labels, 768, 768).to(data.DEVICE).train(stage == 1) for _ in "ab")
        optimisers = rdegan.make_optimisers(model.to(memory_format=torch.channels_last), stage)  # type: ignore[call-overload]
        sides = rdegan.make_optimisers(plain, stage).items()
        stock = {k: torch.optim.Adam([p for g in v.param_groups for p in g["params"]], 1e-4) for k, v in sides}

        def theirs() -> None:
            with mock.patch.object(data, "fast_dtype", lambda: torch.float32):
                rdegan.training_step(plain, batch, stage, stock)

        ours = functools.partial(rdegan.training_step, model, batch, stage, optimisers)
        return Race(f"rdegan {cfg.preset} step, stage {stage}, pairs", "plain float32", count, ours, theirs)

    for cfg in rdegan.QUICK, replace(rdegan.PAPER, cnn=options.resnet, batch=pairs, drawn=pairs):
        yield from (race(cfg, stage) for stage in (1, 2))


def search(options: Options, scratch: Path) -> Iterator[Race]:
    """The baseline encodes the query with the untrained float32 encoder, and multiplies by stored vectors."""
    if not (options.rdegan_run and options.recipes):
        return
    run, plain = rdegan.load(options.rdegan_run), evaluate.Encoder(rdegan.SIGLIP, torch.float32)
    recipes, stored = data.read_recipes(options.recipes, 8), run.collection(None)[0]["recipes"][:, :768].contiguous()

    def by_text() -> None:
        for recipe in recipes:
            (stored @ plain.texts([recipe.title])[0]).topk(5)

    def by_photo() -> None:
        for recipe in recipes:
            (stored @ plain.photos([Image.open(recipe.photos[0])])[0]).topk(5)

    peer = "SigLIP, float32"
    yield Race("search by text, queries", peer, 8, lambda: [run.search(text=r.title) for r in recipes], by_text)
    yield Race("search by photo, queries", peer, 8, lambda: [run.search(photo=r.photos[0]) for r in recipes], by_photo)
    script = f"import transformers as t; n = '{rdegan.SIGLIP}'; x = t.AutoTokenizer.from_pretrained(n)(['soup'], "
    script += "padding='max_length', return_tensors='pt'); t.AutoModel.from_pretrained(n).get_text_features(**x)"
    command = python(ROOT / "rdegan.py", "search", "--run", options.rdegan_run, "--text", "soup")
    yield Race("search command, first answer", "SigLIP script", 1, command, python("-c", script))


def conversion(options: Options, scratch: Path) -> Iterator[Race]:
    if not options.diffusion:
        return
    import diffusion_images as images

    folder = evaluate.demo_set("scenes")
    jobs = images.read_jobs(str(folder), str(folder / "images"), "en", ["val"], True)[:8]
    plain = images.load(replace(images.PAPER, model=options.diffusion), True)

    def one_at_a_time() -> None:
        for job in jobs:
            plain(job.prompt, Image.open(str(job.photo)), num_inference_steps=50)

    fewer_steps = replace(images.QUICK, batch=1, half=False)
    for name, cfg in {"quick": images.QUICK, "quick's steps alone": fewer_steps, "paper": images.PAPER}.items():
        pipeline = images.load(replace(cfg, model=options.diffusion), True)

        def ours(cfg: images.Config = cfg, pipeline: Any = pipeline) -> None:
            for batch in data.batched(jobs, cfg.batch):
                images.draw(pipeline, cfg, batch, range(len(batch)))

        yield Race(f"convert, {name}, images", "50 steps, one at a time", len(jobs), ours, one_at_a_time)


def metrics(options: Options, scratch: Path) -> Iterator[Race]:
    for count in (1000, 10_000):
        a, b = torch.randn(2, count, 1024)
        ours = functools.partial(evaluate.ranks, a.to(data.DEVICE), b.to(data.DEVICE))
        yield Race(
            f"ranks, {count} pairs", "NumPy", count, ours, functools.partial(peers.numpy_ranks, a.numpy(), b.numpy())
        )
    for count in (1000, 10_000):
        a, b = torch.randn(2, count, 2048)
        theirs = functools.partial(peers.scipy_frechet, a.numpy(), b.numpy())
        yield Race(
            f"Fréchet distance, {count} images",
            "SciPy sqrtm",
            count,
            functools.partial(evaluate.frechet_distance, a, b),
            theirs,
        )


GROUPS = reading, extraction, translator_training, translation, rdegan_training, search, conversion, metrics


def seconds(call: Callable[[], Any]) -> float:
    time.sleep(0.2)  # NumPy's and torch's threads spin for a while after a call, and would slow the other side
    start = time.perf_counter()
    call()
    if data.DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def peak_gigabytes(call: Callable[[], Any]) -> float:
    """The most that this process holds during a call, mapped files aside."""
    samples, done = [], threading.Event()

    def watch() -> None:
        while not done.is_set():
            memory = psutil.Process().memory_info()
            samples.append(memory.rss - getattr(memory, "shared", 0))
            done.wait(0.005)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        seconds(call)
    finally:
        done.set()
        watcher.join()
    return max(samples, default=0) / 1e9


def run_group(group: Callable[[Options, Path], Iterator[Race]], options: Options, limit: float) -> list[data.Row]:
    transformers.logging.set_verbosity_error()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for race in group(options, Path(scratch)):
            memory, _ = peak_gigabytes(race.ours), seconds(race.theirs)
            ours, theirs = zip(*[(seconds(race.ours), seconds(race.theirs)) for _ in range(options.turns)])
            row = {"job": race.job, "a second": race.units / statistics.median(ours), "peer": race.peer}
            row |= {
                "peer's": race.units / statistics.median(theirs),
                "ratio": float(np.median(np.divide(theirs, ours))),
            }
            row |= {"peak GB": memory, "% of limit": None}
            if race.compute_bound:
                with FlopCounterMode(display=False) as counter:
                    race.ours()
                row["% of limit"] = round(100 * counter.get_total_flops() / statistics.median(ours) / limit)
            data.note(str(row))
            rows.append(row)
    return rows


def main() -> None:
    options, side = tyro.cli(Options, description=__doc__), 8192 if data.DEVICE.type == "cuda" else 2048
    x = torch.randn(side, side, device=data.DEVICE, dtype=data.fast_dtype())
    limit, rows = 2 * side**3 / min(seconds(lambda: x @ x) for _ in range(5)), []
    for group in GROUPS:
        if group.__name__ in options.only or not options.only:
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                rows += process.submit(run_group, group, options, limit).result()
    print(data.render({"device": str(data.DEVICE), "limit": f"{limit / 1e9:.0f} GFLOP/s in {x.dtype}", "rates": rows}))


if __name__ == "__main__":
    main()
