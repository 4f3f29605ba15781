"""cli.py and devices.py: how commands end, and several processes"""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch

import data
import evaluate
import mnmt
import rdegan
from support import devices
from support.tests.fixtures import ROOT, write


@pytest.mark.parametrize(
    "module, args, message",
    [
        (rdegan, "--data nowhere", "nowhere: no such file"),
        (mnmt, "--dropout 1", "--dropout cannot be 1.0"),
        (mnmt, "--lr nan", "--lr cannot be nan"),
        (mnmt, "--beam 1000", "--beam may be at most"),
        (mnmt, "--mask colours --tgt cs", "not for cs"),
        (rdegan, "--seed -1", "--seed cannot be -1"),
        (rdegan, f"--seed {10**30}", "--seed cannot be"),
        (evaluate, "bleu text text --tokenize ja-mecab", "needs a package"),
    ],
)
def test_a_mistake_ends_in_one_line(run, module, args, message, tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "text", "a b").parent)
    with pytest.raises(SystemExit, match=f"^error: [^\n]*{message}[^\n]*$"):
        run(module, *args.split())


def test_no_library_has_the_last_word(tmp_path):
    command = [sys.executable, ROOT / "diffusion_images.py", "generate", "--text", "A dog."]
    command += ["--model", tmp_path, "--out", tmp_path / "dog.png"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].startswith("error: cannot load the model")


def test_ctrl_c_and_lack_of_memory_end_in_one_line(run, monkeypatch, capsys):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(data, "holds_sentences", interrupt)
    with pytest.raises(SystemExit, match="130"):
        run(data, "check", ".")
    assert capsys.readouterr().err == "Interrupted. The same command resumes.\n"
    monkeypatch.setattr(data, "holds_sentences", lambda *args: torch.empty(2**55))
    with pytest.raises(SystemExit, match="^error: out of memory"):
        run(data, "check", ".")


def test_ctrl_c_during_the_imports_is_quiet():
    command = [sys.executable, "-X", "importtime", ROOT / "rdegan.py", "--help"]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    assert any("torch" in line for line in process.stderr)
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.stderr.read()
    assert process.wait() == -signal.SIGINT


def test_reading_and_bleu_need_no_torch_in_any_locale_or_pipe(tmp_path):
    recipes = write(tmp_path / "r.jsonl", '{"title": "麻婆豆腐"}')
    text = write(tmp_path / "text", "a b c d")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    jobs = {"麻婆豆腐": ["data.py", "check", recipes], "100.0": ["evaluate.py", "bleu", text, text]}
    for expected, args in jobs.items():
        command = [sys.executable, "-X", "importtime", *args]
        done = subprocess.run(command, cwd=ROOT, env=ascii_only, capture_output=True)
        assert expected in done.stdout.decode()
        assert b" torch\n" not in done.stderr
        assert b" numpy.lib\n" not in done.stderr
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, *args], cwd=ROOT, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_each_process_makes_its_own_gpu_current(monkeypatch):
    calls = []
    monkeypatch.setattr(devices, "ON_GPU", True)
    monkeypatch.setattr(devices, "DEVICE", torch.device("cuda:1"))
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(
        devices.dist, "init_process_group", lambda name, timeout: calls.append(name)
    )
    monkeypatch.setattr(devices.dist, "destroy_process_group", lambda: None)
    with devices.process_group():
        assert calls == [torch.device("cuda:1"), "nccl"]


SPY = """
import importlib, sys, torch
from support import checkpoints, console, devices

module = importlib.import_module(sys.argv.pop(1))
my_share = devices.my_share
log = checkpoints.Checkpoint.log
shares = []

def spy_on_share(batches):
    shares.append(my_share(batches))
    return shares[-1]

def spy_on_log(self, *args):
    rows = torch.cat([torch.as_tensor(batch) for batch in shares[0]]).tolist()
    torch.save((rows, dict(self.model.named_parameters())), f"rank{console.RANK}.pt")
    log(self, *args)

devices.my_share = spy_on_share
checkpoints.Checkpoint.log = spy_on_log
module.main()
"""


def two_processes(folder, *args):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, *torchrun, write(folder / "spy.py", SPY), *map(str, args), "--json"]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
        "CUDA_VISIBLE_DEVICES": "",
        "CROSSMODAL_CACHE": str(folder / "cache"),
    }
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    "name, flags", [("mnmt", ""), ("rdegan", "--batch 32 --drawn 2 --map-epochs 0")]
)
def test_two_processes_share_the_data_and_reach_the_demos_score(tmp_path, name, flags):
    result = two_processes(tmp_path, name, *flags.split())
    rows, weights = torch.load(tmp_path / "rank0.pt")
    other_rows, other_weights = torch.load(tmp_path / "rank1.pt")
    assert len(set(rows) & set(other_rows)) < len(rows) / 8  # the last batch may wrap around
    assert all(torch.equal(weights[key], other_weights[key]) for key in weights)
    if name == "mnmt":
        assert result["scores"][1]["right"] > 95
    else:
        assert result["retrieval"][0]["R@1"] > 90
