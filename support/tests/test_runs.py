"""runs.py, checkpoints.py, migrations.py and settings.py"""

import json
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import data
import diffusion_images
import mnmt
import rdegan
from support import checkpoints, demos, files, runs, settings
from support.tests.fixtures import ON_CPU, ROOT, refused, write


@dataclass(frozen=True)
class Before(settings.Settings):
    lr: float = 1
    seed: int = 1


@dataclass(frozen=True)
class After(Before):
    beta2: float = 0.9


@pytest.fixture
def start(tmp_path):
    """Claim a folder as a model file would, and leave some progress in it."""
    script = write(tmp_path / "model.py", "loss = 1")

    def started(cfg, name="run", contents=None, progress=True):
        folder = tmp_path / name
        with runs.claim(folder, runs.as_started(cfg, folder), contents or {}, str(script)):
            if progress:
                write(folder / "metrics.jsonl", "")
        return folder

    started.script = script
    return started


def test_a_folder_serves_one_job(start, tmp_path):
    folder = start(Before(), contents={"recipes": "a"})
    with runs.claim(folder, Before(), {"recipes": "a"}, __file__), refused(match="in use"):
        start(Before(), contents={"recipes": "a"})
    with refused(match="lr was 1, now 2; recipes changed"):
        start(Before(lr=2), contents={"recipes": "b"})
    write(tmp_path / "theirs/config.json", '{"architectures": []}')
    with refused(match="architectures"):
        start(Before(), "theirs")
    with refused(match="other files"):
        start(Before(), ".")


def test_a_start_that_failed_does_not_block_its_folder(start):
    start(Before(), progress=False)
    assert json.loads((start(Before(lr=2)) / "config.json").read_text())["lr"] == 2


def test_a_new_setting_at_its_default_is_the_same_job(start):
    start(Before())
    start(After())
    with refused(match="beta2 was 0.9, now 0.5"):
        start(After(beta2=0.5))
    start(After(), "newer")
    with refused(match="settings that this code lacks: beta2"):
        start(Before(), "newer")


def test_edited_code_is_named_and_is_another_system(start, capsys):
    folders = [start(Before(), "a"), start(Before(seed=2), "b"), start(Before(), "same seed")]
    write(start.script, "loss = 1  # only a comment")
    start(Before(), "a")
    assert not capsys.readouterr().err
    write(start.script, "loss = 2")
    start(Before(), "a")
    assert "model.py has changed" in capsys.readouterr().err
    folders.append(start(Before(seed=3), "edited"))
    assert list(runs.group_by_system(folders).values()) == [folders[:2], folders[2:3], folders[3:]]


def test_stored_results_are_announced_and_need_their_weights(tmp_path, capsys):
    runs.finish(tmp_path, {"BLEU": 1})
    assert runs.earlier_results(tmp_path, needs=[]) == {"BLEU": 1}
    assert "printed again" in capsys.readouterr().err
    with refused(match="weights is gone"):
        runs.earlier_results(tmp_path, needs=[tmp_path / "weights"])


@pytest.mark.parametrize("name", ["config.json", "results.json"])
def test_a_cut_json_file_is_named(start, name):
    folder = start(Before())
    write(folder / name, '{"lr": ')
    with refused(match=f"{name}: is cut short"):
        runs.read_results(start(Before()))


def test_nan_and_a_full_disk_leave_the_last_checkpoint(tmp_path, monkeypatch):
    def full_disk(state, path):
        path.write_bytes(b"half")
        raise RuntimeError("file write failed")

    model = torch.nn.Linear(1, 1)
    good = model.weight.item()
    checkpoint = checkpoints.Checkpoint(tmp_path, 0, model, {})
    checkpoint.log("s", 0, {"loss": 1})
    model.weight.data += 1
    checkpoint.saving.due = 0
    with refused(match="not finite"):
        checkpoint.log("s", 1, {"loss": math.nan})
    monkeypatch.setattr(torch, "save", full_disk)
    with refused(match="disk full"):
        checkpoint.log("s", 1, {"loss": 1})
    resumed = checkpoints.Checkpoint(tmp_path, 0, model, {})
    assert [epoch for epoch, _ in resumed.epochs("s", 3)] == [1, 2]
    assert model.weight.item() == good
    for size in (900, 10, 0):
        os.truncate(tmp_path / "checkpoint.pt", size)
        with refused(match="checkpoint.pt: damaged"):
            checkpoints.Checkpoint(tmp_path, 0, model, {})


def test_foreign_runs_are_refused_and_run_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    torch.save({"history": Trap()}, tmp_path / "checkpoint.pt")
    with refused(match="checkpoint.pt"):
        checkpoints.Checkpoint(tmp_path, 0, torch.nn.Linear(1, 1), {})
    assert not (tmp_path / "sprung").exists()
    checkpoints.save_tensors(tmp_path / "weights.safetensors", {}, "mnmt", format=99)
    with refused(match="format version 99"):
        mnmt.load(tmp_path)
    with refused(match="a run of mnmt, not of rdegan"):
        rdegan.load(ROOT / "fixtures/format-1/mnmt")


def test_a_preset_is_named_and_prints_its_departures(capsys):
    assert rdegan.Config(preset="quick", epochs=3) == replace(rdegan.QUICK, epochs=3)
    assert mnmt.Config.of(None, data=Path("x")) == replace(mnmt.QUICK, data="x")
    for module in (rdegan, mnmt, diffusion_images):
        settings.note_departures(module.PAPER, module.Paper, module.Additions)
    assert capsys.readouterr().err == "Departures from the paper: none\n" * 3
    settings.note_departures(rdegan.Config(width=8, augment=True), rdegan.Paper, rdegan.Additions)
    assert "| width   | 8    | 1024  | augment True |" in capsys.readouterr().err


