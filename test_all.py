"""Tests of the five scripts, in sections that follow them. support/tests has the plumbing's."""

import contextlib
import csv
import functools
import gzip
import itertools
import json
import math
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import diffusers
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

import data
import diffusion_images
import evaluate
import mnmt
import rdegan
from bench import gpu, peers, plain, strength
from support import checkpoints, demos, devices, dishes, encoders, files, runs, scenes
from support.tests.fixtures import (
    ON_CPU,
    ROOT,
    interrupted,
    photo,
    refused,
    save_clip,
    write,
    write_rows,
)
from support.tests.test_commands import two_processes


def assert_same_weights(first, second):
    """On a CPU, to the bit."""
    if ON_CPU:
        loaded = [safetensors.torch.load_file(path) for path in (first, second)]
        torch.testing.assert_close(*loaded, atol=0, rtol=0)


# --------------------------------------- data.py: recipes ---------------------------------------

LEEKS = ["2 leeks", "salt, to taste"]
SOUP = {"id": "s1", "title": "Söup, $5", "ingredients": LEEKS, "instructions": ["Chop.", "Boil."]}
HEADER = ("id", "title", "ingredients", "instructions", "images")
SCHEMA_ORG = {
    "@type": ["Recipe"],
    "name": "S&ouml;up, $5",
    "recipeIngredient": LEEKS,
    "recipeInstructions": [
        {"@type": "HowToSection", "name": "First", "itemListElement": [{"text": "<p>Chop.</p>"}]},
        {"@type": "HowToStep", "name": "Then", "text": "Boil."},
    ],
    "image": {"@type": "ImageObject", "name": "A bowl", "url": "https://example.org/süppe.jpg?w=9"},
}


def table(separator=",", above="", header=HEADER, as_cell="\n".join):
    cells = ["s1", SOUP["title"], as_cell(LEEKS), as_cell(SOUP["instructions"]), "my pics/Süppe"]
    quoted = [f'"{cell}"' for cell in cells]
    return f"{above}{separator.join(header)}\r\n{separator.join(quoted)}\r\n"


@pytest.mark.parametrize(
    "name, text",
    [
        ("r.jsonl", json.dumps(SOUP | {"images": ["my pics/süppe.jpg"]}) + "\n\n"),
        ("r.JSONL", "\ufeff\r\n" + json.dumps(SOUP | {"Photo": "süppe.png"}).replace("ti", "TI")),
        ("r.json", json.dumps([SOUP | {"image": "my pics\\süppe.jpg"}], indent=1)),
        ("r.json", json.dumps({"name": "Book", "recipes": [SOUP | {"file_name": "süppe"}]})),
        ("r.json", json.dumps({"@graph": [{"@type": "WebSite", "name": "A kitchen"}, SCHEMA_ORG]})),
        ("r.json", json.dumps([{"@type": "Organization", "name": "A kitchen"}, SCHEMA_ORG])),
        ("r.csv", table()),
        ("r.csv", table(";", "\ufeffMy recipes, 2026\r\n;;;;\r\n") + ";;;;\r\n\r\n"),
        ("r.tsv", table("\t", header=("ID", " Name ", "Ingredient List", "Preparation", "Photo"))),
        ("r.csv", table(header=("", "Title", "Ingredients", "Steps", "Image_Name"), as_cell=repr)),
    ],
    ids=lambda value: value[:20],
)
def test_every_way_of_saving_a_recipe_reads_the_same(tmp_path, name, text):
    picture = photo(tmp_path / "my pics/süppe.jpg")
    write(tmp_path / name, text)
    (recipe,) = data.read_recipes(tmp_path)
    assert recipe == data.Recipe(recipe.id, "Söup, $5", LEEKS, ["Chop.", "Boil."], [picture])


def random_rows(rng):
    pieces = ["leek", "Jalapeño", "दाल", "大根", "½", "cook's", '2"', "a,b", "x;y", "\\", "&", "<"]

    def texts():
        return [" ".join(["a", *rng.choices(pieces, k=3)]) for _ in range(rng.randint(2, 4))]

    return [
        {"id": f"k{number}", "title": texts()[0], "ingredients": texts(), "steps": texts()}
        for number in range(rng.randint(1, 5))
    ]


