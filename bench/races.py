"""What bench.speed times. Each group yields races: the same job done by us and by a peer, on the same input."""

import csv
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import sacrebleu
import torch
from PIL import Image

import data
import evaluate
import mnmt
import rdegan
from bench import peers, plain

ROOT, ON_GPU = Path(__file__).parent.parent, data.DEVICE.type == "cuda"
RECIPES, WITH_PHOTOS, TEST_PAIRS = 1_029_720, 402_760, 51_303  # in Recipe1M
SIZES = 1000, 10_000, TEST_PAIRS


@dataclass(frozen=True)
class Options:
    only: tuple[str, ...] = ()  # groups to run; by default all but `compiling`
    turns: int = 3  # timed calls of each side, after one to warm up. Long jobs are called once
    text: str = ""  # the multi30k/dataset repository
    recipes: str = ""  # a JSON Lines collection of over 1,000 recipes with photos
    rdegan_run: str = ""  # a finished quick run
    mnmt_run: str = ""  # a finished text-only run without pre-norm, such as --preset paper: Marian takes its weights
    diffusion: str = ""  # a pipeline folder or hub id
    resnet: str = rdegan.PAPER.cnn  # a hub id or a folder


class Race(NamedTuple):
    job: str
    peer: str
    units: float  # of work in one call
    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    bound_by: torch.dtype | None = None  # matrix products of this type are most of our work
    flops: float = 0  # in our call, where torch cannot count them
    long: bool = False


def python(*args: Any) -> Callable[[], Any]:
    return partial(subprocess.run, [sys.executable, *map(str, args)], cwd=ROOT, check=True, capture_output=True)


script = partial(python, "bench/plain.py")