# Format 1


def pixel_gap(image, path):
    return np.abs(np.asarray(image, int) - np.asarray(Image.open(path))).max()


def test_inputs_have_the_digests_that_format_1_stored(tmp_path):
    path = write(tmp_path / "a.ppm", "P6 1 1 255 abc")
    recipe = data.Recipe("a", "Soup", ["leek"], ["Boil."], [path], "val")
    assert data.recipes_digest([recipe]) == "cc20d91baa4e98fec29ff3ef8b11ff4d"
    job = diffusion_images.Job("val/1", "a dog", path)
    assert diffusion_images.jobs_digest([job]) == "43302a089fb20c5382dff12b730a2564"
    contents = mnmt.contents_of({}, {"val": [path, None]})
    assert contents["photos"] == "ea4a6805765f162c53dde2d6d3e08590"


def test_finished_runs_of_format_1_give_the_same_outputs(format_1):
    stored = ROOT / "fixtures/format-1"
    expected = json.loads((stored / "expected.json").read_text(encoding="utf-8"))
    assert mnmt.load(stored / "mnmt").translate(["A red circle."]) == expected["translation"]
    demo = rdegan.load(stored / "rdegan")
    hits = demo.search(text="tomato stew", top=2)
    assert [hit["id"] for hit in hits] == expected["ids"]
    assert [hit["score"] for hit in hits] == pytest.approx(expected["scores"], abs=2e-3)
    assert pixel_gap(demo.generate("shape.png", text="tomato stew"), "generated.png") <= 2

    quick = rdegan.load("rdegan-quick")
    best, _ = json.loads(Path("hits.json").read_text())
    hit = quick.search(text="tomato stew")[0]
    assert (hit["id"], hit["score"]) == (best["id"], pytest.approx(best["score"], abs=1e-3))
    assert pixel_gap(quick.generate("shape.png", text="tomato stew"), "generated-quick.png") <= 2


def test_the_command_of_a_finished_format_1_run_prints_it_again(format_1, capsys):
    changes = json.loads(Path("losses.json").read_text())["rdegan-quick"]["changes"]
    results = rdegan.train("quick", out="rdegan-quick", **changes)
    assert results == json.loads(Path("rdegan-quick/results.json").read_text())
    assert "keeps the defaults that it was started with" in capsys.readouterr().err
    with refused(match="epochs was 2, now 3"):
        rdegan.train("quick", out="rdegan-quick", **changes | {"epochs": 3})


def test_a_format_1_folder_of_converted_images_is_continued_alike(format_1):
    pinned = Path("converted/val/2.png").rename("pinned.png")
    write(Path("converted/failed.txt"), "")
    images = demos.folder("scenes") / "images"
    diffusion_images.convert(
        data="text", images=images, model="diffusion", splits=["val"], steps=5, out="converted"
    )
    assert pixel_gap(Image.open("converted/val/2.png"), pinned) <= (2 if ON_CPU else 8)


@pytest.mark.skipif(not ON_CPU, reason="a GPU draws other random numbers")
@pytest.mark.parametrize("preset", ["demo", "quick", "paper"])
@pytest.mark.parametrize("module", [rdegan, mnmt], ids=lambda module: module.__name__)
def test_unfinished_runs_of_format_1_resume_to_the_same_losses(format_1, module, preset):
    name = f"{module.__name__}-{preset}"
    recorded = json.loads(Path("losses.json").read_text())[name]
    changes = recorded["changes"] | {"out": f"unfinished/{name}"}
    if module is mnmt:
        changes["data"] = "text"
        changes["images"] = demos.folder("scenes") / "images" if preset == "demo" else ""
    module.train(preset, **changes)
    assert_same_losses(changes["out"], recorded)


def assert_same_losses(run, recorded):
    lines = files.read_lines(Path(run, "metrics.jsonl"))
    assert len(lines) == len(recorded["losses"])
    for line, then in zip(lines, recorded["losses"]):
        then.pop("loss", None)  # the translator logged its training loss without smoothing
        then.pop("val R@1", None)  # near chance, rounding can reorder the ranks
        assert {key: json.loads(line)[key] for key in then} == pytest.approx(
            then, rel=5e-3, abs=2e-3
        )


# Format 2


def test_finished_runs_of_format_2_give_the_same_outputs(format_2):
    translation = mnmt.load("format-2/mnmt-quick").translate("A red circle.")
    assert translation == Path("format-2/translation.txt").read_text()
    image = rdegan.load("format-2/rdegan-quick").generate("shape.png", text="tomato stew")
    assert pixel_gap(image, "format-2/generated.png") <= 2


@pytest.mark.skipif(not ON_CPU, reason="a GPU draws other random numbers")
@pytest.mark.parametrize("module", [rdegan, mnmt], ids=lambda module: module.__name__)
def test_unfinished_runs_of_format_2_resume_to_the_same_losses(format_2, module):
    name = f"{module.__name__}-quick"
    recorded = json.loads(Path("format-2/losses.json").read_text())[name]
    module.train("quick", **recorded["changes"], out=f"format-2/unfinished/{name}")
    assert_same_losses(f"format-2/unfinished/{name}", recorded)
