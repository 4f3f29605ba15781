"""downloads.py, through `data.py download`"""

import csv
import hashlib
import io
import zipfile
from collections import Counter

import pytest
from PIL import Image

import data
from support import downloads
from support.tests.fixtures import refused, serving


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(downloads.time, "sleep", lambda seconds: None)


def kaggle_archive():
    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow(["", "Title", "Ingredients", "Instructions", "Image_Name"])
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zipped:
        for number, colour in enumerate(("red", "green", "blue")):
            writer.writerow([number, f"{colour} pie", ["1 egg"], "Mix.\nBake.", colour])
            with zipped.open(f"Food Images/Food Images/{colour}.jpg", "w") as file:
                Image.new("RGB", (8, 8), colour).save(file, "JPEG")
        zipped.writestr("Food Dataset with Image Name Mapping.csv", table.getvalue())
    return archive.getvalue()


def test_our_split_has_the_readmes_counts():
    counts = Counter(downloads.recipe_splits().values())
    assert counts == {"train": 6888, "val": 1000, "test": 1000}


@pytest.mark.parametrize("resumes", [True, False])
def test_a_broken_download_carries_on_and_gets_our_split(tmp_path, monkeypatch, resumes):
    body = kaggle_archive()
    ranges = []

    def kaggle(path, headers):
        if path == "/api":
            return 302, {"Location": "/storage"}, b""
        ranges.append(headers["Range"])
        if len(ranges) == 1:
            return 200, {"Content-Length": len(body)}, body[:500]
        return (206, {}, body[500:]) if resumes else (200, {}, body)

    ours = {downloads.recipe_id("red"): "test", downloads.recipe_id("blue"): "train"}
    monkeypatch.setattr(downloads, "recipe_splits", lambda: ours)
    with serving(kaggle) as address:
        monkeypatch.setattr(downloads, "KAGGLE", f"{address}/api")
        assert data.download("recipes", tmp_path)["recipes"] == 2
    assert ranges == [None, "bytes=500-"]
    found = {recipe.title: recipe.split for recipe in data.read_pairs(tmp_path)}
    assert found == {"red pie": "test", "blue pie": "train"}


def test_a_refused_download_says_how_to_fetch_by_hand(tmp_path, monkeypatch):
    with serving(lambda path, headers: (403, {}, b"")) as address:
        monkeypatch.setattr(downloads, "FLICKR8K", address)
        with refused(match="by hand, save it as .*flickr8k.zip"):
            data.download("flickr8k", tmp_path)
    (tmp_path / "flickr8k.zip").write_text("<html>Sign in</html>")
    with refused(match="not a sound zip"):
        data.download("flickr8k", tmp_path)
    (tmp_path / "flickr8k.zip").write_bytes(kaggle_archive())
    assert data.download("flickr8k", tmp_path)["photos"] == 3


def test_multi30k_must_pass_its_checksum(tmp_path, monkeypatch):
    count = len(downloads.multi30k_files("val", "en cs"))
    checksum = hashlib.sha256(b"pes .\n" * count).hexdigest()
    monkeypatch.setattr(downloads, "MULTI30K_SPLITS", {"val": ("en cs", checksum)})
    with serving(
        lambda path, headers: (200, {}, b"pes .\n" if "good" in path else b"x")
    ) as address:
        monkeypatch.setattr(downloads, "MULTI30K", f"{address}/good/")
        data.download("multi30k", tmp_path / "a")
        monkeypatch.setattr(downloads, "MULTI30K", f"{address}/bad/")
        with refused(match="checksum"):
            data.download("multi30k", tmp_path / "b")
    assert data.read_parallel(tmp_path / "a", "en", "cs")["val"].target == ["pes ."]
    assert not [path for path in (tmp_path / "b").rglob("*") if path.is_file()]