@pytest.mark.parametrize("seed", range(8))
def test_a_random_collection_reads_back_from_every_form(tmp_path, seed):
    rng = random.Random(seed)
    rows = random_rows(rng)
    keyed = {row["id"]: {name: row[name] for name in row if name != "id"} for row in rows}
    paths = [
        write_rows(tmp_path / "a.jsonl", rows),
        write(tmp_path / "b.json", json.dumps(rows, ensure_ascii=False)),
        write(tmp_path / "c.json", json.dumps(keyed)),
        tmp_path / "d.jsonl.gz",
    ]
    paths[-1].write_bytes(gzip.compress(paths[0].read_bytes()))
    cell_writers = [
        repr,
        json.dumps,
        "\n".join,
        lambda x: str(np.array(x)),
        lambda x: repr(tuple(x)),
    ]
    for number, as_cell in enumerate(cell_writers):
        paths.append(tmp_path / f"{number}.csv")
        with paths[-1].open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, delimiter=rng.choice(",;\t|"))
            writer.writerow(rows[0])
            for row in rows:
                lists = [as_cell(row["ingredients"]), as_cell(row["steps"])]
                writer.writerow([row["id"], row["title"], *lists])
    for path in paths:
        assert data.read_recipes(path) == [data.Recipe(**row) for row in rows], path.name


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("r.jsonl", json.dumps(SOUP) + '\n{"title": oops}', "record 2: not valid JSON"),
        ("r.jsonl", json.dumps(SOUP) + "\n7\n", "record 2: expected an object"),
        ("r.jsonl", json.dumps(SOUP) + json.dumps(SOUP | {"title": "Pie"}), "record 2: the id"),
        ("r.jsonl", json.dumps(SOUP | {"split": "holdout"}), "record 1: the split is 'holdout'"),
        ("r.jsonl", json.dumps(SOUP | {"title": "x" * 100_001}), "record 1: a recipe may hold"),
        ("r.jsonl", '{"title": "' + "x" * 11_000_000, "record 1: not valid JSON"),
        ("r.jsonl", '{"title": ' + "9" * 5000 + "}", "record 1: not valid JSON"),
        ("r.json", "[" * 100_000 + "]" * 100_000, "record 1: .*nested too deeply"),
        ("r.json", json.dumps([SOUP])[:-1], "record 2: not valid JSON"),
        ("r.json", "[]", "found no recipe"),
        ("r.csv", "title;ingredients\nsoup;['leek' ... 'salt']\n", "row 2: a list in this record"),
        ("r.csv", "title;ingredients\nsoup;['leek', 'sa\n", "row 2: a list in this record"),
        ("r.csv", "a,b\n1,2\n", "found no header"),
        ("r.csv", "title,ingredients\nsoup,leek,salt\n", "line 2: more cells"),
        ("r.csv", 'title,ingredients\nsoup,"leek\npie,egg\n', "unexpected end"),
        ("r.csv", "title,ingredients,Title\na,b,c\n", "two columns"),
        ("r.csv", "x" * 1_000_002, "line 1"),
        ("r.parquet", "PAR1\0", "is a Parquet file"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_recipe_files_are_refused_by_file_and_record(tmp_path, name, text, message):
    with refused(match=f"{name}.*{message}"):
        data.read_recipes(write(tmp_path / name, text))


def test_check_names_what_it_leaves_unread_and_shows_the_first_recipe(tmp_path, run):
    row = {
        "RecipeName": "Fry",
        "all_ingredients": "2 Turnips - diced,Salt",
        "n_steps": 1,
        "Zub": "x",
    }
    write_rows(tmp_path / "recipes.jsonl", [row])
    write(tmp_path / "train.py", "")
    write(tmp_path / "more.csv", "")
    first = run(data, "check", tmp_path)["the first recipe, as the model reads it"]
    assert (first["title"], first["ingredient names"]) == ("Fry", ["turnips", "salt"])
    for expected in ("the fields Zub, n_steps", "more.csv", "No recipe has any steps"):
        assert expected in run.notes


def test_a_folder_for_each_split_or_for_each_recipe(tmp_path):
    for split in ("train", "test"):
        write_rows(tmp_path / f"a/{split}/metadata.jsonl", [{"file_name": "0.png", "title": split}])
        photo(tmp_path / f"a/{split}/0.png")
    found = {recipe.split: recipe.photos for recipe in data.read_recipes(tmp_path / "a")}
    assert found == {split: [tmp_path / f"a/{split}/0.png"] for split in ("train", "test")}
    write_rows(tmp_path / "b/soup/recipe.json", [SOUP | {"image": "https://example.org/x.jpg"}])
    picture = photo(tmp_path / "b/soup/images/original.webp")
    assert data.read_recipes(tmp_path / "b")[0].photos == [picture]


def test_recipe1m_is_read_as_its_benchmark(tmp_path, capsys):
    def recipe(name, steps=1):
        ingredients = [{"text": "6 oz penne"}, {"text": "(serves 4)"}]
        text = {"ingredients": ingredients, "instructions": [{"text": "Boil."}] * steps}
        return {"id": name, "title": "Penne", "partition": "val", **text}

    folder = tmp_path / "recipe1M_layers"
    recipes = [recipe("no photo"), recipe("b"), recipe("long", steps=20), recipe("copy")]
    write(folder / "layer1.json", json.dumps(recipes))
    images = [{"id": name, "images": [{"id": "ef3dc0de11.jpg"}]} for name in ("b", "long", "copy")]
    write(folder / "layer2+.json", json.dumps(images))
    write(folder / "layer2.json", "[]")
    names = [{"text": "Whole - wheat penne"}, {"text": "serves"}]
    write_rows(
        folder / "det_ingrs.json", [{"id": "b", "valid": [True, False], "ingredients": names}]
    )
    write(folder / "remove1M.txt", "copy\n")
    picture = photo(tmp_path / "val/e/f/3/d/ef3dc0de11.jpg")
    (found,) = data.read_recipes(folder)
    assert (found.id, found.split, found.photos) == ("b", "val", [picture])
    assert found.names == ["whole wheat penne"]
    assert re.search("0 / 1 / 0 .* 238,407 / 51,118 / 51,303", capsys.readouterr().err)


def test_the_split_goes_by_content_and_is_eight_to_one_to_one(tmp_path):
    def split_of_title(rows):
        splits = data.own_splits(data.read_recipes(write_rows(tmp_path / "r.jsonl", rows)))
        return {recipe.title: recipe.split for recipe in itertools.chain(*splits.values())}

    titles = [f"dish {number}" for number in range(2000)]
    with_ids = split_of_title([{"id": n, "title": x, "image": "a"} for n, x in enumerate(titles)])
    without = split_of_title([{"title": title, "image": "./a"} for title in titles[::-3]])
    assert without.items() <= with_ids.items()
    shares = [list(with_ids.values()).count(split) / 2000 for split in ("train", "val", "test")]
    assert shares == pytest.approx([0.8, 0.1, 0.1], abs=0.02)


def test_validation_is_lent_by_training_in_any_order():
    recipes = [data.Recipe(str(n), f"dish {n}", split="train") for n in range(20)]
    splits = data.by_split(recipes)
    assert (len(splits["train"]), len(splits["val"])) == (18, 2)
    assert data.by_split(recipes[::-1])["val"] == splits["val"][::-1]


def test_faults_are_counted_named_and_kept_out_of_training(tmp_path, run, capsys):
    for name, colour in {"a": "red", "copy": "red", "b": "blue", "c": "green"}.items():
        photo(tmp_path / f"{name}.png", colour)
    cut = photo(tmp_path / "cut.jpg", size=(400, 300))
    cut.write_bytes(cut.read_bytes()[:900])
    rows = "0,leak,copy,train\n1,held,a,test\n2,cut,cut,train\n3,gone,x,val\n"
    write(tmp_path / "r.csv", f"id,title,image,split\n{rows}4,fine,b,train\n5,fine,c,train")
    faults = {row["fault"]: row["count"] for row in run(data, "check", tmp_path)["faults"]}
    kinds = ("missing photo", "leak across splits", "unreadable photo", "duplicate recipe")
    assert faults == dict.fromkeys(kinds, 1)
    sound, _ = data.audit(data.read_recipes(tmp_path))
    assert [recipe.id for recipe in sound] == ["1", "4"]
    with refused(match="4 of 6 records"):
        data.read_pairs(tmp_path)
    assert "cut.jpg: unreadable" in capsys.readouterr().err


# ------------------------------------ data.py: parallel text ------------------------------------


@pytest.mark.parametrize(
    "inside",
    ["", "data", "data/task1", "data/task1/tok", "data/task1/raw", "data/task1/image_splits"],
)
def test_multi30k_reads_from_any_of_its_folders(tmp_path, inside):
    task = tmp_path / "data/task1"
    for language, line in {"en": "A Dog.", "de": "Ein Hund."}.items():
        write(task / f"tok/train.lc.norm.tok.{language}", line.lower().replace(".", " .\n"))
        write(task / f"raw/train.{language}.gz", "").write_bytes(gzip.compress(line.encode()))
    write(task / "image_splits/train.txt", "COCO_1.jpg#77\n")
    splits = data.read_parallel(tmp_path / inside, "en", "de")
    assert (splits["train"].source, splits["train"].target) == (["a dog ."], ["ein hund ."])
    picture = photo(tmp_path / "photos/deep/coco_1.PNG")
    assert data.find_photos(splits, tmp_path / "photos") == {"train": [picture]}
    assert data.usual_casing(tmp_path / inside, "en", "de") == {"hund": "Hund"}


def test_fairseqs_and_hugging_faces_layouts_give_the_same_sentences(tmp_path, run):
    pair = {"en": "A wheelbarrow & hay.", "de": "Eine Schubkarre."}
    for split in ("train", "valid", "test.2016", "test.coco"):
        write(tmp_path / f"fairseq/{split}.en", "a wheel@@ barrow &amp; hay .\n")
        write(tmp_path / f"fairseq/{split}.de", "eine schub@@ karre .\n")
        write_rows(tmp_path / f"rows/{split}.jsonl", [{"translation": pair}])
        write(tmp_path / f"table/{split}.csv", f"DE;EN\n{pair['de']};{pair['en']}\n")
    for layout in ("fairseq", "rows", "table"):
        splits = data.read_parallel(tmp_path / layout, "en", "de")
        assert list(splits) == ["train", "val", "test.2016", "test.coco"]
        for text in splits.values():
            assert text.source + text.target == ["a wheelbarrow &amp; hay .", "eine schubkarre ."]
    write(tmp_path / "fairseq/extra.en", "")
    first = run(data, "check", tmp_path / "fairseq")["the first pair, as the model reads it"]
    assert first["en, restored"] == "a wheelbarrow & hay."
    assert "extra.en" in run.notes


@pytest.mark.parametrize(
    "extra, message",
    [
        ({"train.images": "1.jpg\n2.jpg\n3.jpg\n"}, "train.en has 2.*train.images has 3"),
        ({"val.en": "a", "dev.en": "b"}, "dev.en and val.en are both"),
        ({"test.en": "a\nb\n", "test.de": "\n\n"}, "line 1: the translation is blank"),
        ({"train.en": "a\n" + '"' * 4999}, "line 2: over 250 words"),
    ],
)
def test_doubtful_parallel_text_is_refused(tmp_path, extra, message):
    for name, text in ({"train.en": "a\nb\n\n\n", "train.de": "x\ny"} | extra).items():
        write(tmp_path / name, text)
    with refused(match=message):
        data.read_parallel(tmp_path, "en", "de")


def test_sentences_in_another_layout_get_advice_about_sentences(tmp_path):
    write(tmp_path / "deu.txt", "Sit down.\tSetz dich.\n")
    with refused(match="only deu.txt. It needs a folder of train.en"):
        data.check(tmp_path)


def test_numbered_photos_may_count_from_zero(tmp_path):
    write(tmp_path / "train.en", "a\nb\n")
    splits = data.read_parallel(tmp_path, "en", "en")
    with refused(match="holds no photo"):
        data.find_photos(splits, photo(tmp_path / "p/z.png").parent)
    paths = [photo(tmp_path / f"p/train/{number}.png") for number in (0, 1)]
    assert data.find_photos(splits, tmp_path / "p") == {"train": paths}
    photo(tmp_path / "p/train/2.png")
    with refused(match="both 0.png and 2.png"):
        data.find_photos(splits, tmp_path / "p")


# ------------------------------------------ evaluate.py ------------------------------------------


@pytest.mark.parametrize("count", [1, 7, 2100])
def test_ranks_equal_brute_force(count):
    V = torch.randn(count, 8, dtype=torch.float64)
    R = V + 0.2 * torch.randn_like(V)
    cosines = F.normalize(V) @ F.normalize(R).T
    for found, matrix in zip(evaluate.ranks(V, R), (cosines, cosines.T)):
        is_true_match = matrix.argsort(1, descending=True) == torch.arange(count)[:, None]
        assert np.array_equal(found, is_true_match.nonzero()[:, 1] + 1)


def test_recall_by_hand_and_collapse_scores_no_better_than_chance(capsys):
    R = np.array([[1.0, 0], [0, 1], [-1, 0]])
    there, back, chance = evaluate.retrieval_scores([[1.0, 0.1], [1, 0.5], [-1, 0]], R)
    found = [there["R@1"], there["MedR"], back["R@1"], chance["R@1"]]
    assert found == pytest.approx([200 / 3, 1, 100, 100 / 3])
    collapsed, _, chance = evaluate.retrieval_scores(np.ones((3000, 5)), np.ones((3000, 5)))
    assert (collapsed["R@10"], collapsed["MedR"]) == (0, 1000)
    assert (chance["R@10"], chance["MedR"]) == (1, 500.5)
    assert "collapsed" in capsys.readouterr().err
    with refused(match="NaN"):
        evaluate.retrieval_scores(R * math.nan, R)


def test_frechet_distance_equals_the_textbook_form():
    a = torch.randn(200, 12).double().numpy()
    b = (torch.randn(150, 12) @ torch.randn(12, 12) + 1).double().numpy()
    assert evaluate.frechet_distance(a, b) == pytest.approx(peers.scipy_frechet(a, b))
    assert evaluate.frechet_distance(a[:5], a[:5] + 2) == pytest.approx(4 * 12)  # few samples


def test_fid_leaves_out_our_own_sheet(tmp_path, tiny_clip, run):
    for colour in ("red", "blue", "green"):
        photo(tmp_path / f"real/{colour}.png", colour)
        photo(tmp_path / f"converted/test/{colour}.png", colour)
    photo(tmp_path / "converted/sheet.png")
    write(tmp_path / "converted/settings.json", "{}")
    result = run(evaluate, "fid", tmp_path / "real", tmp_path / "converted", "--model", tiny_clip)
    assert (result["images"], result["FID"]) == ([3, 3], pytest.approx(0, abs=1e-3))


def test_naming_among_ten_and_layout_by_hand():
    cosines = np.tile(np.arange(12.0), (3, 1))
    # The best title always wins, the second unless the best is among its 9 of 11 rivals.
    assert evaluate.named(cosines, [11, 10, 0]) == pytest.approx(100 * (1 + 2 / 11 + 0) / 3)
    assert evaluate.named(np.ones((3, 12)), [0, 1, 2]) == 0
    shapes = [Image.new("RGB", (16, 16), (level,) * 3) for level in (0, 100, 200)]
    swaps = [Image.new("RGB", (16, 16), (level,) * 3) for level in (20, 120, 140)]
    assert evaluate.layout_kept(swaps, shapes) == pytest.approx(200 / 3)


def test_bleu_by_hand_and_without_spaces(tmp_path, run):
    outputs = write(tmp_path / "h", "a b c d e\n\n")
    result = run(evaluate, "bleu", outputs, write(tmp_path / "r", "a b c d f\ng\n"))
    precisions = 4 / 5 * 3 / 4 * 2 / 3 * 1 / 2
    assert result["BLEU"] == pytest.approx(100 * math.exp(1 - 6 / 5) * precisions**0.25)
    assert "tok:none" in result["signature"]
    for line, tokeniser in {
        "黒い馬が公園で走っている。": "char",
        "两只狗在雪地里玩。": "zh",
    }.items():
        score, signature = evaluate.corpus_bleu([line], [line])
        assert score == pytest.approx(100)
        assert f"tok:{tokeniser}" in signature


@pytest.mark.parametrize(
    "name, content",
    [
        ("captions.txt", 'image,caption\na.jpg,"A dog, wet."\n\nb.jpg,"A ""big"" cat."\n'),
        ("c.csv", 'Ours\nCaption;;File name\nA dog, wet.;;a.jpg\nA "big" cat.;;b.jpg\n'),
        ("c.csv", 'image_name| comment\na.jpg| A dog, wet.\nb.jpg| A "big" cat.\n'),
        ("c.json", '[{"image": "a.jpg", "text": "A dog, wet."}, {"image": "x.jpg", "text": []},'
                   ' {"image": "b.jpg", "caption": ["A \\"big\\" cat."]}]'),
    ],
)  # fmt: skip
def test_captions_in_a_table(tmp_path, name, content):
    text = data.read_captions(write(tmp_path / name, content), None, "en")
    assert text.source == ["A dog, wet.", 'A "big" cat.']
    assert text.image_names == ["a.jpg", "b.jpg"]


def test_a_photos_name_is_never_scored_as_part_of_its_caption(tmp_path):
    with refused(match="add a header"):
        data.read_captions(write(tmp_path / "c.txt", "a.jpg,A dog.\nb.jpg,A cat.\n"), None, "en")
    lines = ["A poster with a large picture, text, and a frame.", "A screen shows cat.jpg"]
    assert (
        data.read_captions(write(tmp_path / "c.txt", "\n".join(lines)), None, "en").source == lines
    )


def test_captions_from_a_pipe_lose_no_line():
    lines = [f"Dog {number}." for number in range(2000)]
    reader, writer = os.pipe()
    with open(writer, "w") as pipe:
        pipe.write("\n".join(lines))
    with open(reader):
        assert data.read_captions(Path(f"/dev/fd/{reader}"), None, "en").source == lines


def test_clipscore_equals_the_models_own_logits(tiny_clip, few_scenes, run, tmp_path):
    assert evaluate.clip_score([[1, 0], [1, 0]], [[3, 4], [-1, 0]]) == pytest.approx([1.5, 0])
    folder = Path(few_scenes["data"])
    captions = files.read_lines(folder / "train.en")
    names = files.read_lines(folder / "train.images")
    model = transformers.CLIPModel.from_pretrained(tiny_clip).requires_grad_(False)
    inputs = transformers.CLIPProcessor.from_pretrained(tiny_clip)(
        text=[f"A photo depicts {caption}" for caption in captions],
        images=[Image.open(Path(few_scenes["images"], name)) for name in names],
        padding=True,
        return_tensors="pt",
    )
    cosines = model(**inputs).logits_per_image.diagonal() / model.logit_scale.exp()
    assert cosines.max() > 0
    expected = pytest.approx(250 * cosines.clamp_min(0).mean().item(), abs=1e-3 if ON_CPU else 0.05)
    flickr_style = tmp_path / "captions.token.txt"
    files.write_lines(flickr_style, [f"{x}#0\t{caption}" for x, caption in zip(names, captions)])
    for file in (folder / "train.en", flickr_style):
        result = run(evaluate, "clipscore", file, few_scenes["images"], "--model", tiny_clip)
        assert (result["CLIPScore"], result["pairs"]) == (expected, 64)


# ------------------------------------------- rdegan.py -------------------------------------------

TINY = replace(
    rdegan.DEMO,
    limit=340,
    width=16,
    word_width=8,
    channels=8,
    epochs=2,
    map_epochs=2,
    batch=20,
    drawn=10,
    augment=True,
)
LOSSES = ("class", "alignment", "triplet", "generation", "disentangle", "reconstruction", "pixel")


@pytest.fixture
def tiny_quick(tiny_clip, tiny_resnet):
    """Every addition of `quick`, over tiny frozen models."""
    additions = {name: getattr(rdegan.QUICK, name) for name in vars(rdegan.Additions())}
    frozen = {"photo_encoder": tiny_clip, "text_encoder": tiny_clip, "backbone": tiny_resnet}
    return replace(TINY, **additions | frozen, fields=rdegan.FIELDS)


def test_eq_1_by_hand():
    logits = rdegan.Logits(torch.zeros(2, 4), torch.zeros(2, 3))
    present = torch.tensor([[1.0, 1, 0], [1, 0, 0]])
    loss = rdegan.class_loss(logits, rdegan.Targets(torch.tensor([0, 2]), present))
    assert loss.item() == pytest.approx(math.log(4) + 2 * math.log(2))
    background = rdegan.Targets(torch.tensor([0, 0]), 0 * present)
    assert rdegan.class_loss(logits, background).item() == pytest.approx(3 * math.log(2))


def test_eq_2_by_hand():
    critic = torch.nn.Linear(2, 1)
    critic.weight.data = torch.tensor([[3.0, 4]])
    sides = (torch.ones(3, 2), torch.zeros(3, 2))
    assert rdegan.alignment_loss(critic, *sides).item() == pytest.approx(7)
    assert rdegan.gradient_penalty(critic, *sides).item() == pytest.approx((5 - 1) ** 2)


def test_eq_3_by_hand():
    V = torch.tensor([[1.0, 0], [0, 1]])
    R = torch.tensor([[1.0, 0], [2, 0]])
    # d = [[0, 0], [1, 1]]: the photos give α and α; the recipes give 0 and 1 + α.
    assert rdegan.triplet_loss(rdegan.cosine_distance(V, R), 0.3).item() == pytest.approx(1.9 / 2)
    assert rdegan.euclidean_distance(V, R)[1, 0].item() == pytest.approx(2**0.5)
    d = torch.rand(9, 9)
    nearly_hard = rdegan.triplet_loss(d, 0.3, rdegan.soft_minimum(1e-4))
    assert nearly_hard.item() == pytest.approx(rdegan.triplet_loss(d, 0.3).item(), abs=1e-3)


def test_eq_4_adds_its_two_expectations():
    real = torch.tensor([0.5])
    generated = [torch.tensor([-1.0]), torch.tensor([3.0, 3.0])]
    assert rdegan.generation_loss(rdegan.lsgan, generated) == 4 + 4
    assert rdegan.discriminator_loss(rdegan.lsgan, real, generated) == 0.25 + 1 + 9
    three_to_one = torch.tensor([math.log(3)])
    assert rdegan.cgan(three_to_one, as_real=True).item() == pytest.approx(-math.log(3 / 4))
    assert rdegan.cgan(three_to_one, as_real=False).item() == pytest.approx(-math.log(1 / 4))


def test_l_vector_and_adain_by_hand():
    assert rdegan.vector_loss(rdegan.Logits(torch.tensor([[99.0, 0]]), None)) == 0.25
    assert rdegan.vector_loss(rdegan.Logits(torch.ones(1, 5), None)) == 0
    styled = rdegan.adain(torch.randn(2, 3, 8, 8), torch.full((2, 3), 2), torch.full((2, 3), 5))
    assert torch.allclose(styled.mean((2, 3)), torch.tensor(5.0))
    assert torch.allclose(styled.std((2, 3), correction=0), torch.tensor(2.0), atol=1e-3)


def dish_model(cfg, count=24):
    recipes = data.read_recipes(demos.folder("dishes"), count)
    labels = rdegan.derive_labels(rdegan.Reader(cfg), recipes)
    model = rdegan.Model(cfg, labels, rdegan.Sizes(8, 8, count)).to(devices.DEVICE)
    for weight in model.parameters():  # a layer that starts at zero would hide those before it
        weight.data += 0.05 * torch.randn_like(weight)
    inputs = rdegan.Inputs(cfg, labels, encoders.Frozen({}))
    return model, rdegan.Pairs(inputs, recipes, training=True)


@pytest.mark.parametrize("stage", [1, 2])
def test_the_papers_losses_equal_its_equations_written_for_two_photos(tiny_resnet, stage, float32):
    sizes = {"width": 16, "word_width": 8, "channels": 8, "size": 48}
    model, pairs = dish_model(replace(rdegan.PAPER, cnn=tiny_resnet, **sizes))
    batch = pairs.batch(torch.arange(2))
    terms = rdegan.all_losses(model.eval(), batch, stage).terms

    networks = model.stages[stage - 1]
    G = networks.generator
    E_m = model.photo_encoder
    E_s = networks.shape_encoder
    i1 = batch.pixels  # both orders at once: each photo is photo 1, with the other as photo 2
    i2 = i1.flip(0)
    l1 = batch.targets
    l2 = rdegan.Targets(*(target.flip(0) for target in l1))
    V1 = model.embed(E_m(i1))
    V2 = model.embed(E_m(i2))
    R1 = model.embed(model.recipe_encoder(batch.recipes))

    def L_class(image, labels):
        return rdegan.class_loss(model.classify(model.embed(E_m(image))), labels)

    def fooling(image):
        scores = networks.discriminator(image, F.one_hot(l1.title_class, model.classes).float())
        return -scores.sigmoid().log().mean() if stage == 1 else (scores - 1).square().mean()

    eq_4 = fooling(G(V1, E_s(i1))) + fooling(G(R1, E_s(i1)))
    eq_5 = L_class(G(V1, E_s(i1)), l1) + L_class(G(V1, E_s(i2)), l1) + L_class(G(V2, E_s(i1)), l2)
    eq_6 = (E_s(i1) - E_s(G(V2, E_s(i1)))).abs().mean()
    eq_6 += (E_m(i1) - E_m(G(V1, E_s(i2)))).abs().mean()
    expected = {"generation": eq_4, "disentangle": eq_5, "reconstruction": eq_6}
    total = 0.02 * eq_4 + 0.005 * eq_5 + 0.5 * eq_6
    if stage == 1:
        L_vector = rdegan.vector_loss(model.classify(model.embed(E_s(i1))))
        expected["disentangle"] = eq_5 + L_vector
        expected["triplet"] = rdegan.triplet_loss(1 - F.cosine_similarity(V1[:, None], R1, 2), 0.3)
        total += 0.005 * L_vector + expected["triplet"]
        total += 0.02 * terms["class"].loss + 0.01 * terms["alignment"].loss
    for name, value in expected.items():
        assert terms[name].loss.item() == pytest.approx(value.item(), rel=1e-5, abs=1e-5), name
    assert rdegan.total_loss(terms).item() == pytest.approx(total.item(), rel=1e-5)


def test_the_food_stage_swaps_shapes_and_leaves_the_surroundings(tiny_quick, float32):
    model, pairs = dish_model(replace(tiny_quick, shape_noise=0))
    rdegan.prepare_food_stage(model, pairs)
    stage = model.stages[1]
    calls = []
    stage.generator.register_forward_hook(lambda _, inputs, output: calls.append((*inputs, output)))
    batch = pairs.batch(torch.arange(2))
    terms = rdegan.all_losses(model, batch, 2).terms
    ((meaning, S, shape_photos, food, images),) = calls
    assert torch.equal(meaning[:2], meaning[2:])
    assert torch.equal(S[2:], S[:2].flip(0))
    assert torch.equal(shape_photos, torch.cat([batch.pixels, batch.pixels.flip(0)]))
    outside = (food == 0).expand_as(images)
    assert 0.1 < outside.float().mean() < 0.9
    assert torch.equal(images[outside], shape_photos[outside])

    swapped = images[2:]
    found = stage.to_meaning(rdegan.food_texture(stage.backbone(swapped), food[2:]))
    eq_6 = F.l1_loss(found, model.photo_encoder(batch.photos))
    eq_6 += F.l1_loss(stage.shape_encoder(swapped), stage.shape_encoder(batch.pixels.flip(0)))
    assert terms["reconstruction"].loss.item() == pytest.approx(eq_6.item(), rel=1e-4)
    assert set(terms) >= {"generation", "disentangle", "reconstruction"}


def test_food_is_what_differs_in_the_middle_of_photos():
    patches = 0.1 * torch.randn(6, 5, 5, 8) + torch.eye(8)[1]
    patches[:, 1:4, 1:4, 0] -= 1
    for sign in (1, -1):
        food = rdegan.foodness_of(sign * patches.flatten(1, 2))[:, 0]
        assert food[:, 1:4, 1:4].min() == 1
        assert food[:, 0].max() == -1


def test_the_lstms_read_each_sequence_to_its_own_end():
    lstm = torch.nn.LSTM(3, 2, bidirectional=True)
    sequences = [torch.randn(length, 3) for length in (4, 1, 7, 4)]
    one_by_one = [lstm(sequence)[1][0].flatten() for sequence in sequences]
    assert torch.allclose(rdegan.last_state(lstm, sequences), torch.stack(one_by_one), atol=1e-6)


MEANING = "photo_encoder recipe_encoder shared"
DRAWING = "shape_encoder generator"


def networks_moved(model, batch, stage):
    before = checkpoints.snapshot(model.train(stage == 1))
    rdegan.training_step(model, batch, stage, rdegan.make_optimisers(model, stage))
    watched = dict(model.named_parameters()) if stage == 1 else model.state_dict()
    moved = [name for name, value in watched.items() if not torch.equal(value, before[name])]
    return {name.removeprefix(f"stages.{stage - 1}.").split(".")[0] for name in moved}


@pytest.mark.parametrize(
    "loss, first, second",
    [
        ("class", f"{MEANING} classifier", ""),
        ("alignment", "photo_encoder recipe_encoder critic", ""),
        ("triplet", MEANING, ""),
        ("generation", f"{MEANING} {DRAWING} discriminator", f"{DRAWING} discriminator"),
        ("disentangle", f"photo_encoder shared classifier {DRAWING}", DRAWING),
        ("reconstruction", f"photo_encoder shared {DRAWING}", DRAWING),
        ("pixel", f"{MEANING} {DRAWING}", DRAWING),
    ],
)
def test_each_loss_moves_exactly_its_own_weights(loss, first, second):
    cfg = replace(TINY)
    vars(cfg).update({f"w_{name}": 1.0 if name == loss else 0.0 for name in LOSSES})
    model, pairs = dish_model(cfg)
    assert networks_moved(model, pairs.batch(torch.arange(8)), 1) == set(first.split())
    if second:
        assert networks_moved(model, pairs.batch(torch.arange(8)), 2) == set(second.split())


def test_a_students_loss_and_network_are_trained(monkeypatch):
    def add_mine(losses, model, meanings, targets):
        losses.terms["mine"] = rdegan.Term(0.1, model.mine(meanings.R.detach()).square().mean())

    monkeypatch.setattr(rdegan, "add_retrieval_losses", add_mine)
    model, pairs = dish_model(TINY)
    model.mine = torch.nn.Linear(16, 1).to(devices.DEVICE)
    assert "mine" in networks_moved(model, pairs.batch(torch.arange(8)), 1)


def test_marking_down_hubs_is_what_its_docstring_says():
    model, _ = dish_model(replace(TINY, hubs=0.7))
    known_V, known_R = F.normalize(model.known.normal_(), dim=2)
    V, R = F.normalize(torch.randn(2, 5, 16, device=devices.DEVICE), dim=2)
    hub_V = 0.7 * (V @ known_R.T).sort().values[:, -16:].mean(1)
    hub_R = 0.7 * (R @ known_V.T).sort().values[:, -16:].mean(1)
    photos = F.normalize(rdegan.searchable(model, V, of_photos=True))
    recipes = F.normalize(rdegan.searchable(model, R, of_photos=False))
    assert torch.allclose(3 * photos @ recipes.T, V @ R.T - hub_V[:, None] - hub_R, atol=1e-5)


def test_a_meaning_is_drawn_as_its_blend_with_the_nearest_photos():
    model, _ = dish_model(replace(TINY, neighbours=2))
    axes = torch.eye(16, device=devices.DEVICE)
    meaning = 4 * axes[:1]
    assert torch.equal(rdegan.typical(model, meaning), meaning)  # 24 photos are too few
    model.known = (-axes[0]).repeat(2, 2000, 1)
    model.known[0, 7] = 3 * axes[0] + 4 * axes[1]
    model.known[0, 9] = 3 * axes[0] + 4 * axes[2]
    blend = (4 + 0.6 + 0.6) * axes[0] + 0.8 * axes[1] + 0.8 * axes[2]
    assert torch.allclose(rdegan.typical(model, meaning)[0], 4 * blend / blend.norm(), atol=1e-5)

    drawn_from = []
    model.stages[1].generator.register_forward_pre_hook(lambda _, x: drawn_from.append(x[0]))
    shape = Image.new("RGB", (32, 32))
    trained = rdegan.RDEGAN(model, None, None)
    trained.draw(meaning, [shape])
    trained.between_shapes(meaning, shape, shape, steps=1)
    assert [x[0, 1].item() for x in drawn_from] == pytest.approx([3.2 / 28.32**0.5] * 2, abs=0.01)


def test_only_stage_2_has_its_learning_rate_raised():
    model, _ = dish_model(replace(TINY, gan_lr=0.001, map_lr_factor=5))
    for stage, expected in {1: 0.001, 2: 0.005}.items():
        rates = [x.param_groups[-1]["lr"] for x in rdegan.make_optimisers(model, stage)]
        assert rates == pytest.approx([expected] * 2)


def test_biased_dishes_tie_the_table_to_the_recipe_in_training_alone():
    shares = {}
    for split, recipes in data.by_split(data.read_recipes(demos.folder("dishes-biased"))).items():
        found = [dishes.dish_of(path) for path in data.photos_of(recipes)]
        assert len(found) == len(recipes)
        tables = [Counter(x.table for x in found if x.sauce == sauce) for sauce in dishes.FOODS]
        shares[split] = sum(max(counts.values()) for counts in tables) / len(found)
    assert shares["train"] > 0.85 > 0.5 > max(shares["val"], shares["test"])


def test_labels_are_frequent_bigrams_without_fillers():
    titles = ["Apple Pie with Cream", "Warm apple pie with ice", "Leek soup"]
    recipes = [data.Recipe(title=title, ingredients=["2 eggs", title]) for title in titles]
    labels = rdegan.derive_labels(rdegan.Reader(TINY), recipes)
    assert (labels.titles, labels.ingredients) == ({"apple pie": 1}, {"eggs": 1})


def test_batch_statistics_catch_up_with_the_weights():
    model, pairs = dish_model(rdegan.DEMO, count=64)
    for _ in range(4):
        rdegan.renew_batch_statistics(model, pairs, [torch.arange(64)] * 6)
    linear, norm = model.photo_encoder[-2:]
    linear.bias.data += 3 * norm.running_var.sqrt()  # as a step of Adam can
    rdegan.renew_batch_statistics(model, pairs, [torch.arange(64)] * 6)
    assert model.photo_encoder.eval()(pairs.photos[:].float()).mean(0).abs().max() < 0.1


def test_the_demo_dishes_are_learnt_and_overlap_is_named(tmp_path, capsys):
    drawing_off = {f"w_{name}": 0 for name in LOSSES[3:]}
    there, back, _ = rdegan.train("demo", out=tmp_path, **drawing_off)["retrieval"]
    assert min(there["R@1"], back["R@1"]) > 90
    trained = rdegan.load(tmp_path)
    recipes = data.read_recipes(demos.folder("dishes"), 320)[270:]  # 30 of val, 20 of train
    hits = [trained.search(text=recipe.title)[0]["id"] == recipe.id for recipe in recipes]
    assert sum(hits) > 30
    paths = [recipe.photos[0] for recipe in recipes]
    together = trained.nearest(trained.embed_photos(paths), of_photos=True)
    one_by_one = [trained.search(photo=Image.open(path))[0]["id"] for path in paths]
    assert [found[0]["id"] for found in together] == one_by_one

    rows = [{"title": x.title, "image": str(x.photos[0]), "split": "train"} for x in recipes]
    only_train = write_rows(tmp_path / "only-train.jsonl", rows)
    assert [trained.test(only_train, split)["pairs"] for split in ("train", "val")] == [45, 5]
    assert trained.test(only_train, "all")["also in train"] == 20
    assert "20 of 50 in all were trained on" in capsys.readouterr().err
    trained.search(text="qqq")
    assert "No word of 'qqq'" in capsys.readouterr().err
    for query in ({"text": " "}, {"recipe": write(tmp_path / "empty.txt", "\n")}):
        with refused(match="blank|empty"):
            trained.search(**query)


@pytest.mark.parametrize("frozen", [False, True])
def test_rdegan_resumes_moves_and_serves(tmp_path, tiny_quick, tiny_clip, frozen, run):
    dishes = shutil.copytree(demos.folder("dishes"), tmp_path / "my dishes")
    whole = tmp_path / "whole"
    cfg = replace(tiny_quick if frozen else TINY, data=dishes)
    if frozen:
        cfg = replace(cfg, fid_model=tiny_clip, judge=save_clip(tmp_path / "judge", seed=4))
    results = rdegan.train(cfg, out=whole)
    assert len(results.get("swaps", [])) == (4 if frozen else 0)
    stops = [(rdegan, "training_step", 4), (torch, "save", 1), (rdegan, "all_losses", 8)]
    for stop in [*stops, (rdegan.RDEGAN, "save_collection", 1)]:
        with interrupted(*stop):
            rdegan.train(cfg, out=tmp_path / "broken")
    assert_same_weights(whole / "weights.safetensors", tmp_path / "broken/weights.safetensors")
    from_vectors = run(evaluate, "retrieval", whole / "photos.npy", whole / "recipes.npy")
    assert from_vectors["retrieval"] == results["retrieval"]
    assert len(list(whole.glob("samples/*.png"))) == 4

    query = shutil.copy(data.read_recipes(dishes, 1)[0].photos[0], tmp_path / "query.png")
    shutil.rmtree(dishes)
    moved = whole.rename(tmp_path / "moved")
    search = functools.partial(run, rdegan, "search", "--run", moved)
    hits = search("--photo", query, "--top", 340, "--out", tmp_path / "hits.png")["nearest"]
    score_of = {hit["id"]: hit["score"] for hit in hits}
    expected = np.load(moved / "recipes.npy") @ np.load(moved / "photos.npy")[0]
    found = [score_of[name] for name in files.read_lines(moved / "ids.txt")]
    assert found == pytest.approx(expected, abs=0.02)
    assert Image.open(tmp_path / "hits.png").width > 600
    mine = write(tmp_path / "mine.csv", "title,photo\nMine,query\nNo photo,\n")
    assert [hit["title"] for hit in search("--text", "pea", "--data", mine)["nearest"]] == ["Mine"]

    note = write(tmp_path / "r.txt", "Soup\n\n2 cups pea stew\n\nBoil.\n")
    assert data.read_recipe(note).steps == ["Boil."]
    command = ["generate", "--run", moved, "--recipe", note, "--shape", query]
    command += ["--out", tmp_path / "new.png"]
    assert Image.open(run(rdegan, *command)["image"]).size == (32, 32)
    with pytest.raises(SystemExit, match="already exists"):
        run(rdegan, *command)


def test_a_run_knows_its_encoders_and_another_can_start_from_it(
    tmp_path, tiny_quick, monkeypatch, run
):
    monkeypatch.chdir(tmp_path)
    save_clip(tmp_path / "clip", seed=5)
    cfg = replace(tiny_quick, photo_encoder="clip", text_encoder="clip", epochs=1, map_epochs=0)
    first = rdegan.train(cfg, out="first")
    second = rdegan.train(tiny_quick, init_from="first", epochs=0, map_epochs=1, out="second")
    assert second["retrieval"] == first["retrieval"]
    assert [row["stage"] for row in second["generation"]] == [1, 1, 2, 2]
    compared = run(evaluate, "compare", "first", "second")["seeds"]
    assert [row["R@1 photo to recipe"] for row in compared] == [first["retrieval"][0]["R@1"]] * 2

    monkeypatch.chdir(tmp_path / "first")
    assert rdegan.load("../second").search(text="pea")
    save_clip(tmp_path / "clip", seed=6)
    with refused(match="not the one that this run was trained with"):
        rdegan.load(".").search(text="pea")


def test_a_small_collection_gets_enough_steps(tmp_path, monkeypatch):
    counts = []
    monkeypatch.setattr(rdegan, "train_epoch", lambda *args: counts.append(len(args[2])) or {})
    model, pairs = dish_model(replace(TINY, limit=0, epochs=1, map_epochs=1, least_steps=10))
    rdegan.fit(model, pairs, pairs, tmp_path)
    assert counts == [2, 12]


# -------------------------------------------- mnmt.py --------------------------------------------

SMALL = replace(mnmt.PAPER, layers=2, width=16, feed_forward=24, heads=2)
SOURCE = torch.tensor([[5, 6, 7, 4, 2], [8, 4, 2, 0, 0]])
TARGET = torch.tensor([[4, 9, 2, 0], [6, 6, 5, 2]])


def test_the_papers_size_and_schedule():
    weights = mnmt.Model(mnmt.PAPER, 10_000).parameters()
    assert round(sum(weight.numel() for weight in weights), -5) == 2_600_000
    rates = [mnmt.learning_rate(mnmt.PAPER, update, 0) for update in (1000, 2000, 8000)]
    assert rates == pytest.approx([2.5e-3, 5e-3, 2.5e-3], rel=1e-4)
    rates = [mnmt.learning_rate(mnmt.QUICK, 999, done) for done in (0.4, 0.7)]
    assert rates == pytest.approx([7e-3, 3.5e-3])
    linear = replace(mnmt.PAPER, decay="linear")
    rates = [mnmt.learning_rate(linear, update, 0.05) for update in (5600, 8020)]
    assert rates == pytest.approx([2.5e-3, 0])


def test_the_transformer_equals_marian():
    model = mnmt.Model(SMALL, 10).eval()
    words_before = F.pad(TARGET[:, :-1], (1, 0), value=mnmt.START)
    theirs = peers.marian(model)(SOURCE, SOURCE != 0, words_before).logits
    assert torch.allclose(model(SOURCE, TARGET) @ model.embedding.weight.T, theirs, atol=1e-4)


def test_eqs_2_to_5_equal_torchs_attention_and_are_shut_without_a_photo():
    model = mnmt.Model(SMALL, 10, patch_width=6).eval()
    patches = torch.randn(1, 7, 6)
    without_photo, H_text = model.encode_text(SOURCE).split(1)
    H_img = patches @ model.W.weight.T
    projected = (model.query(H_text), model.key(H_img), model.value(H_img))
    H_attn = model.mix(F.scaled_dot_product_attention(*projected))
    gate = torch.sigmoid(model.U(H_text) + model.V(H_attn))
    H = model.encode(SOURCE, [mnmt.PhotoGroup(torch.tensor([1]), patches)])
    assert torch.allclose(H[1:], torch.lerp(H_text, H_attn, gate), atol=1e-5)
    assert torch.equal(H[:1], without_photo)


def test_a_students_term_is_trained(monkeypatch, float32):
    model = mnmt.Model(replace(SMALL, dropout=0), 10)
    mnmt.backward(model, SOURCE, TARGET)
    before = model.embedding.weight.grad.clone()
    usual = mnmt.training_loss
    monkeypatch.setattr(
        mnmt, "training_loss", lambda *args: 2 * usual(*args) + model.embedding.weight.sum()
    )
    mnmt.backward(model, SOURCE, TARGET)
    assert torch.allclose(model.embedding.weight.grad, 2 * before + 1, atol=1e-5)


def test_r_drop_costs_only_where_the_passes_differ(float32):
    def loss(**changes):
        torch.manual_seed(0)
        return mnmt.training_loss(mnmt.Model(replace(SMALL, **changes), 10), SOURCE, TARGET).item()

    assert loss(dropout=0, r_drop=5) == pytest.approx(loss(dropout=0))
    assert loss(r_drop=5) > loss(r_drop=1) + 0.1


def test_muon_equals_torchs():
    starts = [torch.randn(shape) for shape in ((8, 16), (8, 16), (16, 4))]
    ours = [torch.nn.Parameter(start.clone()) for start in starts]
    theirs = [torch.nn.Parameter(start.clone()) for start in starts]
    reference = torch.optim.Muon(theirs, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    optimisers = {"ours": mnmt.Muon(ours, 0.1), "theirs": reference}
    for _ in range(3):
        for mine, other in zip(ours, theirs):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        mnmt.update_weights(torch.nn.Module(), optimisers, lr=0.1)
    for mine, other, start in zip(ours, theirs, starts):
        assert (mine - other).norm() < 0.03 * (other - start).norm()


@pytest.mark.parametrize("seed", range(4))
def test_a_wide_beam_equals_exhaustive_search_without_a_cache(seed):
    torch.manual_seed(seed)
    model = mnmt.Model(SMALL, 6).eval()
    source = torch.tensor([[mnmt.END]])
    scored = []
    for length in range(12):  # two words, and at most 2 × 1 + 10 tokens
        sentences = list(itertools.product((4, 5), repeat=length))
        targets = torch.tensor([[*words, mnmt.END] for words in sentences])
        logits = model(source.expand(len(targets), -1), targets) @ model.embedding.weight.T
        log_p = logits.log_softmax(2).gather(2, targets[..., None]).sum((1, 2))
        scored += zip((log_p / (length + 1) ** 1.3).tolist(), sentences)
    _, best = max(scored)
    assert mnmt.beam_search(model, source, [], beam=4096, length_penalty=1.3) == [list(best)]


def test_patience_stops_training_and_the_last_epochs_are_averaged(
    tmp_path, few_scenes, monkeypatch
):
    losses = iter([5, 3, 4, 3.5, 3, 1, 1, 1])
    epochs = []

    def scripted_loss(model, corpus):
        epochs.append(model.embedding.weight.detach().clone())
        return next(losses)

    monkeypatch.setattr(mnmt, "validation_loss", scripted_loss)
    mnmt.train("demo", data=few_scenes["data"], out=tmp_path, epochs=8, patience=3, average=2)
    assert len(epochs) == 5
    assert not torch.allclose(epochs[3], epochs[4])
    assert torch.allclose(mnmt.load(tmp_path).model.embedding.weight, (epochs[3] + epochs[4]) / 2)
    assert mnmt.should_stop(replace(SMALL, updates=9), [{"val loss": 1, "updates": 9}])


@pytest.fixture(scope="session")
def demo_translator(tmp_path_factory):
    out = tmp_path_factory.mktemp("translator")
    mnmt.train(out=out)
    return mnmt.load(out)


def test_picture_only_words_need_the_picture(demo_translator):
    probe = runs.read_results(demo_translator.folder)["on the sentences with photos"][1]
    assert probe["right"] > 95
    assert probe["right, shuffled"] < 40
    assert 0 < probe["mean gate"] < 1
    blind = demo_translator.test(demos.folder("scenes"))
    assert blind["scores"][1]["right"] < 40
    assert blind["system"] == "multimodal, but given no photos"


def test_a_translation_does_not_depend_on_its_batch(demo_translator):
    folder = demos.folder("scenes")
    sentences = files.read_lines(folder / "val.en")[:12]
    found = [folder / f"images/val{line}.png" for line in range(12)]
    found[::3] = [None] * 4
    one_by_one = list(map(demo_translator.translate, sentences, found))
    assert demo_translator.translate(sentences, found) == one_by_one


def test_lines_as_people_type_them(demo_translator, capsys):
    lines = ["A red circle. A blue square.", "两只狗在雪地里玩。", "🐕", "A red 🐕 circle.", "47"]
    expected = ["Ein roter Kreis. Ein blauer Würfel.", *lines[1:3], "Ein roter Kreis.", "47"]
    assert demo_translator.translate(lines) == expected
    notes = capsys.readouterr().err
    assert "line 2: cannot be read" in notes
    assert "line 4: the model does not know 🐕" in notes
    assert demo_translator.translate('"' * 4999) == '"' * 4999
    with refused(match="over 1000 subwords"):
        demo_translator.translate("e" * 4999)
    assert len(repr(demo_translator)) < 200


def test_unseen_names_and_numbers_come_through(tmp_path, capsys, monkeypatch):
    rng = random.Random(0)
    verbs = {"sees": "sieht", "calls": "ruft", "paints": "malt"}
    for split, count in {"train": 900, "val": 4}.items():
        pairs = []
        for _ in range(count):
            verb = rng.choice(list(verbs))
            name = "".join(rng.choices("bcdfgkpz", k=5))
            number = rng.randrange(10, 20)
            choices = [("a dog", "einen Hund"), (name, name), (f"{number} dogs", f"{number} Hunde")]
            english, german = rng.choice(choices)
            pairs.append((f"A man {verb} {english}.", f"Ein Mann {verbs[verb]} {german}."))
        for language, lines in zip(("en", "de"), zip(*pairs)):
            files.write_lines(tmp_path / f"text/{split}.{language}", lines)
    mnmt.train("demo", data=tmp_path / "text", copying=True, epochs=10, out=tmp_path / "run")
    lines = ["A man calls Łukasz O'Neil.", "Þóra paints 4,731 dogs.", "A man sees a dog."]
    expected = ["Ein Mann ruft Łukasz O'Neil.", "Þóra malt 4,731 Hunde."]
    capsys.readouterr()
    found = mnmt.load(tmp_path / "run").translate(lines)
    assert found == [*expected, "Ein Mann sieht einen Hund."]
    assert not capsys.readouterr().err

    monkeypatch.setattr(mnmt.Translator, "decode", lambda *args: ["ein mann malt hunde ."])
    assert (
        mnmt.load(tmp_path / "run").translate("A man paints 88 dogs.") == "Ein Mann malt 88 Hunde."
    )
    assert "line 1: check the place of 88" in capsys.readouterr().err
    too_little = data.read_parallel(tmp_path / "text", "en", "de")["val"]
    assert mnmt.with_placeholders(too_little, []) == (too_little, [])


def test_translate_gives_a_line_for_each_line_and_photo(demo_translator, tmp_path, run):
    picture = Image.new("RGB", (32, 32))
    picture.paste(scenes.draw_object("green", "circle", 0, 0))
    picture.save(tmp_path / "g.png")
    text = write(tmp_path / "text", "A coloured circle.\r\n\nA  GREEN circle.")
    flags = ["--input", text, "--images", write(tmp_path / "list", "g\n\ng.png\n"), "--beam", 2]
    found = run(mnmt, "translate", "--run", demo_translator.folder, *flags)
    assert found == ["Ein grüner Kreis.", "", "Ein grüner Kreis."]
    assert demo_translator.translate("A coloured circle.", picture) == found[0]


def test_translate_answers_before_its_input_ends(demo_translator):
    command = [sys.executable, ROOT / "mnmt.py", "translate", "--run", demo_translator.folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(b"A red circle.\n")
        process.stdin.flush()
        assert process.stdout.readline() == b"Ein roter Kreis.\n"
    assert process.returncode == 0


def test_a_translator_can_start_from_another(demo_translator, few_scenes, tmp_path):
    results = mnmt.train(
        "demo", **few_scenes, init_from=demo_translator.folder, epochs=1, out=tmp_path
    )
    assert results["scores"][0]["BLEU"] > 90
    assert results["scores"][0]["also in train"] == 6  # the scenes' captions repeat


def test_mnmt_resumes_to_the_same_weights(tmp_path, few_scenes, tiny_clip):
    changes = {"epochs": 4, "both_ways": 0.5, "r_drop": 1, "batch_tokens": 256, "mask": "colours"}
    cfg = replace(mnmt.DEMO, **few_scenes, encoder=tiny_clip, **changes)
    mnmt.train(cfg, out=tmp_path / "whole")
    for stop in [(mnmt, "backward", 9), (torch, "save", 1), (mnmt, "beam_search", 1)]:
        with interrupted(*stop):
            mnmt.train(cfg, out=tmp_path / "broken")
    assert mnmt.train(cfg, out=tmp_path / "broken")["scores"][0]["hidden"] > 0
    assert_same_weights(*tmp_path.glob("*/weights.safetensors"))


def test_the_experiment_compares_the_same_sentences_and_reuses_runs(
    tmp_path, few_scenes, tiny_clip, run, monkeypatch
):
    for split, line in itertools.product(("train", "val", "test"), (1, 2, 4)):
        photo(tmp_path / f"drawn/{split}/{line}.png")
    write(tmp_path / "drawn/settings.json", "{}")
    out = tmp_path / "out"
    command = "experiment --preset demo --epochs 2 --seeds 2".split()
    command += ["--data", few_scenes["data"], "--clip", tiny_clip, "--out", out]
    command += ["--images", f"original={few_scenes['images']}", f"drawn={tmp_path / 'drawn'}"]
    result = run(mnmt, *command)
    names = [row["run"] for row in result["seeds"]]
    assert names == "text-1 text-2 original-1 original-2 drawn-1 drawn-2".split()
    assert [row["p"] is None for row in result["BLEU"]] == [True] * 2 + [False] * 4
    assert len(result["CLIPScore"]) == 2
    assert runs.read_results(out / "original-1")["scores"][1]["with a photo"] == 3
    monkeypatch.delattr(mnmt, "fit")
    assert run(mnmt, *command) == result
    compared = run(evaluate, "compare", *(out / name for name in names))
    assert [row["mean"] for row in compared["BLEU"]] == [row["mean"] for row in result["BLEU"]]


# -------------------------------------- diffusion_images.py --------------------------------------

ROUNDING = 1 if ON_CPU else 8  # levels of 255


@pytest.fixture(scope="session")
def diffusion(tmp_path_factory, few_scenes):
    out = tmp_path_factory.mktemp("diffusion")
    cfg = diffusion_images.Training(
        **few_scenes, out=out, width=16, vae_epochs=2, epochs=2, batch=32, whiten=True
    )
    diffusion_images.train(cfg)
    return cfg


@pytest.fixture
def drawing(diffusion, few_scenes, tmp_path):
    changes = {"model": diffusion.out, "splits": ["val"], "steps": 4, "out": tmp_path / "out"}
    return replace(diffusion_images.PAPER, **few_scenes, **changes)


def pixels_in(folder):
    paths = sorted(Path(folder, "val").glob("[0-9]*.png"))
    return np.stack([Image.open(path) for path in paths]).astype(int)


def test_eq_6(diffusion):
    tokenizer = diffusion_images.learn_tokenizer(["a red circle"])
    model = diffusion_images.LatentDiffusion(diffusion, tokenizer)
    z, noise = torch.randn(2, 3, 4, 8, 8)
    t = torch.tensor([0, 500, 999])
    assert torch.allclose(model.add_noise(z, noise, t), model.scheduler.add_noise(z, noise, t))

    def off_by_a_half(z_t, t, caption):
        signal = model.signal[t][:, None, None, None]
        true_noise = (z_t - signal.sqrt() * z) / (1 - signal).sqrt()
        return diffusers.models.unets.unet_2d.UNet2DOutput(true_noise + 0.5)

    model.unet.forward = off_by_a_half
    loss = model.diffusion_loss(z, torch.zeros(3, 2, dtype=torch.long))
    assert loss.item() == pytest.approx(0.25, abs=1e-3)


@torch.no_grad()
def test_whitening_evens_out_the_latents_and_changes_no_picture(diffusion):
    vae = diffusion_images.LatentDiffusion(diffusion, diffusion_images.learn_tokenizer(["a"])).vae
    images = torch.randn(16, 3, 32, 32)
    before = vae.encode(images).latent_dist.mean
    decoded = vae.decode(before).sample
    diffusion_images.whiten_latents(vae, before)
    after = vae.encode(images).latent_dist.sample()
    assert torch.allclose(vae.decode(after).sample, decoded, atol=5e-3)
    samples = after.movedim(1, 0).flatten(1)
    assert samples.mean(1).abs().max() < 1e-3
    assert torch.allclose(samples.cov(), torch.eye(4), atol=0.3)


def test_diffusion_training_resumes_to_the_same_weights(diffusion, tmp_path):
    for method in ("autoencoder_loss", "diffusion_loss"):
        with interrupted(diffusion_images.LatentDiffusion, method, 4):
            diffusion_images.train(diffusion, out=tmp_path)
    diffusion_images.train(diffusion, out=tmp_path)
    saved = list(tmp_path.glob("*/*.safetensors"))
    assert len(saved) == 3
    for path in saved:
        assert_same_weights(path, diffusion.out / path.relative_to(tmp_path))


def like_stable_diffusion(small):
    """Stable Diffusion 1.5's layout of blocks, with few channels and random weights."""
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=[8, 8, 16, 16],
        norm_num_groups=4,
        cross_attention_dim=16,
        attention_head_dim=8,
    )
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[8, 8, 8, 8],
        layers_per_block=2,
        norm_num_groups=4,
    )
    return diffusers.StableDiffusionPipeline(**small.components | {"unet": unet, "vae": vae})


@pytest.mark.parametrize("converting", [False, True])
@pytest.mark.parametrize(
    "scheduler, guidance",
    [("PNDM", 7.5), ("PNDM", 1), ("DPMSolverMultistep", 3), ("EulerAncestralDiscrete", 7.5)],
)
def test_the_written_out_loop_equals_diffusers_pipelines(
    diffusion, converting, scheduler, guidance
):
    networks = like_stable_diffusion(diffusion_images.load(diffusion.out).networks)
    kind = getattr(diffusers, f"{scheduler}Scheduler")
    networks.scheduler = kind.from_config(networks.scheduler.config)
    cfg = replace(diffusion_images.PAPER, steps=5, guidance=guidance)
    model = diffusion_images.Diffusion(networks.to(devices.DEVICE), cfg)
    original = Image.open(demos.folder("scenes") / "images/val1.png").resize((64, 64))
    seed = diffusion_images.image_seed(cfg, diffusion_images.Job("the text", "", None), 0)
    options = {"num_inference_steps": 5, "guidance_scale": guidance}
    options["generator"] = torch.Generator().manual_seed(seed)
    if converting:
        ours = model.convert(original, "a red circle")
        pipeline = diffusers.StableDiffusionImg2ImgPipeline(**networks.components)
        theirs = pipeline("a red circle", original, strength=0.8, **options)
    else:
        ours = model.generate("a red circle")
        theirs = networks("a red circle", **options)
    assert np.abs(np.asarray(ours, int) - np.asarray(theirs.images[0])).max() <= ROUNDING


def test_an_image_does_not_depend_on_batch_restarts_or_processes(drawing, tmp_path, capsys):
    diffusion_images.convert(drawing)
    assert "At the first batch's rate" in capsys.readouterr().err
    with interrupted(files, "writing", 4):
        diffusion_images.convert(drawing, out=tmp_path / "broken")
    diffusion_images.convert(drawing, out=tmp_path / "broken")
    assert np.array_equal(pixels_in(drawing.out), pixels_in(tmp_path / "broken"))
    flags = ["--data", drawing.data, "--images", drawing.images, "--model", drawing.model]
    flags += "--steps 4 --batch 1 --splits val --out shards".split()
    two_processes(tmp_path, "diffusion_images", "convert", *flags)
    assert np.abs(pixels_in(drawing.out) - pixels_in(tmp_path / "shards")).max() <= ROUNDING
    with refused(match="guidance was 7.5, now 3"):
        diffusion_images.convert(drawing, guidance=3)
    with refused(match="converting changed"):
        diffusion_images.generate(drawing)
    with refused(match="among the original photos"):
        diffusion_images.convert(drawing, out=drawing.images)
    with refused(match="no step runs"):
        replace(drawing, steps=1)


@pytest.mark.parametrize("part", ["unet", "text_encoder"])
def test_a_pipeline_without_its_weights_is_refused(diffusion, tmp_path, part):
    folder = shutil.copytree(diffusion.out, tmp_path / "model")
    safetensors.torch.save_file({"other": torch.zeros(1)}, *folder.glob(f"{part}/*.safetensors"))
    with refused(match="lacks weights"):
        diffusion_images.load(folder)


def test_one_photo_and_one_sentence(diffusion, tmp_path, run):
    original = photo(tmp_path / "red.png")
    flags = ["--model", diffusion.out, "--steps", 4, "--text", "a red circle"]
    run(diffusion_images, "convert", *flags, "--photo", original, "--out", tmp_path / "one.png")
    from_python = diffusion_images.load(diffusion.out, steps=4).convert(original, "a red circle")
    assert np.array_equal(Image.open(tmp_path / "one.png"), from_python)
    sheet = ["--photo", original, "--strengths", 0.3, 0.9, "--out", tmp_path / "sheet.png"]
    assert Image.open(run(diffusion_images, "convert", *flags, *sheet)["image"]).width > 900
    with pytest.raises(SystemExit, match="already exists"):
        run(diffusion_images, "generate", *flags, "--out", original)


def test_a_pipeline_with_a_safety_checker_in_half_precision(drawing, tiny_clip, tmp_path):
    config = transformers.CLIPConfig.from_pretrained(tiny_clip)
    checker = diffusers.pipelines.stable_diffusion.StableDiffusionSafetyChecker(config)
    checker.concept_embeds_weights.data.fill_(-2)  # objects to everything
    parts = diffusers.StableDiffusionPipeline.from_pretrained(drawing.model).components
    parts["safety_checker"] = checker
    parts["feature_extractor"] = transformers.CLIPImageProcessor.from_pretrained(tiny_clip)
    diffusers.StableDiffusionPipeline(**parts).save_pretrained(tmp_path / "strict")
    cfg = replace(drawing, model=tmp_path / "strict", half=True, solver="multistep")
    half = devices.fast_dtype() if ON_CPU else torch.float16
    assert diffusion_images.load_networks(cfg).unet.dtype == half
    with refused(match="6 of 6"):
        diffusion_images.convert(cfg)
    assert not list(Path(cfg.out).glob("*/*.png"))


def test_black_and_nan_images_are_retried_then_listed(drawing, monkeypatch):
    def seed_of(line, attempt):
        job = diffusion_images.Job(f"val/{line}", "", None)
        return diffusion_images.image_seed(drawing, job, attempt)

    spoilt = {seed_of(1, attempt): math.nan for attempt in range(4)} | {seed_of(2, 0): -1}
    usual = diffusion_images.generate_images

    def spoiling(networks, cfg, sentences, seeds):
        images = usual(networks, cfg, sentences, seeds)
        for image, seed in zip(images, seeds):
            if seed.initial_seed() in spoilt:
                image.fill_(spoilt[seed.initial_seed()])
        return images

    monkeypatch.setattr(diffusion_images, "generate_images", spoiling)
    assert diffusion_images.generate(drawing)["images"] == 5
    assert files.read_lines(Path(drawing.out, "failed.txt")) == ["val/1"]
    assert int(Image.open(Path(drawing.out, "val/2.png")).text["seed"]) == seed_of(2, 1)
    found = data.find_photos(data.read_parallel(drawing.data, "en", "de"), drawing.out)["val"]
    assert [bool(path) for path in found] == [False] + [True] * 5


# ------------------------------- All of them, and the manual -------------------------------


@pytest.mark.parametrize("frozen", [False, True])
def test_rdegan_trains_in_bfloat16_whatever_this_machine_has(monkeypatch, tiny_quick, frozen):
    model, pairs = dish_model(tiny_quick if frozen else TINY)
    rdegan.prepare_food_stage(model, pairs)
    monkeypatch.setattr(devices, "fast_dtype", lambda: torch.bfloat16)
    for stage in (1, 2):
        optimisers = rdegan.make_optimisers(model, stage)
        losses = rdegan.training_step(model, pairs.batch(torch.arange(4)), stage, optimisers)
        assert all(loss.isfinite() for loss in losses.values())


def test_no_training_step_reads_a_value_back_from_the_device(monkeypatch, float32, tiny_quick):
    """That would make a GPU wait. Tensors on the meta device have no values, so a read fails."""
    model, pairs = dish_model(tiny_quick)
    batch = pairs.batch(torch.arange(8))
    targets = rdegan.Targets(*(target.to("meta") for target in batch.targets))
    batch = rdegan.Batch(batch.photos.to("meta"), batch.recipes, targets, batch.pixels.to("meta"))
    monkeypatch.setattr(devices, "to_device", lambda x: x.to("meta"))
    monkeypatch.setattr(torch, "autocast", lambda *args, **options: contextlib.nullcontext())
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: None)  # fused: it has no meta form
    model.to("meta").train()
    losses = []
    for stage in (1, 2):
        optimisers = rdegan.make_optimisers(model, stage)
        losses.append(rdegan.training_step(model, batch, stage, optimisers)["generation"])
    translator = mnmt.Model(replace(SMALL, optimiser="muon"), 10, 6).to("meta")
    optimisers = mnmt.make_optimisers(translator)
    seen = mnmt.PhotoGroup(torch.tensor([1]).to("meta"), torch.zeros(1, 7, 6).to("meta"))
    losses.append(mnmt.backward(translator, SOURCE.to("meta"), TARGET.to("meta"), [seen]))
    optimisers["muon"].step()
    assert all(loss.is_meta for loss in losses)
    with pytest.raises(RuntimeError):
        losses[0].item()


