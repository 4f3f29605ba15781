"""What bench.speed times: the same job by us and by a peer, at equal precision and batching."""

import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from os import environ
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import data
import diffusion_images
import evaluate
import mnmt
import rdegan
from bench import peers, plain
from support import devices, encoders, files, moses, twins

ROOT = Path(__file__).parent.parent
Job = Callable[[], object]


@dataclass(frozen=True)
class Options:
    only: tuple[str, ...] = ()  # groups to run; by default all
    turns: int = 3  # timed calls of each side, after one to warm up
    text: str = ""  # the multi30k/dataset repository
    recipes: str = ""  # a JSON Lines file of recipes with photos
    mnmt_run: str = ""  # a finished text-only run without pre-norm: Marian takes its weights
    diffusion: str = ""  # a pipeline folder, such as diffusion_images.py trains


class Race(NamedTuple):
    job: str
    peer: str
    ours: Job
    theirs: Job


def python(*args: object, cache: str = "") -> Job:
    environment = environ | {"PYTHONDONTWRITEBYTECODE": ""}  # or only the peers would have bytecode
    if cache:
        environment["CROSSMODAL_CACHE"] = cache
    command = [sys.executable, *map(str, args)]
    return partial(
        subprocess.run, command, cwd=ROOT, env=environment, check=True, capture_output=True
    )


def reading(options: Options, scratch: Path) -> Iterator[Race]:
    """The peers read one layout, and check nothing."""
    if options.recipes:
        file = Path(options.recipes).resolve()
        script = python("bench/plain.py", "check", file)

        def first_check() -> None:
            python("data.py", "check", file, cache=tempfile.mkdtemp(dir=scratch))()

        ours = partial(data.read_recipes, file)
        yield Race("read recipes", "json, pathlib", ours, partial(plain.read_json, file))
        yield Race("the check command, first time", "a Pillow script", first_check, script)
        again = python("data.py", "check", file, cache=str(scratch))
        yield Race("the check command, again", "a Pillow script", again, script)
    if options.text:
        lines = files.read_lines(Path(options.text, "data/task1/raw/train.en.gz"))[:10_000]

        def tokenise() -> list[str]:
            moses.until_stable.cache_clear()
            return [moses.tokenise(line, "en") for line in lines]

        theirs = partial(plain.tokenised, lines, "en")
        yield Race("tokenise 10,000 lines", "sacremoses", tokenise, theirs)


def scores(options: Options, scratch: Path) -> Iterator[Race]:
    rng = np.random.default_rng(0)
    for count in (1000, 10_000):
        paths = [scratch / "V.npy", scratch / "R.npy"]
        for path in paths:
            np.save(path, rng.standard_normal((count, 1024), np.float32))
        ours = python("evaluate.py", "retrieval", *paths, "--pool", count)
        theirs = python("bench/plain.py", "median_ranks", *paths)
        yield Race(f"the retrieval command, {count:,} pairs", "a NumPy script", ours, theirs)
    a, b = rng.standard_normal((2, 1000, 1024), np.float32)
    theirs = partial(peers.scipy_frechet, a, b)
    yield Race(
        "Fréchet distance, 1,000 × 1,024", "SciPy", partial(evaluate.frechet_distance, a, b), theirs
    )
    if options.text:
        lines = files.read_lines(Path(options.text, "data/task1/tok/train.lc.norm.tok.de"))
        outputs = scratch / "outputs"
        references = scratch / "references"
        for count in (1000, 29_000):
            files.write_lines(references, lines[:count])
            files.write_lines(outputs, [line.partition(" ")[2] for line in lines[:count]])
            ours = python("evaluate.py", "bleu", outputs, references)
            theirs = python("-m", "sacrebleu", references, "-i", outputs, "-tok", "none")
            yield Race(f"the bleu command, {count:,} lines", "sacreBLEU's", ours, theirs)


class RandomPatches:
    """Features of the paper's size, for any rows."""

    def __init__(self) -> None:
        self.some = torch.randn(64, 577, 768, device=devices.DEVICE).half()

    def __len__(self) -> int:
        return len(self.some)

    def __getitem__(self, index: np.ndarray | slice) -> Tensor:
        return self.some[index]


def our_steps(cfg: mnmt.Config, corpus: mnmt.Corpus, batches: list[list[int]]) -> Job:
    patch_width = 768 if len(corpus.patches) else 0
    model = mnmt.Model(cfg, 10_000, patch_width).to(devices.DEVICE)
    optimisers = mnmt.make_optimisers(model)

    def steps() -> None:
        for lines in batches:
            with_photos = corpus.photos(lines, devices.fast_dtype())
            mnmt.backward(model, *corpus.tensors(lines), with_photos)
            mnmt.update_weights(model, optimisers, 1e-3)

    return steps


def stock_steps(corpus: mnmt.Corpus, batches: list[list[int]]) -> Job:
    model = peers.PlainTranslator(10_000).to(devices.DEVICE)
    adam = torch.optim.Adam(model.parameters(), fused=True)

    def steps() -> None:
        for lines in batches:
            patches = None
            if len(corpus.patches):
                patches = corpus.patches[corpus.photo_row[lines]].to(devices.fast_dtype())
            adam.zero_grad()
            with devices.autocast():
                loss = model(*corpus.tensors(lines), patches)
            loss.backward()
            adam.step()

    return steps


def without_twin(name: str, job: Job) -> Job:
    def literally() -> None:
        with mock.patch.object(twins, "is_unchanged", lambda f, *_: f.__name__ != name):
            job()

    return literally


