"""What all tests share. None needs a GPU or a download; with a GPU, they run on it."""

import contextlib
import functools
import http.server
import itertools
import json
import sys
import tarfile
import threading
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

import diffusion_images
from support import demos, devices, files
from support.console import InputError

ROOT = Path(__file__).parents[2]
ON_CPU = not devices.ON_GPU
refused = functools.partial(pytest.raises, InputError)
TINY_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def photo(path, colour="red", size=(40, 30)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path)
    return path


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def write_rows(path, rows):
    return write(path, "".join(json.dumps(row) + "\n" for row in rows))


@contextlib.contextmanager
def interrupted(owner, name, call):
    """Ctrl-C just before the `call`th call of a function."""
    original = getattr(owner, name)
    calls = itertools.count(1)

    def failing(*args, **kwargs):
        if next(calls) == call:
            raise KeyboardInterrupt
        return original(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, failing)
        yield


@contextlib.contextmanager
def serving(answer):
    """A server on this machine. `answer(path, headers)` gives a status, headers and a body."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            status, headers, body = answer(self.path, self.headers)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CROSSMODAL_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("no_proxy", "127.0.0.1")
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def float32(monkeypatch):
    monkeypatch.setattr(devices, "fast_dtype", lambda: torch.float32)


@pytest.fixture
def run(monkeypatch, capsys):
    """Run a command line in this process. Gives its JSON result, and keeps its notes."""

    def command(module, *args):
        monkeypatch.setattr(sys, "argv", [module.__name__, *map(str, args), "--json"])
        capsys.readouterr()
        module.main()
        printed = capsys.readouterr()
        command.notes = printed.err
        return json.loads(printed.out)

    return command


def save_clip(folder, seed):
    tokenizer = diffusion_images.learn_tokenizer(
        ["a photo depicts a red circle and a blue square"] * 2
    )
    tokenizer.model_max_length = 77
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1}
    config = transformers.CLIPConfig(
        text_config=TINY_TOWER | ids,
        vision_config=TINY_TOWER | {"image_size": 32, "patch_size": 8},
        projection_dim=8,
    )
    torch.manual_seed(seed)
    transformers.CLIPModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    transformers.CLIPImageProcessor(size=32, crop_size=32).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    return save_clip(tmp_path_factory.mktemp("clip"), seed=3)


@pytest.fixture(scope="session")
def tiny_resnet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resnet")
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 16, 16], depths=[1, 1, 1, 1]
    )
    torch.manual_seed(0)
    transformers.ResNetModel(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def few_scenes(tmp_path_factory):
    """The first lines of each split of the demo scenes, as settings."""
    folder = tmp_path_factory.mktemp("scenes")
    whole = demos.folder("scenes")
    for split, count in {"train": 64, "val": 6, "test": 6}.items():
        for ending in ("en", "de", "images"):
            name = f"{split}.{ending}"
            files.write_lines(folder / name, files.read_lines(whole / name)[:count])
    return {"data": str(folder), "images": str(whole / "images")}


@pytest.fixture
def format_1(tmp_path, monkeypatch, float32):
    """The working directory holds runs that release 0.2.0 wrote, and what it made of them."""
    with tarfile.open(ROOT / "fixtures/format-1/runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for file in [*tmp_path.glob("**/config.json"), tmp_path / "converted/settings.json"]:
        record = json.loads(file.read_text())
        for digest in ("recipes", "photos", "contents"):  # of PNG bytes, which vary with Pillow
            record.pop(digest, None)
        file.write_text(json.dumps(record))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def format_2(format_1):
    """And format-2/ holds those of release 0.3.0, on the same text and frozen models."""
    with tarfile.open(ROOT / "fixtures/format-2/runs.tar.xz") as archive:
        archive.extractall(filter="data")
    file = Path("format-2/unfinished/rdegan-quick/config.json")
    record = json.loads(file.read_text())
    del record["contents"]["recipes"]
    file.write_text(json.dumps(record))