def test_the_benchmarks_baselines_do_the_same_job():
    file = demos.folder("dishes") / "recipes.jsonl"
    ours = [recipe.photos for recipe in data.read_recipes(file)]
    assert [row["images"] for row in plain.read_json(file)] == ours
    V, R = torch.randn(2, 50, 8).numpy()
    assert np.array_equal(plain.ranks(V, R), evaluate.ranks(V, R))


def test_what_conversion_changed_by_hand(tmp_path):
    def picture(name, *objects):
        image = Image.new("RGB", (32, 32))
        for item, corner in zip(objects, scenes.CORNERS):
            image.paste(scenes.draw_object(*item.split(), 0, 0), corner)
        image.save(tmp_path / name)
        return tmp_path / name

    before = picture("a.png", "red circle", "blue square", "red triangle", "green triangle")
    after = picture("b.png", "blue square", "green circle", "yellow triangle")
    found = scenes.changes(["a coloured circle and a blue square ."], [before], [after])
    assert found == {"distractors removed": 50, "clue kept": 0, "named kept": 100}


def test_the_strength_sweep_runs_when_shortened(
    diffusion, few_scenes, tmp_path, monkeypatch, capsys
):
    folder = shutil.copytree(few_scenes["data"], tmp_path / "scenes")
    (folder / "images").symlink_to(few_scenes["images"])
    monkeypatch.setattr(demos, "folder", lambda name: folder)
    monkeypatch.setattr(strength, "STRENGTHS", (0.5,))
    monkeypatch.setattr(strength, "TRANSLATOR", {"epochs": 1, "layers": 1, "beam": 1})
    shutil.copytree(diffusion.out, tmp_path / "diffusion")
    monkeypatch.setattr(diffusion_images, "train", lambda **settings: None)
    monkeypatch.setitem(
        diffusion_images.Config.presets, "demo", replace(diffusion_images.DEMO, steps=2)
    )
    strength.main(tmp_path, seeds=1)
    assert re.search(r"original .*\| 0.0 +\| 100.0 +\| 100.0", capsys.readouterr().out)
    assert Image.open(tmp_path / "strength.png").width > 600


