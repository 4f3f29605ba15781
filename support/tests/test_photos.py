"""photos.py, cache.py, figures.py and the demo sets' scorers"""

import hashlib
import os
import time

import numpy as np
import pytest
import torch
from PIL import Image

import data
from support import cache, colours, demos, dishes, figures, files, photos, scenes
from support.tests.fixtures import photo, refused


@pytest.fixture
def saved(tmp_path):
    def save_and_read(image, name, **options):
        image.save(tmp_path / name, **options)
        return photos.read(tmp_path / name)

    return save_and_read


def test_photos_as_phones_and_the_web_save_them(saved):
    white = (255, 255, 255)
    assert saved(Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "a.png").getpixel((0, 0)) == white
    assert saved(Image.new("P", (4, 4), 0), "b.gif", transparency=0).getpixel((0, 0)) == white
    grey = Image.fromarray(np.full((4, 4), 0x8000, np.uint16))
    assert saved(grey, "c.png").getpixel((0, 0)) == (128, 128, 128)
    red = saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "d.jpg")
    assert red.getpixel((0, 0)) == pytest.approx((255, 0, 0), abs=2)
    for ramp in (np.float32([[0, 0.5, 1]]), np.int32([[0, 100, 200]])):
        levels = np.asarray(saved(Image.fromarray(ramp), "e.tif"))[0, :, 0]
        assert levels.tolist() == pytest.approx([0, 127, 255], abs=1)
    with refused(match="f.png.*more than"):
        saved(Image.new("1", (15_000, 15_000)), "f.png")


def test_a_photo_is_turned_once_even_beside_a_mistyped_tag(saved):
    orientation = b"\x12\x01\x03\x00\x01\x00\x00\x00\x06\x00\x00\x00"
    text_as_resolution = b"\x1a\x01\x02\x00\x03\x00\x00\x00ab\x00\x00"
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + orientation + text_as_resolution + b"\0\0\0\0"
    upright = saved(Image.new("RGB", (40, 20)), "a.jpg", exif=exif)
    assert upright.size == photos.read(upright).size == (20, 40)


def test_a_giant_is_reduced_strip_by_strip(saved, monkeypatch):
    monkeypatch.setattr(photos, "GIANT", 10_000)
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(301, 99, 3), dtype="u1"))
    assert np.array_equal(saved(image, "a.png"), image.reduce(2))


def test_finding_photos_by_name(tmp_path):
    photo(tmp_path / "a/x.png", "red")
    second = photo(tmp_path / "b/x.png", "blue")
    flickr = photo(tmp_path / "1000268201_693b08cb0e.jpg")
    for name in ("up", "again"):
        (tmp_path / "a" / name).symlink_to(tmp_path)
    find = photos.Finder(tmp_path)
    assert len(photos.under(tmp_path)) == 3
    assert find("B/X.jpg") == find('"b/x.png"') == second
    assert find("1000268201.jpg") == flickr
    assert not find("c/x.png").exists()
    with refused(match="fits both"):
        find("x")


def test_an_unchanged_photo_is_inspected_once(tmp_path, monkeypatch):
    path = photo(tmp_path / "a.png")
    later = time.time() + 60
    monkeypatch.setattr(photos.time, "time", lambda: later)
    before = photos.digests([path])
    with monkeypatch.context() as patch:
        patch.delattr(photos, "inspect_one")
        assert photos.digests([path]) == before
    os.utime(photo(path, "blue"), (0, 0))
    assert photos.digests([path]) == [hashlib.sha256(path.read_bytes()).hexdigest()[:32]]


@pytest.mark.parametrize(
    "name, size, again",
    [("rows.f16", 13, ""), ("keys", 70, ""), ("rows.f16", 5, "b"), ("rows.f16", 0, "ba")]
    + [("keys", 40, "b"), ("shape.json", 1, "ba")],
)
def test_the_cache_follows_content_and_recomputes_what_is_lost(tmp_path, name, size, again):
    computed = []

    def redness(paths):
        computed.extend(path.stem for path in paths)
        return torch.tensor([[photos.read(path).getpixel((0, 0))[0], 1.0] for path in paths])

    def cached(*paths):
        return cache.of_photos(tmp_path.name, paths, redness)[:][:, 0].tolist()

    a = photo(tmp_path / "a.png", (10, 0, 0))
    b = photo(tmp_path / "b.png", (20, 0, 0))
    assert cached(a, b, a) == [10, 20, 10]
    os.truncate(files.cache_folder() / "features" / tmp_path.name / name, size)
    assert cached(photo(tmp_path / "c.png", (30, 0, 0)), b, a) == [30, 20, 10]
    assert "".join(computed) == "abc" + again


def test_titles_stay_text_in_figures(tmp_path):
    cells = [(None, r"$\oops{ for $5"), (Image.new("RGB", (4, 4)), "麻婆豆腐 борщ")]
    figures.sheet([cells], tmp_path / "s.png")
    first_cell = np.asarray(Image.open(tmp_path / "s.png").convert("L"))[:, :130]
    assert first_cell.min() < 100  # the caption was inked


def test_the_dish_scorer_knows_right_from_wrong():
    paths = [recipe.photos[0] for recipe in data.read_recipes(demos.folder("dishes"), 20)]
    meanings = paths[:10]
    shapes = paths[10:]
    true = []
    for meaning, shape in zip(meanings, shapes):
        true.append(
            dishes.draw(dishes.Dish(*dishes.dish_of(meaning)[:4], *dishes.dish_of(shape)[4:]))
        )
    assert dishes.swap_scores(true, meanings, shapes)["both"] == 100
    copied = dishes.swap_scores(list(map(photos.read, shapes)), meanings, shapes)
    assert copied == {"meaning kept": 0, "shape kept": 100, "both": 0}
    unswapped = dishes.swap_scores(list(map(photos.read, meanings)), meanings, shapes)
    assert unswapped["meaning kept"] >= 70
    alike = [dishes.dish_of(a)[4:] == dishes.dish_of(b)[4:] for a, b in zip(meanings, shapes)]
    assert unswapped["shape kept"] == 100 * np.mean(alike)


@pytest.mark.parametrize(
    "name, gone", [("scenes-complete", 100), ("scenes", pytest.approx(50, abs=12))]
)
def test_the_scene_scorer_knows_right_from_wrong(name, gone):
    folder = demos.folder(name)
    text = data.read_parallel(folder, "en", "en")["val"]
    images = [folder / "images" / image for image in text.image_names]
    expected = {"named objects present": 100, "others gone": gone, "both": gone}
    assert scenes.scores(text.source, images) == expected
    assert scenes.scores(text.source, images[::-1])["both"] < 15


def test_the_colour_probe_by_hand():
    assert colours.mask("a red-haired man in grey , reddit", "en") == "a ■-haired man in ■ , reddit"
    sources = ["a ■ dog and a ■ cat", "a red hat and a coloured hat", "a dog"]
    references = [
        "ein schwarzer hund und eine weiße katze",
        "ein roter hut und ein hellblauer hut",
        "ein brauner hund",
    ]
    outputs = {
        "own": ["schwarzer hund , braune katze", "roter hut , blauer hut", ""],
        "other": ["", "roter hut", "braun"],
    }
    row = colours.accuracy(sources, references, outputs, "en", "de")
    found = [row[name] for name in ("hidden", "own", "other", "gain")]
    assert found == pytest.approx([3, 200 / 3, 0, 200 / 3])