def write_array(path: Path, rows: Iterable[data.Row]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(("," if i else "[") + json.dumps(row) + "\n" for i, row in enumerate(rows))
        file.write("]")


def write_recipe1m(folder: Path, share: float) -> None:
    """Nine ingredients and ten steps a recipe, and two photo names for those that have any."""
    ids = [f"{i * 1_000_003:010x}" for i in range(int(share * RECIPES))]
    text = {"ingredients": [{"text": "1 1/2 cups all-purpose flour"}] * 9, "title": "Worlds Best Mac and Cheese"}
    text["instructions"] = [{"text": "Bring a large pot of salted water to a boil, and cook until tender."}] * 10
    names = {"ingredients": [{"text": "all - purpose flour"}] * 9, "valid": [True] * 9}
    photographed = ids[: int(share * WITH_PHOTOS)]
    write_array(folder / "layer1.json", ({"id": id_, "partition": "train", **text} for id_ in ids))
    photos = ({"id": id_, "images": [{"id": f"{id_}{n}.jpg"} for n in "ab"]} for id_ in photographed)
    write_array(folder / "layer2.json", photos)
    write_array(folder / "det_ingrs.json", ({"id": id_, **names} for id_ in ids))


def reading(options: Options, scratch: Path) -> Iterator[Race]:
    """The baselines parse and find the photos. We also accept other layouts, and check each record."""
    if options.recipes:
        file = data.recipe_file(Path(options.recipes)).resolve()
        rows = [row | {"images": [str(row["images"][0])]} for row in plain.read_json(file)]
        for part in rows[-100:], rows:
            lines, array, table = (scratch / f"recipes.{ending}" for ending in ("jsonl", "json", "csv"))
            data.write_lines(lines, map(json.dumps, part))
            write_array(array, part)
            with table.open("w", newline="", encoding="utf-8") as out:
                cells = [
                    (r["id"], r["title"], r["ingredients"], "\n".join(r["instructions"]), *r["images"]) for r in part
                ]
                csv.writer(out).writerows([("id", "title", "ingredients", "instructions", "image"), *cells])
            for path, theirs in (lines, plain.read_json), (array, plain.read_json), (table, plain.read_csv):
                job, ours = f"read {path.suffix}, {len(part)} recipes", partial(data.read_recipes, path)
                yield Race(job, "json or csv, pathlib", len(part), ours, partial(theirs, path))

            def checked() -> None:
                data.bytes_digest.cache_clear()
                data.read_pairs(lines)  # noqa: B023

            job, peer = f"read and check photos, {len(part)} recipes", "Pillow, hashlib"
            yield Race(job, peer, len(part), checked, partial(plain.check, lines))
            yield Race(f"command: {job}", peer, len(part), python("data.py", "check", lines), script("check", lines))
        job, ours = f"read .jsonl, {len(rows)} recipes", partial(data.read_recipes, lines)
        yield Race(job, "json alone, no photos", len(rows), ours, lambda: list(map(json.loads, lines.open())))
    for share in 0.001, 0.05:
        write_recipe1m(scratch, share)
        for row in json.loads((scratch / "layer2.json").read_bytes()):
            for name in (image["id"] for image in row["images"]):
                scratch.joinpath(*name[:4]).mkdir(parents=True, exist_ok=True)
                scratch.joinpath(*name[:4], name).touch()
        count, ours = int(share * RECIPES), partial(data.read_recipes, scratch / "layer1.json")
        yield Race(
            f"read Recipe1M, {count} recipes", "json, pathlib", count, ours, partial(plain.read_recipe1m, scratch)
        )


def reading_text(options: Options, scratch: Path) -> Iterator[Race]:
    if not options.text:
        return
    task = Path(options.text, "data/task1")
    for raw, count in (False, 1000), (False, 29_000), (True, 1000), (True, 29_000):
        folder = scratch / f"{raw}{count}"
        for language in "en", "de":
            name = f"train.{language}" if raw else f"train.lc.norm.tok.{language}"
            data.write_lines(
                folder / name, data.read_lines(task / (f"raw/{name}.gz" if raw else f"tok/{name}"))[:count]
            )

        def ours(folder: Path = folder) -> None:
            data.by_moses.cache_clear()
            data.read_parallel(folder, "en", "de")

        job, peer = f"read {'raw' if raw else 'tokenised'} text, {count} pairs", "sacremoses" if raw else "splitlines"
        yield Race(job, peer, count, ours, partial(plain.read_parallel, folder, raw), long=raw and count > 1000)


def float32_encoder(name: str) -> evaluate.Encoder:
    encoder = evaluate.Encoder(name, torch.float32)
    encoder.model.to(memory_format=torch.contiguous_format)
    return encoder


def extraction(options: Options, scratch: Path) -> Iterator[Race]:
    """The rate does not change past one batch."""
    if not options.recipes:
        return
    recipes, peer = data.read_recipes(options.recipes, 256 if ON_GPU else 16), "transformers, float32"

    def extract(model: evaluate.Encoder, read: Callable[[Path], Image.Image], batch: int, count: int) -> None:
        for part in data.batched(recipes[:count], batch):
            model.photos([read(recipe.photos[0]) for recipe in part])

    for name in mnmt.QUICK.encoder, evaluate.INCEPTION, rdegan.SIGLIP:
        encoder, theirs = evaluate.Encoder(name), float32_encoder(name)
        for count in 1, len(recipes):
            sides = (
                partial(extract, encoder, data.read_photo, 8, count),
                partial(extract, theirs, Image.open, 16, count),
            )
            yield Race(f"{name}, {count} photos", peer, count, *sides, data.fast_dtype())
    titles = [recipe.title for recipe in recipes]
    readers = partial(encoder.texts, titles), partial(theirs.texts, titles)
    yield Race(f"{name}, {len(titles)} texts", peer, len(titles), *readers, data.fast_dtype())

    def both_towers() -> None:
        captions = theirs.tokenizer([f"A photo depicts {x}" for x in titles], padding="max_length", return_tensors="pt")
        with torch.no_grad():
            pixels = theirs.pixels([Image.open(recipe.photos[0]) for recipe in recipes])
            theirs.model(captions.input_ids.to(data.DEVICE), pixels)

    ours = partial(
        evaluate.mean_clip_score, evaluate.Encoder(name, torch.float32), titles, [r.photos[0] for r in recipes]
    )
    yield Race(f"CLIPScore, {len(titles)} pairs", peer, len(titles), ours, both_towers, torch.float32)


def translator_training(options: Options, scratch: Path) -> Iterator[Race]:
    if not options.text:
        return
    text = data.read_parallel(options.text, "en", "de")["train"]
    subwords = mnmt.learn_subwords(text.source + text.target, 10_000)
    corpus = mnmt.Translator(mnmt.PAPER, subwords, {}).corpus(text.source, text.target)
    store = np.lib.format.open_memmap(scratch / "patches.npy", "w+", np.float16, (1000, 577, 768))
    store[:] = torch.randn(50, 577, 768).half().repeat(20, 1, 1)
    seeing = replace(
        corpus, photo=np.arange(len(text.source)) % 1000, patches=evaluate.Features(store, np.arange(1000))
    )
    batches = corpus.batches(4096, torch.Generator().manual_seed(7))

    def race(cfg: mnmt.Config, corpus: mnmt.Corpus, batches: list[list[int]]) -> Race:
        model = mnmt.Model(cfg, subwords.get_vocab_size(), 768 if corpus.patches else 0).to(data.DEVICE)
        plain = peers.PlainTranslator(subwords.get_vocab_size()).to(data.DEVICE)
        optimisers, adam = mnmt.make_optimisers(model), torch.optim.Adam(plain.parameters())
        backward = mnmt.backward_on(model)

        def ours() -> None:
            for lines in batches:
                backward(corpus, lines)
                mnmt.update_weights(model, optimisers, 1e-3)

        def theirs() -> None:
            for lines in batches:
                adam.zero_grad()
                plain(*corpus.tensors(lines), corpus.patches and corpus.patches[corpus.photo[lines]]).backward()
                adam.step()

        job = f"mnmt {cfg.preset} step, {'577 × 768 features' if corpus.patches else 'text only'}, target tokens"
        tokens = sum(len(corpus.target[i]) for lines in batches for i in lines)
        return Race(job, "nn.Transformer, float32", tokens, ours, theirs, None if ON_GPU else data.fast_dtype())

    yield race(mnmt.QUICK, seeing, batches[:2])
    yield race(mnmt.QUICK, corpus, batches[:4])
    yield race(mnmt.PAPER, corpus, batches[:4])


def translation(options: Options, scratch: Path) -> Iterator[Race]:
    """All sides hold the same weights and search a beam of 5."""
    if not (options.text and options.mnmt_run):
        return
    translator, run = mnmt.load(options.mnmt_run), Path(options.mnmt_run).resolve()
    marian, source = peers.marian(translator.model), data.read_parallel(options.text, "en", "de")["train"].source
    singles = [translator.corpus([line], [line]) for line in source[:20]]
    one_by_one = (
        lambda: [translator.decode(single) for single in singles],
        lambda: [plain.beam_search(marian, single.source) for single in singles],
    )
    yield Race("beam 5, 20 sentences one at a time", "Marian generate", 20, *one_by_one)
    corpus = translator.corpus(source[-10_000:], source[-10_000:])
    sides = partial(translator.decode, corpus), partial(plain.beam_search, marian, corpus.source)
    yield Race("beam 5, 10000 sentences", "Marian generate", 10_000, *sides, long=True)
    if not ON_GPU:
        fast = peers.ctranslate2_translator(translator.model, str(scratch))
        corpus = translator.corpus(source[:1000], source[:1000])
        tokens = [[*map(str, ids[:-1]), "</s>"] for ids in corpus.source]
        theirs = partial(fast.translate_batch, tokens, max_batch_size=64, beam_size=5, length_penalty=0.8)
        yield Race(
            "beam 5, 1000 sentences",
            "CTranslate2, float32",
            1000,
            partial(translator.decode, corpus),
            theirs,
            long=True,
        )
    marian.save_pretrained(scratch / "marian")
    translator.subwords.save(str(scratch / "marian/subwords.json"))
    for count in 1, 1000:
        data.write_lines(file := scratch / "input", [data.detokenise(line, "en") for line in source[:count]])
        commands = (
            python("mnmt.py", "translate", "--run", run, "--input", file),
            script("translate", scratch / "marian", file),
        )
        yield Race(f"command: translate, {count} sentences", "Marian script", count, *commands, long=count > 1)


def rdegan_step(cfg: rdegan.Config, stage: int, usual: bool = False) -> Callable[[], Any]:
    """A step on random inputs with Recipe1M's labels: ours, or in float32 with torch's default layout and Adam."""
    labels = rdegan.Labels({str(i): i for i in range(1, 1048)}, {str(i): i for i in range(1, 4103)}, {}, [1.0] * 5000)
    count, rng = cfg.batch if stage == 1 else cfg.drawn, np.random.default_rng(0)
    pixels = torch.rand(cfg.drawn, 3, cfg.photo_size, cfg.photo_size, device=data.DEVICE)
    lengths = [5, 20, 80] if cfg.text_encoder else [9, *rng.integers(4, 22, 10)]  # Recipe1M's mean counts, roughly
    ids, weights = [rng.integers(4000, size=n) for n in lengths], np.ones(sum(lengths), np.float32)
    photos = torch.randn(count, 1, 768, device=data.DEVICE) if cfg.photo_encoder else pixels
    targets = torch.ones(count, dtype=torch.long, device=data.DEVICE), torch.zeros(count, 4102, device=data.DEVICE)
    batch = rdegan.Batch(photos, [rdegan.Text(ids, weights, torch.randn(2, 768))] * count, *targets, pixels)
    model: Any = rdegan.Model(cfg, labels, 768, 768).to(data.DEVICE).train(stage == 1)
    if not usual:
        optimisers = rdegan.make_optimisers(model.to(memory_format=torch.channels_last), stage)
        return partial(rdegan.training_step, model, batch, stage, optimisers)
    sides = rdegan.make_optimisers(model, stage).items()
    stock = {k: torch.optim.Adam([p for g in v.param_groups for p in g["params"]], 1e-4) for k, v in sides}
    return peers.plain_float32()(partial(rdegan.training_step, model, batch, stage, stock))


def rdegan_settings(options: Options) -> list[tuple[rdegan.Config, int]]:
    pairs = 64 if ON_GPU else 4
    paper = replace(rdegan.PAPER, cnn=options.resnet, batch=pairs, drawn=pairs)
    return [(cfg, stage) for cfg in (rdegan.QUICK, paper) for stage in (1, 2)]


def rdegan_training(options: Options, scratch: Path) -> Iterator[Race]:
    for cfg, stage in rdegan_settings(options):
        count, sides = cfg.batch if stage == 1 else cfg.drawn, (rdegan_step(cfg, stage), rdegan_step(cfg, stage, True))
        job = f"rdegan {cfg.preset} step, stage {stage}, {count} pairs"
        yield Race(job, "plain float32", count, *sides, data.fast_dtype())


def compiling(options: Options, scratch: Path) -> Iterator[Race]:
    """Would torch.compile pay on this machine? It needs a C++ compiler, and minutes to start."""
    for cfg, stage in rdegan_settings(options)[1 :: 2 if ON_GPU else 4]:
        step: Any = rdegan_step(cfg, stage)
        for network in step.args[0].painters[1].generator, step.args[0].painters[1].encoder:
            network.compile()
        yield Race(f"rdegan {cfg.preset} step, stage 2, compiled", "ours", cfg.drawn, step, rdegan_step(cfg, stage))


def search(options: Options, scratch: Path) -> Iterator[Race]:
    """The baseline encodes queries with the untrained float32 encoder, and multiplies by stored vectors."""
    if not (options.rdegan_run and options.recipes):
        return
    run, encoder = rdegan.load(options.rdegan_run), float32_encoder(rdegan.SIGLIP)
    recipes, stored = data.read_recipes(options.recipes, 1000), run.collection(None)[0]["recipes"][:, :768].contiguous()
    titles, photos, peer = [r.title for r in recipes], [r.photos[0] for r in recipes[:8]], "SigLIP, float32"

    def by_text(texts: list[str], batch: int) -> None:
        for part in data.batched(texts, batch):
            (encoder.texts(part) @ stored.T).topk(5)

    def by_photo() -> None:
        for photo in photos:
            (encoder.photos([Image.open(photo)]) @ stored.T).topk(5)

    def all_at_once() -> None:
        run.nearest(run.embed_recipes([data.Recipe(title=title) for title in titles], cache=False), of_photos=False)

    yield Race("search, 8 photos one at a time", peer, 8, lambda: [run.search(photo=x) for x in photos], by_photo)
    theirs = partial(by_text, titles[:8], 1)
    yield Race("search, 8 texts one at a time", peer, 8, lambda: [run.search(text=x) for x in titles[:8]], theirs)
    yield Race("search, 1000 texts", peer, 1000, all_at_once, partial(by_text, titles, 32), long=True)
    command = python("rdegan.py", "search", "--run", Path(options.rdegan_run).resolve(), "--text", "soup")
    yield Race("command: search, first answer", "SigLIP script", 1, command, script("encode_query", rdegan.SIGLIP))


def generation(options: Options, scratch: Path) -> Iterator[Race]:
    if not (options.rdegan_run and options.recipes):
        return
    run, usual = rdegan.load(options.rdegan_run), rdegan.load(options.rdegan_run)
    usual.model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    shapes, painter = [r.photos[0] for r in data.read_recipes(options.recipes, 1000)], usual.model.painters[-1]
    meanings, size = torch.randn(1000, run.model.cfg.width, device=data.DEVICE), run.model.cfg.photo_size

    @torch.no_grad()
    @peers.plain_float32()
    def theirs(count: int) -> None:
        for part, paths in zip(meanings[:count].split(32), data.batched(shapes[:count], 32)):
            pixels = torch.from_numpy(np.array([data.square(Image.open(path).convert("RGB"), size) for path in paths]))
            pixels = pixels.to(data.DEVICE).permute(0, 3, 1, 2).contiguous() / 127.5 - 1
            data.to_images(painter.generator(part, painter.shape(pixels)))

    for count in 1, 1000:
        ours = partial(run.draw, meanings[:count], shapes[:count])
        yield Race(f"draw {count} dishes", "plain float32", count, ours, partial(theirs, count))

    def command() -> None:
        flags = "--run", Path(options.rdegan_run).resolve(), "--text", "soup", "--shape", shapes[0].resolve()
        python("rdegan.py", "generate", *flags, "--out", Path(tempfile.mkdtemp(dir=scratch), "soup.png"))()

    yield Race("command: generate, 1 dish", "SigLIP script", 1, command, script("encode_query", rdegan.SIGLIP))


def diffusion_training(options: Options, scratch: Path) -> Iterator[Race]:
    import diffusion_images as images

    cfg, tokenizer = images.Training(), images.learn_tokenizer(["a red circle and a blue square and a green triangle."])
    pixels, z = (torch.randn(cfg.batch, *x, device=data.DEVICE) for x in ((3, 32, 32), (4, 8, 8)))
    tokens = torch.randint(len(tokenizer), (cfg.batch, tokenizer.model_max_length), device=data.DEVICE)

    def step(loss: str, inputs: tuple[Any, ...], usual: bool) -> Callable[[], Any]:
        model = images.LatentDiffusion(cfg, tokenizer).to(data.DEVICE)
        if usual:
            model.unet.set_attn_processor(images.diffusers.models.attention_processor.AttnProcessor2_0())
        optimiser = torch.optim.AdamW(model.parameters(), fused=not usual)
        call = partial(images.training_step, model, optimiser, partial(getattr(model, loss), *inputs))
        return peers.plain_float32()(call) if usual else call

    for loss, inputs in {"autoencoder_loss": (pixels,), "diffusion_loss": (z, tokens)}.items():
        sides = step(loss, inputs, False), step(loss, inputs, True)
        yield Race(f"{loss} step, {cfg.batch} images", "plain float32", cfg.batch, *sides, data.fast_dtype())


def conversion(options: Options, scratch: Path) -> Iterator[Race]:
    if not options.diffusion:
        return
    import diffusion_images as images

    folder, peer = evaluate.demo_set("scenes"), "50 steps, one at a time"
    model = Path(options.diffusion).resolve() if Path(options.diffusion).exists() else options.diffusion
    jobs = images.read_jobs(str(folder), str(folder / "images"), "en", ["val"], True)[:8]

    def race(name: str, cfg: images.Config, converting: bool) -> Race:
        pipeline, usual = (images.load(replace(x, model=str(model)), converting) for x in (cfg, images.PAPER))
        size = usual.unet.config.sample_size * usual.vae_scale_factor

        def ours() -> None:
            for batch in data.batched(jobs, cfg.batch):
                images.draw(pipeline, cfg, batch, range(len(batch)))

        def theirs() -> None:
            for job in jobs:
                usual(job.prompt, *[Image.open(str(job.photo)).resize((size, size))] * converting)

        return Race(f"{'convert' if converting else 'generate'} 8 images, {name}", peer, len(jobs), ours, theirs)

    yield race("quick", images.QUICK, True)
    yield race("quick's steps alone", replace(images.QUICK, batch=1, half=False), True)
    yield race("paper", images.PAPER, True)
    yield race("quick", images.QUICK, False)

    def command() -> None:
        flags = "--preset", "quick", "--model", model, "--data", scratch / "text", "--images", folder / "images"
        python("diffusion_images.py", "convert", *flags, "--out", tempfile.mkdtemp(dir=scratch))()

    for count in 1, 100:
        for name in "val.en", "val.images":
            data.write_lines(scratch / "text" / name, data.read_lines(folder / name)[:count])
        theirs = script("convert", model, scratch / "text", folder / "images", scratch)
        yield Race(f"command: convert {count} images, quick", peer, count, command, theirs, long=True)


def metrics(options: Options, scratch: Path) -> Iterator[Race]:
    for count in SIZES:
        a, b = torch.randn(2, count, 1024)
        sides = (
            partial(evaluate.ranks, a.to(data.DEVICE), b.to(data.DEVICE)),
            partial(plain.ranks, a.numpy(), b.numpy()),
        )
        yield Race(f"ranks, {count} pairs", "NumPy", count, *sides, torch.float32, 2 * 1024 * count**2, count > 10_000)
        files = scratch / "a.npy", scratch / "b.npy"
        for file, x in zip(files, (a, b)):
            np.save(file, x.numpy())
        commands = python("evaluate.py", "retrieval", *files, "--pool", count), script("median_ranks", *files)
        yield Race(f"command: retrieval, {count} pairs", "NumPy script", count, *commands, long=True)
    for count in SIZES:
        a, b = torch.randn(2, count, 2048)
        distances = partial(evaluate.frechet_distance, a, b), partial(peers.scipy_frechet, a.numpy(), b.numpy())
        yield Race(f"Fréchet distance, {count} images", "SciPy sqrtm", count, *distances, long=True)
    lines = data.read_parallel(options.text, "en", "de")["train"].target * 2 if options.text else []
    for count in SIZES if lines else ():
        files, references = (scratch / "outputs", scratch / "references"), lines[:count]
        outputs = [line.partition(" ")[2] for line in references]
        theirs = partial(sacrebleu.corpus_bleu, outputs, [references], tokenize="none", force=True)
        yield Race(
            f"BLEU, {count} lines", "sacrebleu", count, partial(evaluate.corpus_bleu, outputs, references), theirs
        )
        for file, text in zip(files, (outputs, references)):
            data.write_lines(file, text)
        commands = (
            python("evaluate.py", "bleu", *files),
            python("-m", "sacrebleu", files[1], "-i", files[0], "-tok", "none"),
        )
        yield Race(f"command: BLEU, {count} lines", "sacrebleu's command", count, *commands, long=True)


GROUPS = [
    reading, reading_text, extraction, translator_training, rdegan_training, diffusion_training, search, generation,
    translation, conversion, metrics, compiling,
]  # fmt: skip