def test_the_gpu_benchmarks_parts_run_when_shrunken(tiny_resnet, tmp_path):
    resnet = gpu.random_resnet(tmp_path, transformers.ResNetConfig.from_pretrained(tiny_resnet))
    sizes = {"width": 16, "word_width": 8, "channels": 8, "size": 16, "limit": 320, "batch": 8}
    cfg = replace(rdegan.PAPER, cnn=resnet, epochs=1, map_epochs=1, drawn=8, **sizes)
    (steps,) = gpu.rdegan_steps(cfg).values()
    assert [row["stage"] for row in steps if row["seconds a step"] > 0] == [1, 2]
    ((scores,),) = gpu.rdegan_on_dishes(cfg, tmp_path / "run").values()
    assert {"seconds", "R@1 photo to recipe", "meaning kept"} <= set(scores)


def test_imports_run_one_way():
    scripts = r"^\s*(?:import|from) (?:\.+ import )?(data|evaluate|rdegan|mnmt|diffusion_images)\b"
    allowed = {"data": set(), "evaluate": {"data"}}
    for path in (ROOT / "support").glob("*.py"):
        assert not re.findall(scripts, path.read_text(encoding="utf-8"), re.MULTILINE), path
    for name in MODULES:
        source = (ROOT / f"{name}.py").read_text(encoding="utf-8")
        imported = set(re.findall(scripts, source, re.MULTILINE))
        assert imported <= allowed.get(name, {"data", "evaluate"}), name


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = {module.__name__: module for module in (data, evaluate, rdegan, mnmt, diffusion_images)}
SHORTER = {
    "rdegan.py train": "--limit 320 --epochs 1 --map-epochs 1 --channels 8",
    "mnmt.py train": "--epochs 1 --layers 1 --beam 1",
    "mnmt.py experiment": "--epochs 1 --layers 1 --beam 1 --seeds 1",
    "diffusion_images.py train": "--width 16 --vae-epochs 1 --epochs 1 --batch 256",
    "diffusion_images.py convert": "--steps 4 --batch 512",
    "diffusion_images.py generate": "--steps 1 --strength 1 --batch 512",
}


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


def test_the_docs_demo_commands_and_the_notebook_run_when_shortened(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES).replace("\\\n", "")
    lines = "".join(re.findall(r"```sh demo\n(.*?)```", manual, re.DOTALL)).splitlines()
    commands = dict.fromkeys(tuple(shlex.split(line, comments=True)) for line in lines)
    assert len(commands) > 8
    for _, script, *args in commands:
        verb = args[0] if args and not args[0].startswith("-") else "train"
        shorter = SHORTER.get(f"{script} {verb}", "").split()
        assert run(MODULES[script.removesuffix(".py")], *args, *shorter)

    shown = []
    names = {"display": shown.append}
    notebook = json.loads((ROOT / "docs/tour.ipynb").read_text(encoding="utf-8"))
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code" and "setup" not in cell["metadata"].get("tags", []):
            exec("".join(cell["source"]), names)
    assert sum(isinstance(item, Image.Image) for item in shown) >= 6
