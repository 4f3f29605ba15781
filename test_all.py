"""Every test, in sections that follow the files. None needs a GPU or a download; with a GPU, they run on it."""

import contextlib
import functools
import gzip
import hashlib
import http.server
import itertools
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

import data
import diffusion_images
import evaluate
import mnmt
import rdegan
from bench import peers, plain

ROOT = Path(__file__).parent
ON_CPU = data.DEVICE.type == "cpu"
refused = functools.partial(pytest.raises, data.InputError)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CROSSMODAL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def float32(monkeypatch):
    monkeypatch.setattr(data, "fast_dtype", lambda: torch.float32)


@pytest.fixture
def run(monkeypatch, capsys):
    """Run a command line in this process, and return its JSON result."""

    def command(module, *args):
        monkeypatch.setattr(sys, "argv", [module.__name__, *map(str, args), "--json"])
        capsys.readouterr()
        module.main()
        return json.loads(capsys.readouterr().out)

    return command


def photo(path, colour="red", size=(40, 30)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path)
    return path


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def same_tensors(a, b):
    a, b = (data.safetensors.torch.load_file(path) for path in (a, b))
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


@contextlib.contextmanager
def interrupted(owner, name, call):
    """Ctrl-C just before the `call`th call of a function."""
    original, calls = getattr(owner, name), itertools.count(1)

    def failing(*args, **kwargs):
        if next(calls) == call:
            raise KeyboardInterrupt
        return original(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, failing)
        yield


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clip")
    tokenizer = diffusion_images.learn_tokenizer(["a photo depicts a red circle and a blue square"] * 2)
    tokenizer.model_max_length = 77
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1}
    vision = shape | {"image_size": 32, "patch_size": 8}
    torch.manual_seed(3)
    config = transformers.CLIPConfig(text_config=shape | ids, vision_config=vision, projection_dim=8)
    for part in transformers.CLIPModel(config), tokenizer, transformers.CLIPImageProcessor(size=32, crop_size=32):
        part.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """The first lines of each split of the demo scenes."""
    folder, full = tmp_path_factory.mktemp("scenes"), evaluate.demo_set("scenes")
    for split, ending in itertools.product(("train", "val", "test"), ("en", "de", "images")):
        lines = data.read_lines(full / f"{split}.{ending}")
        data.write_lines(folder / f"{split}.{ending}", lines[: 64 if split == "train" else 6])
    return {"data": str(folder), "images": str(full / "images")}


# ------------------------------------------------- data.py: recipes -------------------------------------------------

SOUP = {
    "id": "s1",
    "title": "Söup, $5",
    "ingredients": ["2 leeks", "salt, to taste"],
    "instructions": ["Chop.", "Boil."],
}


def table(separator=",", above="", header=("id", "title", "ingredients", "instructions", "images"), lists="\n".join):
    cells = ["s1", SOUP["title"], lists(SOUP["ingredients"]), lists(SOUP["instructions"]), "my pics/Süppe"]
    return above + separator.join(header) + "\r\n" + separator.join(f'"{cell}"' for cell in cells) + "\r\n"