def translator_steps(options: Options, scratch: Path) -> Iterator[Race]:
    """Against stock PyTorch; then against ourselves without each twin, to see what it is worth."""
    if not options.text:
        return
    text = data.read_parallel(options.text, "en", "de")["train"]
    subwords = mnmt.learn_subwords(text.source + text.target, 9800)
    corpus = mnmt.Inputs(mnmt.PAPER, subwords, encoders.Frozen({})).corpus(text.source, text.target)
    batches = corpus.batches(4096, torch.Generator().manual_seed(7))[:2]
    quick = our_steps(mnmt.QUICK, corpus, batches)
    stock = stock_steps(corpus, batches)
    yield Race("quick steps, text only", "nn.Transformer", quick, stock)
    yield Race(
        "paper steps, text only", "nn.Transformer", our_steps(mnmt.PAPER, corpus, batches), stock
    )
    yield Race(
        "quick steps, text only", "ours, literal loss", quick, without_twin("output_loss", quick)
    )
    plain_softmax = mock.patch.object(twins, "softmax", partial(torch.softmax, dim=-1))(quick)
    yield Race("quick steps, text only", "ours, plain softmax", quick, plain_softmax)
    plain_dropout = our_steps(replace(mnmt.QUICK, fast_dropout=False), corpus, batches)
    yield Race("quick steps, text only", "ours, plain dropout", quick, plain_dropout)

    seeing = replace(corpus, photo_row=np.arange(len(text.source)) % 64, patches=RandomPatches())
    quick = our_steps(mnmt.QUICK, seeing, batches[:1])
    job = "a quick step with 577 × 768 features"
    yield Race(job, "nn.Transformer", quick, stock_steps(seeing, batches[:1]))
    yield Race(job, "ours, literal eqs. 2 and 3", quick, without_twin("attend", quick))


def translation(options: Options, scratch: Path) -> Iterator[Race]:
    """Both sides hold the same weights, and search a beam of 5 over the same batches."""
    if not (options.text and options.mnmt_run):
        return
    translator = mnmt.load(options.mnmt_run)
    marian = peers.marian(translator.model)
    source = data.read_parallel(options.text, "en", "de")["val"].source

    def theirs(corpus: mnmt.Corpus) -> None:
        for lines in corpus.batches(mnmt.DECODING_TOKENS // 5):
            ids, _ = corpus.tensors(lines)
            limits = {"max_new_tokens": 2 * ids.shape[1] + 10, "length_penalty": 0.8}
            marian.generate(ids, attention_mask=ids != mnmt.PAD, num_beams=5, **limits)

    marian.save_pretrained(scratch)
    translator.inputs.subwords.save(str(scratch / "subwords.json"))
    for count in (1, 200):
        corpus = translator.inputs.corpus(source[:count], source[:count])
        ours = partial(translator.decode, corpus)
        yield Race(f"translate {count} sentences", "Marian", ours, partial(theirs, corpus))
        file = scratch / "typed.txt"
        files.write_lines(file, [moses.detokenise(line, "en") for line in source[:count]])
        run = translator.folder.resolve()
        command = python("mnmt.py", "translate", "--run", run, "--input", file)
        script = python("bench/plain.py", "translate", scratch, file)
        yield Race(f"the translate command, {count} lines", "a Marian script", command, script)


def conversion(options: Options, scratch: Path) -> Iterator[Race]:
    """Both sides take the paper's 40 steps, in float32."""
    if not options.diffusion:
        return
    folder = Path(options.diffusion).resolve()
    model = diffusion_images.load(folder)
    pipeline = plain.image_to_image(folder).to(devices.DEVICE)
    side = pipeline.unet.config.sample_size * pipeline.vae_scale_factor
    photo = Image.new("RGB", (side, side), "red")
    text = "A red circle."
    for count in (1, 16):
        jobs = [diffusion_images.Job(str(number), text, photo) for number in range(count)]
        ours = partial(diffusion_images.draw, model.networks, model.cfg, jobs, 0)
        theirs = partial(pipeline, [text] * count, [photo] * count)
        yield Race(f"convert {count} photos", "diffusers' pipeline", ours, theirs)

    file = scratch / "photo.png"
    photo.save(file)
    names = (scratch / f"{number}.png" for number in itertools.count())  # none is overwritten

    def command() -> None:
        flags = ["--model", folder, "--photo", file, "--text", text, "--out", next(names)]
        python("diffusion_images.py", "convert", *flags)()

    script = python("bench/plain.py", "convert", folder, file, scratch / "theirs.png")
    yield Race("the convert command, one photo", "a diffusers script", command, script)


def upsampling(options: Options, scratch: Path) -> Iterator[Race]:
    """RDEGAN has no reference code, so this only shows what its one twin is worth."""
    cfg = rdegan.PAPER
    generator = rdegan.MapGenerator(cfg, 512)
    devices.place(generator)
    meaning = torch.randn(2, cfg.width, device=devices.DEVICE)
    S = torch.randn(2, 512, cfg.size // 4, cfg.size // 4, device=devices.DEVICE)

    def there_and_back() -> None:
        with devices.autocast():
            images = generator(meaning, S)
        images.sum().backward()

    unfused = mock.patch.object(twins, "repeats_pixels", lambda layer: False)(there_and_back)
    yield Race("paper's map generator", "ours, literal upsampling", there_and_back, unfused)


GROUPS = {
    group.__name__: group
    for group in (reading, scores, translator_steps, translation, conversion, upsampling)
}
