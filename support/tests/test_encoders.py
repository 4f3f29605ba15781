"""encoders.py"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
import transformers
from PIL import Image

from support import encoders
from support.tests.fixtures import ROOT, TINY_TOWER, refused, serving

RED = [Image.new("RGB", (40, 30), "red")]
FROM_THE_HUB = """
import json
from support import encoders
print(json.dumps(encoders.Encoder("us/clip").texts(["a red circle", "a blue square"]).tolist()))
"""


def test_a_hub_model_arrives_whole_in_an_empty_cache(tiny_clip, tmp_path):
    """Like CLIP's, this repository has its weights only as pytorch_model.bin."""
    repository = shutil.copytree(tiny_clip, tmp_path / "repository")
    weights = safetensors.torch.load_file(repository / "model.safetensors")
    torch.save(weights, repository / "pytorch_model.bin")
    (repository / "model.safetensors").unlink()
    asked = []

    def hub(path, headers):
        asked.append(path)
        file = repository / path.rpartition("/")[2]
        commit = {"X-Repo-Commit": "a" * 40}
        if "/resolve/" not in path or not file.is_file():
            return 404, commit | {"X-Error-Code": "EntryNotFound"}, b""
        body = file.read_bytes()
        return 200, commit | {"ETag": hashlib.sha1(body).hexdigest()}, body

    with serving(hub) as address:
        environment = {name: x for name, x in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "empty")}
        command = [sys.executable, "-c", FROM_THE_HUB]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    offline = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert offline.stdout == done.stdout
    assert "Retrying" not in offline.stderr
    found = torch.tensor(json.loads(done.stdout))
    expected = encoders.Encoder(tiny_clip).texts(["a red circle", "a blue square"]).cpu()
    assert torch.allclose(found, expected, atol=1e-2)
    assert found[0] @ found[1] < 0.999
    assert not [path for path in asked if "discussions" in path or "commits" in path]


def test_a_checkpoint_or_tokenizer_that_is_not_there_is_refused(tiny_clip, tmp_path):
    folder = shutil.copytree(tiny_clip, tmp_path / "clip")
    (folder / "tokenizer.json").unlink()
    with refused(match="tokenizer|cannot load"):
        encoders.Encoder(str(folder)).texts(["soup"])
    safetensors.torch.save_file({"other": torch.zeros(1)}, folder / "model.safetensors")
    with refused(match="lacks weights"):
        encoders.Encoder(str(folder))


def test_a_vit_classifier_is_the_same_at_each_load_and_reads_no_text(tmp_path):
    config = transformers.ViTConfig(**TINY_TOWER, image_size=32, patch_size=8)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size=32).save_pretrained(tmp_path)
    first = encoders.Encoder(str(tmp_path))
    second = encoders.Encoder(str(tmp_path))
    assert first.identity("photos") == second.identity("photos")
    assert first.patches(RED).shape == (1, 17, 16)
    with refused(match="reads photos, not texts"):
        first.texts(["soup"])


def test_a_swins_patches_are_as_wide_as_the_model(tmp_path):
    sizes = {"embed_dim": 6, "depths": [1, 1, 1, 1], "num_heads": [1, 1, 1, 1]}
    model = timm.create_model("swin_tiny_patch4_window7_224", **sizes)
    timm.models._hub.save_for_hf(model, str(tmp_path), model_args=sizes, safe_serialization=True)
    assert encoders.Encoder(str(tmp_path)).patches(RED).shape == (1, 49, 48)


@pytest.mark.parametrize("side", ["photos", "texts"])
def test_a_fingerprint_follows_the_weights_but_not_the_precision(tiny_clip, side):
    encoder = encoders.Encoder(tiny_clip, exact=True)
    fingerprint = encoder.fingerprint(side)
    identity = encoder.identity(side)
    encoder.model.bfloat16()
    assert encoder.fingerprint(side) == fingerprint
    assert encoder.identity(side) != identity
    encoder.model.visual_projection.weight.data += 0.1
    assert encoder.fingerprint(side) != fingerprint


def test_a_backbone_must_be_a_cnn(tiny_clip, tiny_resnet):
    assert encoders.FeatureMaps(tiny_resnet).channels == [8, 16, 16, 16]
    with refused(match="not a CNN"):
        encoders.FeatureMaps(str(Path(tiny_clip)))


def test_a_cnn_that_was_saved_in_half_precision_is_trained_in_float32(tiny_resnet, tmp_path):
    transformers.ResNetModel.from_pretrained(tiny_resnet).half().save_pretrained(tmp_path)
    for network in (encoders.resnet(str(tmp_path)), encoders.FeatureMaps(str(tmp_path))):
        assert {weight.dtype for weight in network.parameters()} == {torch.float32}