@pytest.mark.parametrize(
    "name, text",
    [
        ("r.jsonl", json.dumps(SOUP | {"images": ["my pics/süppe.jpg"]}) + "\n\n"),
        ("r.JSONL", "\ufeff\r\n" + json.dumps({k.upper(): v for k, v in SOUP.items()} | {"Photo": "süppe.png"})),
        (
            "r.json",
            json.dumps([SOUP | {"image": "my pics\\süppe.jpg", "ingredients": "2 leeks\nsalt, to taste"}], indent=1),
        ),
        ("r.csv", table()),
        ("r.csv", table(";", "\ufeffMy recipes, 2026\r\n;;;;\r\n") + ";;;;\r\n\r\n"),
        ("r.tsv", table("\t", header=("ID", " Name ", "INGREDIENTS", "Steps", "Photo"))),
        ("r.csv", table(header=("", "Title", "Ingredients", "Instructions", "Image_Name"), lists=repr)),
    ],
)
def test_every_way_of_saving_a_recipe_reads_the_same(tmp_path, name, text):
    picture = photo(tmp_path / "my pics/süppe.jpg")
    write(tmp_path / name, text)
    assert data.read_recipes(tmp_path) == [
        data.Recipe("s1", "Söup, $5", SOUP["ingredients"], ["Chop.", "Boil."], [picture], "val")
    ]


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("r.jsonl", json.dumps(SOUP) + '\n{"title": oops}', "record 2: not valid JSON"),
        ("r.jsonl", json.dumps(SOUP) + "\n7\n", "record 2: expected an object"),
        ("r.jsonl", json.dumps(SOUP) + json.dumps(SOUP | {"title": "Pie"}), "record 2: the id 's1'"),
        ("r.jsonl", json.dumps(SOUP | {"split": "holdout"}), "record 1: the split is 'holdout'"),
        ("r.jsonl", json.dumps(SOUP | {"title": "x" * 100_001}), "record 1: a recipe may hold"),
        ("r.jsonl", '{"title": "' + "x" * 11_000_000, "record 1: a recipe may hold"),
        ("r.json", "[]", "found no recipe"),
        ("r.csv", "title;ingredients\nsoup;[‘leek’, ‘salt’]\n", "row 2: a list in this record"),
        ("r.csv", "a,b\n1,2\n", "found no header"),
        ("r.csv", "title,ingredients\nsoup,leek,salt\n", "line 2: more cells"),
        ("r.csv", 'title,ingredients\nsoup,"leek\npie,egg\n', "unexpected end"),
        ("r.csv", "title,ingredients,Title\na,b,c\n", "two columns"),
        ("r.csv", "x" * 1_000_002, "line 1"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_recipe_files_are_refused_by_file_and_record(tmp_path, name, text, message):
    with refused(match=f"{name}.*{message}"):
        data.read_recipes(write(tmp_path / name, text))


def test_recipe1m_is_joined_by_id(tmp_path):
    def recipe(id_):
        lines = {"ingredients": [{"text": "6 oz penne"}, {"text": "(serves 4)"}], "instructions": [{"text": "Boil."}]}
        return {"id": id_, "title": "Penne", "partition": "val", **lines}

    names = {"id": "b", "valid": [True, False], "ingredients": [{"text": "Whole - wheat penne"}, {"text": "serves"}]}
    write(tmp_path / "layer1.json", json.dumps([recipe("a"), recipe("b")]))
    write(tmp_path / "layer2.json", json.dumps([{"id": "b", "images": [{"id": "ef3dc0de11.jpg"}]}]))
    write(tmp_path / "det_ingrs.json", json.dumps([names]))
    picture = photo(tmp_path / "val/e/f/3/d/ef3dc0de11.jpg")
    expected = data.Recipe(
        "b", "Penne", ["6 oz penne", "(serves 4)"], ["Boil."], [picture], "val", ["whole wheat penne"]
    )
    assert data.read_recipes(tmp_path) == [expected]


def test_the_split_by_id_is_stable_and_eight_to_one_to_one(tmp_path):
    rows = [json.dumps({"id": i, "title": f"dish {i}"}) for i in range(2000)]
    forward = {r.id: r.split for r in data.read_recipes(write(tmp_path / "a.jsonl", "\n".join(rows)))}
    assert {
        r.id: r.split for r in data.read_recipes(write(tmp_path / "b.jsonl", "\n".join(rows[::-3])))
    }.items() <= forward.items()
    assert [list(forward.values()).count(s) / 2000 for s in ("train", "val", "test")] == pytest.approx(
        [0.8, 0.1, 0.1], abs=0.02
    )


def test_validation_is_lent_by_training_where_there_is_none():
    splits = data.by_split([data.Recipe(str(i), split="test" if i > 19 else "train") for i in range(22)])
    assert [r.id for r in splits["val"]] == ["0", "10"] and (len(splits["train"]), len(splits["test"])) == (18, 2)


def test_ingredient_names_lose_amounts_and_units():
    lines = [
        "3/4 cup dried cranberry beans, rinsed",
        "1 (14-oz.) can tomatoes",
        "½ tsp salt or soy",
        "2 large, ripe pears",
        "3",
    ]
    assert data.ingredient_names(data.Recipe(ingredients=lines)) == [
        "cranberry beans",
        "tomatoes",
        "salt",
        "ripe pears",
    ]


def test_faults_are_counted_named_and_kept_out_of_training(tmp_path, run, capsys):
    for name, colour in {"a": "red", "copy": "red", "b": "blue", "c": "green"}.items():
        photo(tmp_path / f"{name}.png", colour)
    (tmp_path / "cut.jpg").write_bytes(photo(tmp_path / "cut.jpg", size=(400, 300)).read_bytes()[:900])
    rows = [("leak", "copy", "train"), ("held", "a", "test"), ("cut", "cut", "train"), ("gone", "x", "val")]
    rows += [("fine", "b", "train"), ("fine", "c", "train")]
    lines = [
        json.dumps({"id": i, "title": title, "image": image, "split": s}) for i, (title, image, s) in enumerate(rows)
    ]
    write(tmp_path / "recipes.jsonl", "\n".join(lines))
    faults = {row["fault"]: row["count"] for row in run(data, "check", tmp_path)["faults"]}
    assert faults == {"missing photo": 1, "leak across splits": 1, "unreadable photo": 1, "duplicate recipe": 1}
    assert [r.id for r in data.audit(data.read_recipes(tmp_path))[0]] == ["1", "4"]
    with refused(match="4 of 6 records"):
        data.read_pairs(tmp_path)
    assert "cut.jpg: unreadable" in capsys.readouterr().err


def test_a_photo_name_that_fits_two_photos_is_refused_and_a_namesake_is_not_taken(tmp_path):
    photo(tmp_path / "a/x.png", "red"), photo(tmp_path / "b/x.png", "blue")
    with refused(match="fits both"):
        data.PhotoFinder(tmp_path)("x")
    assert not data.PhotoFinder(tmp_path)("c/x.png").exists()


# -------------------------------------------- data.py: photos and text --------------------------------------------


def test_photos_as_phones_and_the_web_save_them(tmp_path):
    def read(image, name, **options):
        image.save(tmp_path / name, **options)
        return data.read_photo(tmp_path / name)

    turned = Image.Exif()
    turned[0x0112] = 6
    assert read(Image.new("RGB", (40, 20)), "a.jpg", exif=turned).size == (20, 40)
    assert read(Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "b.png").getpixel((0, 0)) == (255, 255, 255)
    assert read(Image.new("P", (4, 4), 0), "c.gif", transparency=0).getpixel((0, 0)) == (255, 255, 255)
    assert read(Image.fromarray(np.full((4, 4), 0x8000, np.uint16)), "d.png").getpixel((0, 0)) == (128, 128, 128)
    assert read(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "e.jpg").getpixel((0, 0)) == pytest.approx(
        (255, 0, 0), abs=2
    )
    with refused(match="f.png.*more than"):
        read(Image.new("1", (15_000, 15_000)), "f.png")


def test_only_line_feeds_and_carriage_returns_end_a_line(tmp_path):
    path = write(tmp_path / "t", "\ufeffa\u2028b\x85c\x0cd\r\n\r\nlast")
    assert data.read_lines(path) == ["a\u2028b\x85c\x0cd", "", "last"]
    path.write_bytes("Grüße".encode("latin-1"))
    with refused(match="save it as UTF-8"):
        data.read_lines(path)


def test_tokenising_follows_multi30k_and_is_safe_to_repeat():
    expected = "the man &apos;s dog , &quot; rex , &quot; runs ."
    assert data.tokenise("The man’s\u00a0dog,\t“Rex”, runs.", "en") == expected == data.tokenise(expected, "en")


@pytest.mark.parametrize("language", ["en", "de", "fr"])
def test_passing_plain_words_by_moses_changes_nothing(language):
    pieces, rng = ["a ", "dog ", "no", "é", "ß", "b, ", ". ", "\u00a0", *".,'\" 5’():%-…&s"], np.random.default_rng(0)
    for line in ("".join(rng.choice(pieces, rng.integers(1, 10))) for _ in range(1000)):
        assert data.tokenise(line, language) == plain.tokenised([line], language)[0]


def multi30k_like(root):
    for split, (language, line) in itertools.product(
        ("train", "val"), {"en": "A Dog.", "de": "Ein Hund.", "fr": "Un chien."}.items()
    ):
        write(root / f"data/task1/tok/{split}.lc.norm.tok.{language}", line.lower().replace(".", " .\n"))
        write(root / f"data/task1/raw/{split}.{language}.gz", "").write_bytes(gzip.compress(line.encode()))
        write(root / f"data/task1/image_splits/{split}.txt", "COCO_1.jpg#77\n")
    return root


@pytest.mark.parametrize(
    "inside", ["", "data", "data/task1", "data/task1/tok", "data/task1/raw", "data/task1/image_splits"]
)
def test_multi30k_reads_from_any_of_its_folders(tmp_path, inside):
    splits = data.read_parallel(multi30k_like(tmp_path) / inside, "en", "de")
    assert (splits["val"].source, splits["val"].target) == (["a dog ."], ["ein hund ."])
    picture = photo(tmp_path / "photos/deep/coco_1.PNG")
    assert data.find_photos(splits, tmp_path / "photos") == {"train": [picture], "val": [picture]}
    assert mnmt.usual_casing(tmp_path / inside, "de") == {"hund": "Hund"}


def test_parallel_text_must_line_up_and_photos_must_match(tmp_path):
    write(tmp_path / "train.en", "a\nb\n\n\n"), write(tmp_path / "train.de", "x\ny")
    assert data.read_parallel(tmp_path, "en", "de")["train"].source == ["a", "b"]
    with refused(match="holds no photo"):
        data.find_photos(data.read_parallel(tmp_path, "en", "de"), photo(tmp_path / "p/z.png").parent)
    write(tmp_path / "train.images", "1.jpg\n2.jpg\n3.jpg\n")
    with refused(match="train.en has 2.*train.images has 3"):
        data.read_parallel(tmp_path, "en", "de")
    with refused(match="line 2: over 250 words"):
        data.check_lengths(["a", "a " * 251], "f")


def test_download_checks_its_files(tmp_path, monkeypatch):
    served = multi30k_like(tmp_path / "served") / "data/task1"
    names = [form.format(x) for form in ("tok/val.lc.norm.tok.{}", "raw/val.{}.gz") for x in ("en", "de", "fr")]
    checksum = hashlib.sha256(b"".join((served / name).read_bytes() for name in [*names, "image_splits/val.txt"]))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(data, "MULTI30K", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(data, "MULTI30K_SHA256", {"val": checksum.hexdigest()})
        data.download("multi30k", tmp_path / "good")
        write(served / names[0], "tampered")
        with refused(match="checksum"):
            data.download("multi30k", tmp_path / "bad")
        server.shutdown()
    assert data.read_parallel(tmp_path / "good", "en", "fr")["val"].target == ["un chien ."]
    assert not list((tmp_path / "bad").iterdir())


# ----------------------------------------- The feature cache, and run folders -----------------------------------------


def test_the_cache_follows_content_and_survives_a_torn_write(tmp_path):
    computed = []

    def red(paths):
        computed.extend(path.stem for path in paths)
        return torch.tensor([[data.read_photo(path).getpixel((0, 0))[0], 1.0] for path in paths])

    a, b = photo(tmp_path / "a.png", (10, 0, 0)), photo(tmp_path / "b.png", (20, 0, 0))
    assert evaluate.cached("red", [a, b, a], red)[:][:, 0].tolist() == [10, 20, 10]
    for name, torn in {"rows.f16": b"\1\2\3\4\5\6", "keys": b"0123"}.items():
        with (data.cache_folder() / "features/red" / name).open("ab") as file:
            file.write(torn)
    photo(a, (30, 0, 0))
    features = evaluate.cached("red", [b, a], red)
    assert features[:][:, 0].tolist() == [20, 30] and computed == ["a", "b", "a"]
    assert isinstance(features.store, np.memmap) and features.store.dtype == np.float16


def test_a_digest_is_remembered_only_until_the_file_changes(tmp_path, monkeypatch):
    path, later = write(tmp_path / "f", "one"), data.time.time() + 60
    monkeypatch.setattr(data.time, "time", lambda: later)
    before, reads = data.file_digest(path), data.bytes_digest.cache_info().misses
    assert data.file_digest(path) == before and data.bytes_digest.cache_info().misses == reads
    os.utime(write(path, "two"), (0, 0))
    assert data.file_digest(path) == hashlib.sha256(b"two").hexdigest()[:32]


def test_an_encoder_is_known_by_its_weights(tiny_clip):
    encoder = evaluate.Encoder(tiny_clip)
    before = encoder.identity("photos")
    assert before == evaluate.Encoder(tiny_clip).identity("photos")
    encoder.model.visual_projection.weight.data += 0.1
    assert encoder.identity("photos") != before


def test_a_folder_serves_one_job(tmp_path):
    with data.claim(tmp_path / "run", "config.json", {"lr": 1}), refused(match="in use"):
        data.claim(tmp_path / "run", "config.json", {"lr": 1}).__enter__()
    with refused(match="lr was 1, now 2"):
        data.claim(tmp_path / "run", "config.json", {"lr": 2}).__enter__()
    with refused(match="other files"):
        data.claim(tmp_path, "config.json", {}).__enter__()


def test_nan_and_a_full_disk_leave_the_last_checkpoint(tmp_path, monkeypatch):
    def full(state, path):
        path.write_bytes(b"half")
        raise RuntimeError("file write failed")

    model = torch.nn.Linear(1, 1)
    checkpoint, good = data.Checkpoint(tmp_path, 0, model=model), model.weight.item()
    for epoch, _ in checkpoint.epochs("s", 1):
        checkpoint.log("s", epoch, {"loss": 1})
    model.weight.data += 1
    checkpoint.next_save = 0
    with refused(match="not finite"):
        checkpoint.log("s", 1, {"loss": math.nan})
    monkeypatch.setattr(torch, "save", full)
    with refused(match="disk full"):
        checkpoint.log("s", 1, {"loss": 1})
    assert [epoch for epoch, _ in data.Checkpoint(tmp_path, 0, model=model).epochs("s", 3)] == [1, 2]
    assert model.weight.item() == good


def test_foreign_runs_are_refused_and_run_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    torch.save({"history": Trap()}, tmp_path / "checkpoint.pt")
    with refused(match="checkpoint.pt"):
        data.Checkpoint(tmp_path, 0)
    assert not (tmp_path / "sprung").exists()
    data.save_tensors(tmp_path / "weights.safetensors", {}, kind="mnmt", format=99)
    with refused(match="format version 99"):
        mnmt.load(tmp_path)
    with refused(match="a run of mnmt, not of rdegan"):
        rdegan.load(ROOT / "fixtures/format-1/mnmt")


def test_runs_of_format_1_still_open(float32):
    expected = json.loads((ROOT / "fixtures/format-1/expected.json").read_text(encoding="utf-8"))
    assert mnmt.load(ROOT / "fixtures/format-1/mnmt").translate(["A red circle."]) == expected["translation"]
    dishes = rdegan.load(ROOT / "fixtures/format-1/rdegan")
    found = dishes.search(text="tomato stew", top=2)
    assert [row["id"] for row in found] == expected["ids"]
    assert [row["score"] for row in found] == pytest.approx(expected["scores"], abs=2e-3)
    assert len(dishes.model.painters) == 2


# ---------------------------------------------------- evaluate.py ----------------------------------------------------


@pytest.mark.parametrize("count", [1, 7, 2100])
def test_ranks_equal_brute_force(count):
    photos = torch.randn(count, 8, dtype=torch.float64)
    recipes = photos + 0.2 * torch.randn_like(photos)
    cosines = F.normalize(photos) @ F.normalize(recipes).T
    for found, matrix in zip(evaluate.ranks(photos, recipes), (cosines, cosines.T)):
        brute = (matrix.argsort(1, descending=True) == torch.arange(count)[:, None]).nonzero()[:, 1] + 1
        assert torch.equal(found, brute)


def test_recall_by_hand_and_collapse_scores_no_better_than_chance(capsys):
    recipes = torch.tensor([[1.0, 0], [0, 1], [-1, 0]])
    there, back, chance = evaluate.retrieval_scores(torch.tensor([[1.0, 0.1], [1, 0.5], [-1, 0]]), recipes)
    assert (there["R@1"], there["MedR"], back["R@1"], chance["R@1"]) == pytest.approx((200 / 3, 1, 100, 100 / 3))
    collapsed, _, chance = evaluate.retrieval_scores(torch.ones(3000, 5), torch.ones(3000, 5))
    assert (collapsed["R@10"], collapsed["MedR"], chance["R@10"], chance["MedR"]) == (0, 1000, 1, 500.5)
    assert "collapsed" in capsys.readouterr().err
    with refused(match="NaN"):
        evaluate.retrieval_scores(recipes * math.nan, recipes)


def test_frechet_distance_equals_the_textbook_form():
    a, b = torch.randn(200, 12), torch.randn(150, 12) @ torch.randn(12, 12) + 1
    assert evaluate.frechet_distance(a, b) == pytest.approx(peers.scipy_frechet(a.double().numpy(), b.double().numpy()))
    assert evaluate.frechet_distance(a[:5], a[:5] + 2) == pytest.approx(4 * 12)  # fewer samples than dimensions


def test_bleu_by_hand(tmp_path, run):
    result = run(evaluate, "bleu", write(tmp_path / "h", "a b c d e\n\n"), write(tmp_path / "r", "a b c d f\ng\n"))
    assert result["BLEU"] == pytest.approx(100 * math.exp(1 - 6 / 5) * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25)
    assert "tok:none" in result["signature"]


def test_the_colour_probe_by_hand():
    assert evaluate.mask_colours("a red-haired man in grey , reddit", "en") == "a ■-haired man in ■ , reddit"
    sources = ["a ■ dog and a ■ cat", "a red hat and a coloured hat", "a dog"]
    references = ["ein schwarzer hund und eine weiße katze", "ein roter hut und ein hellblauer hut", "ein brauner hund"]
    outputs = {
        "own": ["schwarzer hund , braune katze", "roter hut , blauer hut", ""],
        "other": ["", "roter hut", "braun"],
    }
    row = evaluate.colour_accuracy(sources, references, outputs, "en", "de")
    assert (row["hidden"], row["own"], row["other"], row["gain"]) == pytest.approx((3, 200 / 3, 0, 200 / 3))


def test_clipscore_equals_the_models_own_logits(tiny_clip, scenes, run):
    assert evaluate.clip_score(
        torch.tensor([[1.0, 0], [1, 0]]), torch.tensor([[3.0, 4], [-1, 0]])
    ).tolist() == pytest.approx([1.5, 0])
    folder, model = Path(scenes["data"]), transformers.CLIPModel.from_pretrained(tiny_clip)
    texts = ["A photo depicts " + line for line in data.read_lines(folder / "train.en")]
    images = [Image.open(Path(scenes["images"], name)) for name in data.read_lines(folder / "train.images")]
    inputs = transformers.CLIPProcessor.from_pretrained(tiny_clip)(
        text=texts, images=images, padding=True, return_tensors="pt"
    )
    cosines = (model(**inputs).logits_per_image.diagonal() / model.logit_scale.exp()).detach()
    result = run(evaluate, "clipscore", folder / "train.en", scenes["images"], "--model", tiny_clip)
    assert cosines.max() > 0 and result["model"] == tiny_clip
    assert result["CLIPScore"] == pytest.approx(250 * cosines.clamp_min(0).mean().item(), abs=1e-3 if ON_CPU else 0.05)


def test_the_pixel_scorers_know_right_from_wrong():
    paths = [r.photos[0] for r in data.read_recipes(evaluate.demo_set("dishes"), 20)]
    meanings, shapes = paths[:10], paths[10:]
    true = [evaluate.draw_dish(*m.stem.split("-")[:4], *s.stem.split("-")[4:]) for m, s in zip(meanings, shapes)]
    assert evaluate.swap_scores(true, meanings, shapes)["both"] == 100
    copied = evaluate.swap_scores(list(map(data.read_photo, shapes)), meanings, shapes)
    assert copied == {"meaning kept": 0, "shape kept": 100, "both": 0}
    unswapped = evaluate.swap_scores(list(map(data.read_photo, meanings)), meanings, shapes)
    alike = np.mean([m.stem.split("-")[4:] == s.stem.split("-")[4:] for m, s in zip(meanings, shapes)])
    assert unswapped["meaning kept"] >= 70 and unswapped["shape kept"] == 100 * alike
    for name, gone in {"scenes-complete": 100, "scenes": pytest.approx(50, abs=12)}.items():
        text = data.read_parallel(folder := evaluate.demo_set(name), "en", "en")["val"]
        images = [folder / "images" / image for image in text.image_names]
        assert evaluate.scene_scores(text.source, images) == {
            "named objects present": 100,
            "others gone": gone,
            "both": gone,
        }
        assert evaluate.scene_scores(text.source, images[::-1])["both"] < 15


def test_titles_stay_text_in_figures(tmp_path):
    evaluate.draw_sheet([[(None, r"$\oops{ for $5"), (Image.new("RGB", (4, 4)), "麻婆豆腐 борщ")]], tmp_path / "s.png")
    assert np.asarray(Image.open(tmp_path / "s.png").convert("L"))[:, :130].min() < 100  # the caption was inked


# ----------------------------------------------------- rdegan.py -----------------------------------------------------

TINY = replace(
    rdegan.DEMO, limit=340, width=16, word_width=8, channels=8, epochs=2, map_epochs=2, batch=20, drawn=10, augment=True
)
LOSSES = ("class", "alignment", "triplet", "generation", "disentangle", "reconstruction", "pixel")


def test_the_losses_by_hand():
    V, R = torch.tensor([[1.0, 0], [0, 1]]), torch.tensor([[1.0, 0], [1, 0]])
    # d = [[0, 0], [√2, √2]]: the photos give α and α; the recipes give 0 and √2 + α.
    assert rdegan.triplet_loss(V, R, 0.3).item() == pytest.approx((0.9 + 2**0.5) / 2, abs=2e-3)
    V, R = torch.randn(2, 9, 4)
    assert rdegan.triplet_loss(V, R, 0.3, 1e-4).item() == pytest.approx(rdegan.triplet_loss(V, R, 0.3).item(), abs=1e-3)
    logits, present = (torch.zeros(2, 4), torch.zeros(2, 3)), torch.tensor([[1.0, 1, 0], [1, 0, 0]])
    assert rdegan.class_loss(logits, torch.tensor([0, 2]), present).item() == pytest.approx(
        math.log(4) + 2 * math.log(2)
    )
    assert rdegan.class_loss(logits, torch.tensor([0, 0]), 0 * present).item() == pytest.approx(3 * math.log(2))
    critic = torch.nn.Linear(2, 1)
    critic.weight.data = torch.tensor([[3.0, 4]])
    assert [x.item() for x in rdegan.alignment_loss(critic, torch.ones(3, 2), torch.zeros(3, 2))] == pytest.approx(
        [7, 160 - 7]
    )
    assert [x.item() for x in rdegan.generation_loss(torch.tensor([0.5]), torch.tensor([-1.0]), True)] == [4, 1.25]
    assert [x.item() for x in rdegan.generation_loss(torch.zeros(1), torch.zeros(1), False)] == pytest.approx(
        [math.log(2), math.log(4)]
    )
    assert rdegan.vector_loss(torch.tensor([[99.0, 0]])).item() == 0.25 and rdegan.vector_loss(torch.ones(1, 5)) == 0
    assert rdegan.reconstruction_loss(torch.ones(2), torch.zeros(2), torch.ones(3), -torch.ones(3)) == 3
    weighted = rdegan.total_loss(rdegan.PAPER, {name: torch.tensor(10.0**i) for i, name in enumerate(LOSSES)})
    assert weighted.item() == pytest.approx(0.02 + 0.1 + 100 + 20 + 50 + 50_000)
    styled = rdegan.adain(torch.randn(2, 3, 8, 8), torch.tensor(2.0), torch.tensor(5.0))
    assert torch.allclose(styled.mean((2, 3)), torch.tensor(5.0)) and torch.allclose(
        styled.std((2, 3), correction=0), torch.tensor(2.0), atol=1e-3
    )


@pytest.mark.parametrize("both_ways", [False, True])
def test_last_state_equals_one_sequence_at_a_time(both_ways):
    lstm, lengths = torch.nn.LSTM(3, 2, bidirectional=both_ways).to(data.DEVICE), torch.randint(1, 9, (19,)).tolist()
    items = torch.randn(sum(lengths), 3, device=data.DEVICE)
    expected = torch.stack([lstm(part)[1][0].flatten() for part in items.split(lengths)])
    assert torch.allclose(rdegan.last_state(lstm, items, lengths), expected, atol=1e-3)


@pytest.mark.parametrize("kernel", [1, 3, 5])
def test_doubling_equals_repeating_then_convolving(kernel):
    layer, x = rdegan.Doubling(3, 4, kernel), torch.randn(2, 3, 5, 6)
    assert torch.allclose(layer(x), peers.repeat_then_convolve(layer, x), atol=1e-5)


def dish_model(cfg):
    recipes = data.read_recipes(evaluate.demo_set("dishes"), 24)
    inputs = rdegan.Inputs(cfg, rdegan.derive_labels(recipes))
    model = rdegan.Model(cfg, inputs.labels, 8, 8, 24).to(data.DEVICE)
    for weight in model.parameters():
        weight.data += 0.02 * torch.randn_like(weight)  # a layer that starts at zero would hide those before it
    return model, rdegan.Pairs(inputs, recipes, training=True)


MEANING, PAINT = "photo_encoder recipe_encoder shared", "encoder generator"


@pytest.mark.parametrize(
    "loss, first, second",
    [
        ("class", f"{MEANING} classifier", None),
        ("alignment", "photo_encoder recipe_encoder critic", None),
        ("triplet", MEANING, None),
        ("generation", f"{MEANING} {PAINT} discriminator", f"{PAINT} discriminator"),
        ("disentangle", f"photo_encoder shared classifier {PAINT}", PAINT),
        ("reconstruction", f"photo_encoder shared {PAINT}", PAINT),
        ("pixel", f"{MEANING} {PAINT}", PAINT),
    ],
)
def test_each_loss_moves_exactly_its_own_weights(loss, first, second):
    cfg = replace(TINY)
    vars(cfg).update({f"w_{name}": float(name == loss) for name in LOSSES})
    model, pairs = dish_model(cfg)
    for stage, expected in [(1, first), (2, second)][: 1 + bool(second)]:
        before, statistics = data.snapshot(model.train(stage == 1)), dict(model.named_buffers())
        rdegan.training_step(model, pairs.batch(torch.arange(8)), stage, rdegan.make_optimisers(model, stage))
        moved = [
            k
            for k, v in model.state_dict().items()
            if not torch.equal(v, before[k]) and (stage == 2 or k not in statistics)
        ]
        assert {name.removeprefix(f"painters.{stage - 1}.").split(".")[0] for name in moved} == set(expected.split())


def test_the_papers_resnet_path_steps_in_both_stages(tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 16, 16], depths=[1, 1, 1, 1])
    transformers.ResNetModel(config).save_pretrained(tmp_path)
    model, pairs = dish_model(replace(rdegan.PAPER, cnn=str(tmp_path), width=16, word_width=8, channels=8, size=48))
    batch = pairs.batch(torch.arange(4))
    assert model.painters[1].shape(batch.pixels).shape == (4, 16, 12, 12)
    for stage, names in {1: LOSSES[:6], 2: LOSSES[3:6]}.items():
        losses = rdegan.training_step(model.train(stage == 1), batch, stage, rdegan.make_optimisers(model, stage))
        assert set(losses) - {"critic", "discriminator"} == set(names) and all(x.isfinite() for x in losses.values())


def test_marking_down_hubs_is_what_its_docstring_says(tiny_clip):
    model, _ = dish_model(replace(TINY, hubs=0.7))
    model.known.normal_()
    V, R = F.normalize(torch.randn(2, 5, 16, device=data.DEVICE), dim=2)
    hub_v, hub_r = (
        0.7 * (x @ F.normalize(known).T).sort().values[:, -16:].mean(1)
        for x, known in ((V, model.known[1]), (R, model.known[0]))
    )
    photos, recipes = model.searchable(V, True), model.searchable(R, False)
    assert torch.allclose(3 * F.normalize(photos) @ F.normalize(recipes).T, V @ R.T - hub_v[:, None] - hub_r, atol=1e-5)


def test_labels_are_frequent_bigrams_without_fillers():
    titles = ["Apple Pie with Cream", "Warm apple pie with ice", "Leek soup"]
    labels = rdegan.derive_labels([data.Recipe(title=title, ingredients=["2 eggs", title]) for title in titles])
    assert labels.titles == {"apple pie": 1} and labels.ingredients == {"eggs": 1}


def test_batch_statistics_catch_up_with_the_weights():
    recipes = data.read_recipes(evaluate.demo_set("dishes"), 64)
    inputs = rdegan.Inputs(rdegan.DEMO, rdegan.derive_labels(recipes))
    pairs, model = rdegan.Pairs(inputs, recipes), rdegan.Model(rdegan.DEMO, inputs.labels).to(data.DEVICE)
    pairs.settle(model, [torch.arange(64)] * 20)
    linear, norm = model.photo_encoder[-2:]
    linear.bias.data += 3 * norm.running_var.sqrt()  # as a step of Adam can
    pairs.settle(model, [torch.arange(64)] * 6)
    assert model.photo_encoder.eval()(pairs.photos[:].float()).mean(0).abs().max() < 0.1


def test_the_demo_dishes_are_learnt(tmp_path):
    drawing_off = {f"w_{name}": 0 for name in LOSSES[3:]}
    there, back, _ = rdegan.train(replace(rdegan.DEMO, out=str(tmp_path), **drawing_off))["retrieval"]
    assert min(there["R@1"], back["R@1"]) > 90
    trained, recipes = rdegan.load(tmp_path), data.read_recipes(evaluate.demo_set("dishes"), 50)
    assert sum(trained.search(text=recipe.title, top=1)[0]["id"] == recipe.id for recipe in recipes) > 30
    photos = [recipe.photos[0] for recipe in recipes]
    together = trained.nearest(trained.embed_photos(photos, cache=False), of_photos=True, top=1)
    assert [found[0]["id"] for found in together] == [trained.search(photo=photo)[0]["id"] for photo in photos]
    rows = [json.dumps({"title": r.title, "image": str(r.photos[0]), "split": "train"}) for r in recipes]
    only_train = write(tmp_path / "only-train.jsonl", "\n".join(rows))
    assert [trained.test(only_train, split)["pairs"] for split in ("train", "val", "all")] == [45, 5, 50]


@pytest.mark.parametrize("frozen", [False, True])
def test_rdegan_resumes_moves_and_serves(tmp_path, tiny_clip, frozen, run):
    dishes = shutil.copytree(evaluate.demo_set("dishes"), tmp_path / "my dishes")
    cfg = replace(TINY, data=str(dishes), out=str(tmp_path / "whole"))
    if frozen:
        quick = {name: getattr(rdegan.QUICK, name) for name in ("fields", "hubs", "dropout", "drop_fields")}
        cfg = replace(cfg, photo_encoder=tiny_clip, text_encoder=tiny_clip, fid_model=tiny_clip, **quick)
    results, broken = rdegan.train(cfg), replace(cfg, out=str(tmp_path / "broken"))
    for place in (
        (rdegan, "training_step", 4),
        (torch, "save", 1),
        (rdegan, "all_losses", 8),
        (evaluate, "draw_curves", 1),
    ):
        with interrupted(*place):
            rdegan.train(broken)
    rdegan.train(broken)
    assert not ON_CPU or same_tensors(tmp_path / "whole/weights.safetensors", tmp_path / "broken/weights.safetensors")
    assert (
        run(evaluate, "retrieval", tmp_path / "whole/photos.npy", tmp_path / "whole/recipes.npy")["retrieval"]
        == results["retrieval"]
    )
    assert run(rdegan, "test", "--run", cfg.out, "--data", dishes)["retrieval"] == results["retrieval"]

    first = data.read_recipes(dishes, 1)[0]
    query = shutil.copy(first.photos[0], tmp_path / "query.png")
    shutil.rmtree(dishes)
    moved = (tmp_path / "whole").rename(tmp_path / "moved")
    scores = np.load(moved / "recipes.npy") @ np.load(moved / "photos.npy")[0]
    found = {
        row["id"]: row["score"]
        for row in run(rdegan, "search", "--run", moved, "--photo", query, "--top", 340)["nearest"]
    }
    assert [found[id_] for id_ in data.read_lines(moved / "ids.txt")] == pytest.approx(scores, abs=0.02)
    mine = write(tmp_path / "mine.csv", "title,photo\nMine,query\nNo photo,\n")
    assert [
        row["title"] for row in run(rdegan, "search", "--run", moved, "--text", "pea", "--data", mine)["nearest"]
    ] == ["Mine"]
    note = write(tmp_path / "r.txt", "Soup\n\n2 cups pea stew\n\nBoil.\n")
    assert data.read_recipe(note).steps == ["Boil."]
    command = "generate", "--run", moved, "--recipe", note, "--shape", query, "--out", tmp_path / "new.png"
    assert Image.open(run(rdegan, *command)["image"]).size == (32, 32)
    with pytest.raises(SystemExit, match="already exists"):
        run(rdegan, *command)


# ------------------------------------------------------ mnmt.py ------------------------------------------------------

SMALL = replace(mnmt.PAPER, layers=2, width=16, feed_forward=24, heads=2)
SOURCE = torch.tensor([[5, 6, 7, 4, 2], [8, 4, 2, 0, 0]])
TARGET = torch.tensor([[4, 9, 2, 0], [6, 6, 5, 2]])


def test_the_papers_size_and_schedule():
    assert round(sum(p.numel() for p in mnmt.Model(mnmt.PAPER, 10_000).parameters()), -5) == 2_600_000
    assert [mnmt.learning_rate(mnmt.PAPER, n, 0) for n in (1000, 2000, 8000)] == pytest.approx(
        [2.5e-3, 5e-3, 2.5e-3], rel=1e-4
    )
    assert [mnmt.learning_rate(mnmt.QUICK, 999, done) for done in (0.4, 0.7)] == pytest.approx([7e-3, 3.5e-3])


def test_the_transformer_equals_marian():
    model = mnmt.Model(SMALL, 10).eval()
    theirs = peers.marian(model)(SOURCE, SOURCE != 0, F.pad(TARGET[:, :-1], (1, 0), value=mnmt.START)).logits
    assert torch.allclose(model(SOURCE, TARGET) @ model.embedding.weight.T, theirs, atol=1e-4)


def test_fusion_equals_the_literal_equations_and_is_shut_without_a_photo():
    model, patches = mnmt.Model(SMALL, 10, 6).eval(), torch.randn(1, 7, 6)
    text, image = model.encode_text(SOURCE), model.W(patches)
    attended = model.mix((model.query(text[1:]) @ model.key(image).mT / 16**0.5).softmax(-1) @ model.value(image))
    gate = torch.sigmoid(model.U(text[1:]) + model.V(attended))
    fused = model.encode(SOURCE, [(torch.tensor([1]), patches)])
    assert torch.allclose(fused[1:], (1 - gate) * text[1:] + gate * attended, atol=1e-5) and torch.equal(
        fused[0], text[0]
    )


@pytest.mark.parametrize("passes", [1, 2])
def test_the_hand_written_gradient_equals_autograd(float32, passes):
    hidden, embedding = torch.randn(passes, 700, 8, requires_grad=True), torch.randn(11, 8, requires_grad=True)
    target = torch.randint(11, (700,))
    logits, labels = (hidden @ embedding.T).mT, target.expand(passes, -1)
    smoothed = F.cross_entropy(logits, labels, ignore_index=mnmt.PAD, reduction="sum", label_smoothing=0.1)
    agreement = F.kl_div(logits.log_softmax(1), logits.detach().softmax(1).flip(0), reduction="none").sum(1)
    expected = torch.autograd.grad(smoothed + 1.5 * (agreement * (target != mnmt.PAD)).sum(), (hidden, embedding))
    loss, *found = mnmt.output_loss(hidden, embedding, target, replace(SMALL, r_drop=1.5))
    assert torch.allclose(loss, F.cross_entropy(logits, labels, ignore_index=mnmt.PAD, reduction="sum"))
    assert all(torch.allclose(a, b, atol=1e-3) for a, b in zip(found, expected))


def test_replayed_steps_give_the_same_gradients():
    model = mnmt.Model(replace(SMALL, dropout=0), 10).to(data.DEVICE)
    mnmt.make_optimisers(model)
    step = mnmt.replayed(functools.partial(mnmt.backward, model))
    for source, target in (SOURCE, TARGET), (TARGET, SOURCE), (SOURCE.flip(0), TARGET):
        results = []
        for function in step, functools.partial(mnmt.backward, model):
            function(source.to(data.DEVICE), target.to(data.DEVICE))
            results.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
        assert results[0].any() and torch.allclose(*results, atol=1e-3)


def test_muon_equals_torchs():
    ours = [torch.nn.Parameter(torch.randn(shape)) for shape in ((8, 16), (8, 16), (16, 4))]
    theirs, start = [torch.nn.Parameter(p.data.clone()) for p in ours], [p.data.clone() for p in ours]
    optimisers = mnmt.Muon(ours, 0.1), torch.optim.Muon(theirs, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for a, b in zip(ours, theirs):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimiser in optimisers:
            for group in optimiser.param_groups:
                group["lr"] = 0.1
            optimiser.step()
    assert all((a - b).norm() < 0.03 * (b - c).norm() for a, b, c in zip(ours, theirs, start))


def test_dropout_keeps_the_mean_and_varies():
    a, b = (mnmt.dropout(torch.ones(100_000), 0.3, True) for _ in "ab")
    assert (a.mean(), (a == 0).float().mean(), ((a == 0) & (b == 0)).float().mean()) == pytest.approx(
        (1, 0.3, 0.09), abs=0.01
    )


@pytest.mark.parametrize("width", [5, 64, 65, 1000])
def test_largest_equals_topk(width):
    x = torch.randn(50, width)
    assert all(map(torch.equal, mnmt.largest(x, 5), x.topk(5)))


@pytest.mark.parametrize("seed", range(4))
def test_a_wide_beam_equals_exhaustive_search_without_a_cache(seed):
    torch.manual_seed(seed)
    model, source = mnmt.Model(replace(SMALL, beam=4096, length_penalty=1.3), 6).eval(), torch.tensor([[mnmt.END]])
    scored = []
    for length in range(12):  # two words, and at most 2 × 1 + 10 tokens
        targets = torch.tensor([[*words, mnmt.END] for words in itertools.product((4, 5), repeat=length)])
        log_p = (model(source.expand(len(targets), -1), targets) @ model.embedding.weight.T).log_softmax(2)
        scored += zip(
            (log_p.gather(2, targets[..., None]).sum((1, 2)) / (length + 1) ** 1.3).tolist(), targets[:, :-1].tolist()
        )
    assert mnmt.beam_search(model, source) == [max(scored)[1]]


@pytest.fixture(scope="session")
def translator(tmp_path_factory):
    out = tmp_path_factory.mktemp("translator")
    return out, mnmt.train(replace(mnmt.DEMO, out=str(out)))


def test_picture_only_words_need_the_picture(translator):
    probe = translator[1]["on the sentences with photos"][1]
    assert probe["right"] > 95 and probe["right, shuffled"] < 40 and 0 < probe["mean gate"] < 1
    blind = mnmt.load(translator[0]).test(evaluate.demo_set("scenes"))["scores"][1]
    assert blind["right"] < 40


def test_a_translation_does_not_depend_on_its_batch(translator):
    loaded, folder = mnmt.load(translator[0]), evaluate.demo_set("scenes")
    sentences = data.read_lines(folder / "val.en")[:12]
    photos = [folder / f"images/val{i}.png" if i % 3 else None for i in range(12)]
    assert loaded.translate(sentences, photos) == [loaded.translate([s], [p])[0] for s, p in zip(sentences, photos)]


def test_translate_gives_a_readable_line_for_each_line(translator, tmp_path):
    picture = Image.new("RGB", (32, 32))
    picture.paste(evaluate.draw_object("green", "circle", 0, 0))
    picture.save(tmp_path / "g.png")
    command = [
        sys.executable,
        ROOT / "mnmt.py",
        "translate",
        "--run",
        translator[0],
        "--images",
        write(tmp_path / "l", "g\n\ng.png\n"),
    ]
    done = subprocess.run(command, input=b"A coloured circle.\r\n\nA  GREEN circle.", capture_output=True)
    assert done.stdout.decode().splitlines() == ["Ein grüner Kreis.", "", "Ein grüner Kreis."], done.stderr


def test_mnmt_resumes_to_the_same_weights(tmp_path, scenes, tiny_clip):
    cfg = replace(
        mnmt.DEMO, **scenes, encoder=tiny_clip, epochs=4, both_ways=0.5, r_drop=1, batch_tokens=256, mask="colours"
    )
    mnmt.train(replace(cfg, out=str(tmp_path / "whole")))
    for place in (mnmt, "backward", 9), (torch, "save", 1), (mnmt, "beam_search", 1):
        with interrupted(*place):
            mnmt.train(replace(cfg, out=str(tmp_path / "broken")))
    assert mnmt.train(replace(cfg, out=str(tmp_path / "broken")))["scores"][0]["hidden"] > 0
    assert not ON_CPU or same_tensors(tmp_path / "whole/weights.safetensors", tmp_path / "broken/weights.safetensors")


def test_the_experiment_compares_the_same_sentences_and_reuses_runs(tmp_path, scenes, tiny_clip, run):
    for split, line in itertools.product(("train", "val", "test"), (1, 2, 4)):
        photo(tmp_path / f"drawn/{split}/{line}.png")
    write(tmp_path / "drawn/settings.json", "{}")
    command = [
        "experiment",
        "--preset",
        "demo",
        "--data",
        scenes["data"],
        "--epochs",
        2,
        "--seeds",
        2,
        "--clip",
        tiny_clip,
    ]
    command += ["--out", tmp_path / "out", "--images", f"original={scenes['images']}", f"drawn={tmp_path / 'drawn'}"]
    result = run(mnmt, *command)
    assert [row["run"] for row in result["seeds"]] == [
        f"{x}-{s}" for x in ("text", "original", "drawn") for s in (1, 2)
    ]
    assert [row["p"] is None for row in result["BLEU"]] == [True] * 2 + [False] * 4 and len(result["CLIPScore"]) == 2
    assert data.read_results(tmp_path / "out/original-1")["scores"][1]["with a photo"] == 3
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(mnmt, "fit")
        assert run(mnmt, *command) == result
    compared = run(evaluate, "compare", *(tmp_path / "out" / row["run"] for row in result["seeds"]))
    assert [row["mean"] for row in compared["BLEU"]] == [row["mean"] for row in result["BLEU"]]


# ------------------------------------------------ diffusion_images.py ------------------------------------------------


@pytest.fixture(scope="session")
def diffusion(tmp_path_factory, scenes):
    cfg = diffusion_images.Training(
        **scenes, out=str(tmp_path_factory.mktemp("diffusion")), width=16, vae_epochs=2, epochs=2, batch=32
    )
    diffusion_images.train(cfg)
    return cfg


@pytest.fixture
def drawing(diffusion, scenes, tmp_path):
    return replace(
        diffusion_images.PAPER, **scenes, model=diffusion.out, splits=("val",), steps=4, out=str(tmp_path / "out")
    )


def pixels_of(folder):
    return np.stack([Image.open(path) for path in sorted(Path(folder, "val").glob("[0-9]*.png"))]).astype(int)


def test_equation_6(diffusion):
    model = diffusion_images.LatentDiffusion(diffusion, diffusion_images.learn_tokenizer(["a red circle"]))
    z, noise, t = torch.randn(3, 4, 8, 8), torch.randn(3, 4, 8, 8), torch.tensor([0, 500, 999])
    assert torch.allclose(model.add_noise(z, noise, t), model.scheduler.add_noise(z, noise, t))

    def oracle(z_t, t, caption):
        signal = model.signal[t][:, None, None, None]
        return diffusers.models.unets.unet_2d.UNet2DOutput((z_t - signal.sqrt() * z) / (1 - signal).sqrt() + 0.5)

    model.unet.forward = oracle
    assert model.diffusion_loss(z, torch.zeros(3, 2, dtype=torch.long)).item() == pytest.approx(0.25, abs=1e-3)


def test_diffusion_training_resumes_to_the_same_weights(diffusion, tmp_path):
    for method, call in ("autoencoder_loss", 4), ("diffusion_loss", 4):
        with interrupted(diffusion_images.LatentDiffusion, method, call):
            diffusion_images.train(replace(diffusion, out=str(tmp_path)))
    diffusion_images.train(replace(diffusion, out=str(tmp_path)))
    files = [path.relative_to(tmp_path) for path in tmp_path.glob("*/*.safetensors")]
    assert len(files) == 3 and (not ON_CPU or all(same_tensors(tmp_path / f, diffusion.out / f) for f in files))


@pytest.mark.parametrize("converting", [False, True])
def test_paper_output_equals_a_plain_pipeline_call(drawing, converting):
    diffusion_images.make_images(replace(drawing, steps=50, batch=6), converting)
    ours, folder = Image.open(Path(drawing.out, "val/2.png")), Path(drawing.data)
    kind = diffusers.StableDiffusionImg2ImgPipeline if converting else diffusers.StableDiffusionPipeline
    options = {"image": Image.open(Path(drawing.images, "val1.png"))} if converting else {}
    generator = torch.Generator().manual_seed(int(ours.text["seed"]))
    usual = kind.from_pretrained(drawing.model).to(data.DEVICE)(
        data.read_lines(folder / "val.en")[1], generator=generator, **options
    )
    assert np.abs(np.asarray(ours, int) - np.asarray(usual.images[0])).max() <= (1 if ON_CPU else 8)  # rounding


def test_an_image_does_not_depend_on_batch_or_restarts(drawing, tmp_path):
    diffusion_images.convert(drawing)
    broken = replace(drawing, out=str(tmp_path / "broken"))
    with interrupted(data, "writing", 4):
        diffusion_images.convert(broken)
    diffusion_images.convert(broken)
    diffusion_images.convert(replace(drawing, batch=1, out=str(tmp_path / "single")))
    assert np.array_equal(pixels_of(drawing.out), pixels_of(broken.out))
    assert np.abs(pixels_of(drawing.out) - pixels_of(tmp_path / "single")).max() <= (1 if ON_CPU else 8)
    with refused(match="guidance was 7.5, now 3"):
        diffusion_images.convert(replace(drawing, guidance=3))
    with refused(match="among the original photos"):
        diffusion_images.convert(replace(drawing, out=drawing.images))
    with refused(match="no step runs"):
        replace(drawing, steps=1)


def test_a_pipeline_with_a_safety_checker_in_half_precision(drawing, tiny_clip, tmp_path):
    checker = diffusers.pipelines.stable_diffusion.StableDiffusionSafetyChecker(
        transformers.CLIPConfig.from_pretrained(tiny_clip)
    )
    checker.concept_embeds_weights.data.fill_(-2)  # objects to everything
    parts = {"safety_checker": checker, "feature_extractor": transformers.CLIPImageProcessor.from_pretrained(tiny_clip)}
    components = diffusers.StableDiffusionPipeline.from_pretrained(drawing.model).components | parts
    diffusers.StableDiffusionPipeline(**components).save_pretrained(tmp_path / "strict")
    cfg = replace(drawing, model=str(tmp_path / "strict"), half=True, solver="multistep")
    assert diffusion_images.load(cfg, True).unet.dtype == (data.fast_dtype() if ON_CPU else torch.float16)
    with refused(match="6 of 6"):
        diffusion_images.convert(cfg)
    assert not list(Path(cfg.out).glob("*/*.png"))


def test_black_and_nan_images_are_retried_then_listed(drawing, monkeypatch):
    original = diffusers.StableDiffusionPipeline.__call__
    jobs = [diffusion_images.Job(f"val/{line}", "", None) for line in (1, 2)]
    spoilt = {diffusion_images.image_seed(drawing, jobs[0], attempt): math.nan for attempt in range(4)}
    spoilt[diffusion_images.image_seed(drawing, jobs[1], 0)] = 0

    def spoiling(self, prompts, generator, **options):
        output = original(self, prompts, generator=generator, **options)
        for image, source in zip(output.images, generator):
            image *= spoilt.get(source.initial_seed(), 1)
        return output

    monkeypatch.setattr(diffusers.StableDiffusionPipeline, "__call__", spoiling)
    assert diffusion_images.generate(drawing)["images"] == 5
    assert data.read_lines(Path(drawing.out, "failed.txt")) == ["val/1"]
    assert int(Image.open(Path(drawing.out, "val/2.png")).text["seed"]) == diffusion_images.image_seed(
        drawing, jobs[1], 1
    )
    found = data.find_photos(data.read_parallel(drawing.data, "en", "de"), drawing.out)["val"]
    assert [bool(path) for path in found] == [False] + [True] * 5


# ------------------------------------------------- Commands and docs -------------------------------------------------


def test_no_training_step_reads_a_value_back_from_the_device(monkeypatch, float32):
    """That would make a GPU wait. Tensors on the meta device have no values, so there any such read fails."""
    model, pairs = dish_model(TINY)
    batch = pairs.batch(torch.arange(8))
    batch = rdegan.Batch(*(x.to("meta") if isinstance(x, torch.Tensor) else x for x in batch))
    monkeypatch.setattr(data, "to_device", lambda x: x.to("meta"))
    monkeypatch.setattr(torch, "autocast", lambda *args, **options: contextlib.nullcontext())
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: None)  # the fused kernel has no meta form
    model.to("meta")
    losses = [rdegan.training_step(model, batch, n, rdegan.make_optimisers(model, n))["pixel"] for n in (1, 2)]
    translator = mnmt.Model(replace(SMALL, dropout=0, image_dropout=0, optimiser="muon"), 10, 6).to("meta")
    optimisers = mnmt.make_optimisers(translator)
    source, target, rows, patches = (x.to("meta") for x in (SOURCE, TARGET, torch.tensor([1]), torch.zeros(1, 7, 6)))
    losses.append(mnmt.backward(translator, source, target, [(rows, patches)]))
    optimisers["muon"].step()
    assert all(loss.is_meta for loss in losses)
    with pytest.raises(RuntimeError):
        losses[0].item()


TWO_PROCESSES = """
import sys, torch, data, mnmt, rdegan, diffusion_images
module, seen = sys.modules[sys.argv.pop(1)], []
share, first_only = data.my_share, data.first_only
data.my_share = lambda batches: seen.append(share(batches)) or seen[-1]
init = data.Checkpoint.__init__
data.Checkpoint.__init__ = lambda self, *a, **k: init(self, *a, **k) or globals().update(model=k["model"])
def spy(work):
    if seen:
        torch.save(([int(i) for b in seen[0] for i in b], dict(model.named_parameters())), f"rank{data.RANK}.pt")
    return first_only(work)
data.first_only = spy
module.main()
"""


def two_processes(folder, *args):
    script = write(folder / "script.py", TWO_PROCESSES)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", script]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), "CUDA_VISIBLE_DEVICES": ""}
    environment["CROSSMODAL_CACHE"] = str(folder / "cache")
    done = subprocess.run(
        [*command, *map(str, args), "--json"], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", ["mnmt", "rdegan"])
def test_two_processes_share_the_data_and_reach_the_demos_score(tmp_path, name):
    result = two_processes(tmp_path, name, *["--batch", 32, "--drawn", 2, "--map-epochs", 0] * (name == "rdegan"))
    (rows, weights), (other_rows, other_weights) = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    assert len(set(rows) & set(other_rows)) < len(rows) / 8  # the last batch may wrap around
    assert all(torch.equal(weights[key], other_weights[key]) for key in weights)
    assert (result["scores"][1]["right"] > 95) if name == "mnmt" else (result["retrieval"][0]["R@1"] > 90)


def test_two_processes_convert_the_same_images(drawing, tmp_path):
    diffusion_images.convert(drawing)
    flags = [x for name in ("data", "images", "model", "steps") for x in (f"--{name}", getattr(drawing, name))]
    two_processes(tmp_path, "diffusion_images", "convert", *flags, "--splits", "val", "--out", "shards")
    assert np.abs(pixels_of(drawing.out) - pixels_of(tmp_path / "shards")).max() <= (1 if ON_CPU else 8)


def test_mistakes_and_ctrl_c_end_in_one_line(run, monkeypatch, tmp_path, capsys):
    with pytest.raises(SystemExit, match=r"^error: .*nowhere"):
        run(rdegan, "--data", tmp_path / "nowhere")
    with pytest.raises(SystemExit, match="^error: --dropout cannot be 1.0$"):
        run(mnmt, "--dropout", 1)
    with pytest.raises(SystemExit, match="^error: cannot load the model .*pass a folder"):
        run(evaluate, "fid", tmp_path, tmp_path, "--model", tmp_path)
    monkeypatch.setattr(mnmt, "read", lambda cfg: (_ for _ in ()).throw(KeyboardInterrupt))
    with pytest.raises(SystemExit, match="130"):
        run(mnmt)
    assert capsys.readouterr().err == "Interrupted. The same command resumes.\n"


def test_the_benchmarks_baselines_do_the_same_job():
    file = evaluate.demo_set("dishes") / "recipes.jsonl"
    assert [row["images"] for row in plain.read_json(file)] == [recipe.photos for recipe in data.read_recipes(file)]
    photos, recipes = torch.randn(2, 50, 8)
    assert np.array_equal(plain.ranks(photos.numpy(), recipes.numpy()), evaluate.ranks(photos, recipes))
    model, pairs = dish_model(replace(TINY, shape_noise=0, w_alignment=0))
    batch = pairs.batch(torch.arange(8))
    ours, _ = rdegan.all_losses(model, batch, 1)
    with peers.plain_float32():
        theirs, _ = rdegan.all_losses(model, batch, 1)
    assert all(torch.allclose(ours[name], theirs[name], rtol=1e-2) for name in theirs)


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = {module.__name__: module for module in (data, evaluate, rdegan, mnmt, diffusion_images)}


def test_the_docs_name_real_functions_and_files():
    checked = 0
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for module, path in re.findall(rf"`({'|'.join(MODULES)})\.(?!py\b)([\w.]+)", text):
            assert functools.reduce(getattr, path.split("."), MODULES[module]) is not None
            checked += 1
        for link in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (page.parent / link).exists(), (page, link)
    assert checked > 20


def test_the_docs_demo_commands_run_when_shortened(run, tmp_path, monkeypatch):
    shorter = {
        ("rdegan", "train"): "--limit 320 --epochs 1 --map-epochs 1 --channels 8",
        ("mnmt", "train"): "--epochs 1 --layers 1 --beam 1",
        ("mnmt", "experiment"): "--epochs 1 --layers 1 --beam 1 --seeds 1",
        ("diffusion_images", "train"): "--width 16 --vae-epochs 1 --epochs 1 --batch 256",
        ("diffusion_images", "convert"): "--steps 2 --batch 512",
        ("diffusion_images", "generate"): "--steps 1 --strength 1 --batch 512",
    }
    monkeypatch.chdir(tmp_path)
    blocks = [
        b for page in PAGES for b in re.findall(r"```sh demo\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    ]
    commands = dict.fromkeys(
        tuple(shlex.split(x, comments=True)) for b in blocks for x in b.replace("\\\n", "").splitlines()
    )
    for _, script, *args in commands:
        verb = args[0] if args and not args[0].startswith("-") else "train"
        assert run(MODULES[script[:-3]], *args, *shorter.get((script[:-3], verb), "").split())
    assert len(commands) > 8
