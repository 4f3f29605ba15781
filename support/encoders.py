"""Pretrained models from the hub or a folder, frozen, with their own preprocessing."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
lazy import huggingface_hub
lazy import transformers

from . import cache, devices, files, photos, pixels
from .console import InputError, first_line, listed
from .photos import Photo

Side = Literal["photos", "texts"]
PROBE = "A pinch of Sél"


@functools.cache
def hub_answers(name: str) -> bool:
    """Without a network, the hub's client would retry for minutes before it used its cache."""
    try:
        huggingface_hub.model_info(name, timeout=5)
    except Exception as error:  # its HTTP client's kinds vary between releases
        return isinstance(error, huggingface_hub.errors.HfHubHTTPError)
    return True


def pretrained(loader: Any, name: str, **options: Any) -> Any:
    """`loader.from_pretrained`, for any class of transformers or diffusers."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # a job on the hub, unasked
    options["local_files_only"] = Path(name).is_dir() or not hub_answers(name)
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except MemoryError:
        raise
    except Exception as error:  # the hub, its HTTP client and each class raise their own kinds
        reason = first_line(error)
        raise InputError(
            f"cannot load the model {name} ({reason}); pass a folder that holds it"
        ) from None


def whole_model(loader: Any, name: str, **options: Any) -> Any:
    """A model in which no weight is left at its random start."""
    model, report = pretrained(loader, name, output_loading_info=True, **options)
    missing = [key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")]
    unused = [key for key in missing if key.startswith("pooler.")]
    if unused:  # ViT's and BERT's, which we never read
        model.pooler = None
    if needed := sorted(set(missing) - set(unused)):
        raise InputError(f"the checkpoint {name} lacks weights of its model: {listed(needed, 3)}")
    return model


def folders(names: Mapping[str, str]) -> dict[str, str]:
    """Of the settings that name a model, those that are folders, as found from anywhere."""
    return {key: str(Path(x).resolve()) for key, x in names.items() if x and Path(x).is_dir()}


def still_there(recorded: Mapping[str, str]) -> dict[str, str]:
    """A folder that has moved since is looked for under the name that it was given."""
    return {key: folder for key, folder in recorded.items() if Path(folder).is_dir()}


def weights_digest(model: nn.Module, rounded_to: torch.dtype | None = None) -> str:
    """Tells models apart by a sample of every tensor."""
    samples = []
    for tensor in model.state_dict().values():
        sample = tensor.flatten()[:: tensor.numel() // 64 + 1]
        samples.append(sample.to(rounded_to or sample.dtype).tolist())
    return files.digest(sorted(samples) if rounded_to else samples)


class Encoder:
    """A CLIP-like model, or one for photos alone or for text alone."""

    def __init__(self, name: str, exact: bool = False) -> None:
        self.name = name
        dtype = torch.float32 if exact else devices.fast_dtype()
        self.model = whole_model(transformers.AutoModel, name, dtype=dtype)
        self.two_towers = hasattr(self.model, "get_text_features")
        devices.place(self.model.eval())

    def require(self, side: Side) -> None:
        reads = "photos" if self.model.main_input_name == "pixel_values" else "texts"
        if not self.two_towers and reads != side:
            raise InputError(f"the model {self.name} reads {reads}, not {side}")

    @functools.cached_property
    def processor(self) -> Any:
        self.require("photos")
        return pretrained(transformers.AutoImageProcessor, self.name)

    @functools.cached_property
    def tokenizer(self) -> Any:
        self.require("texts")
        tokenizer = pretrained(transformers.AutoTokenizer, self.name)
        if len(tokenizer) <= len(tokenizer.all_special_tokens):  # what a missing file gives
            raise InputError(f"the model {self.name} has no tokenizer files")
        return tokenizer

    def prepared(self, sources: Sequence[Photo]) -> Tensor:
        images = photos.in_threads(photos.read, sources)
        prepared = self.processor(images, return_tensors="pt")["pixel_values"]
        return prepared.to(devices.DEVICE, self.model.dtype)

    @torch.no_grad()
    def patches(self, sources: Sequence[Photo]) -> Tensor:
        """(photos, patches, width)"""
        prepared = self.prepared(sources)
        tower = self.model.vision_model if self.two_towers else self.model
        hidden = tower(prepared).last_hidden_state
        if hidden.ndim == 3:
            return hidden
        timm_model = getattr(self.model, "timm_model", None)
        if getattr(timm_model, "output_fmt", "") == "NHWC":  # as Swin gives its map
            return hidden.flatten(1, 2)
        return hidden.flatten(2).mT

    @torch.no_grad()
    def photos(self, sources: Sequence[Photo]) -> Tensor:
        """(photos, width), of unit length"""
        if self.two_towers:
            pooled = self.model.get_image_features(self.prepared(sources)).pooler_output
        else:
            pooled = self.patches(sources).mean(1)
        return F.normalize(pooled.float())

    @torch.no_grad()
    def texts(self, texts: Sequence[str]) -> Tensor:
        """(texts, width), of unit length. Text past the model's context is not read."""
        tokenizer = self.tokenizer
        config = self.model.config
        positions = getattr(config.get_text_config(), "max_position_embeddings", 512)
        tokens = tokenizer(
            list(texts),
            padding="max_length" if "siglip" in config.model_type else True,  # it pools the last
            truncation=True,
            max_length=min(512, positions, tokenizer.model_max_length),
            return_tensors="pt",
        ).to(devices.DEVICE)
        if self.two_towers:
            pooled = self.model.get_text_features(**tokens).pooler_output
        else:
            hidden = self.model(**tokens).last_hidden_state
            pooled = (hidden * tokens["attention_mask"][..., None]).sum(1)
        return F.normalize(pooled.float())

    def identity(self, side: Side) -> str:
        """Names the cache's folder: it changes whenever the features could."""
        if side == "photos":
            return files.digest(weights_digest(self.model), self.processor.to_dict())
        return files.digest(weights_digest(self.model), self.tokenizer(PROBE)["input_ids"])

    def fingerprint(self, side: Side) -> str:
        """What a run records: the weights and the preprocessing, alike on every machine."""
        if side == "photos":
            brown = Image.new("RGB", (64, 64), (200, 120, 40))
            prepared = self.processor([brown], return_tensors="pt")["pixel_values"]
            probe = [*prepared.shape, *(100 * prepared[0].mean((1, 2))).round().int().tolist()]
        else:
            probe = self.tokenizer(PROBE)["input_ids"]
        return files.digest(weights_digest(self.model, torch.bfloat16), probe)

    def photo_rows(self, sources: Sequence[Photo], cached: bool) -> cache.Rows:
        """(photos, 1, width)"""

        def compute(part: Sequence[Photo]) -> Tensor:
            return self.photos(part)[:, None]

        if cached and (paths := photos.as_paths(sources)):
            return cache.of_photos(f"photos-{self.identity('photos')}", paths, compute, 8)
        return torch.cat([compute(part) for part in files.batched(sources, 8)])

    def patch_rows(self, sources: Sequence[Photo]) -> cache.Rows:
        return cache.of_any_photos(f"patches-{self.identity('photos')}", sources, self.patches)

    def square_patches(self, paths: Sequence[Path]) -> cache.Features:
        """Of the photos' central squares, so that they line up with `pixels.read`."""

        def compute(part: Sequence[Path]) -> Tensor:
            return self.patches([photos.square(photos.read(path), 256) for path in part])

        return cache.of_photos(f"square-patches-{self.identity('photos')}", paths, compute, 8)

    def text_rows(self, texts: Sequence[str], cached: bool = True) -> Tensor:
        """(texts, width), on the CPU. An empty text gives zeros."""
        given = [text for text in texts if text] or [PROBE]
        if cached:
            found = cache.of_texts(f"texts-{self.identity('texts')}", given, self.texts)[:]
        else:
            found = torch.cat([self.texts(part) for part in files.batched(given, 32)])
        rows = torch.zeros(len(texts), found.shape[1], dtype=found.dtype)
        places = [place for place, text in enumerate(texts) if text]
        rows[places] = found[: len(places)].cpu()
        return rows


class Frozen:
    """A run's frozen encoders. Each loads on first use, and must be the one recorded."""

    def __init__(self, recorded: Mapping[str, str]) -> None:
        self.unchecked = dict(recorded)
        self.loaded: dict[str, Encoder] = {}

    def get(self, name: str, side: Side) -> Encoder:
        if name not in self.loaded:
            self.loaded[name] = Encoder(name)
        encoder = self.loaded[name]
        key = f"encoder of {side}"
        if key in self.unchecked and self.unchecked[key] != encoder.fingerprint(side):
            raise InputError(
                f"the model {name} is not the one that this run was trained with: "
                "its weights or its preprocessing differ"
            )
        self.unchecked.pop(key, None)
        return encoder

    def fingerprints(self, photos: str = "", texts: str = "") -> dict[str, str]:
        names: dict[Side, str] = {"photos": photos, "texts": texts}
        found = {}
        for side, name in names.items():
            if name:
                found[f"encoder of {side}"] = self.get(name, side).fingerprint(side)
        return found


def resnet(name: str) -> Any:
    return whole_model(transformers.ResNetModel, name, dtype=torch.float32)  # however it was saved


class FeatureMaps(nn.Module):
    """The last four feature maps of a frozen ImageNet CNN, for images in [-1, 1]."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = whole_model(transformers.AutoModel, name, dtype=torch.float32)
        self.model.eval().requires_grad_(False)
        self.mean = nn.Buffer(pixels.imagenet_mean())
        self.std = nn.Buffer(pixels.imagenet_std())
        try:
            self.channels = [x.shape[1] for x in self(torch.zeros(1, 3, 64, 64)) if x.ndim == 4]
        except ValueError, TypeError, RuntimeError, AssertionError:
            self.channels = []
        if len(self.channels) < 4:
            raise InputError(f"the model {name} is not a CNN with four stages, such as a ResNet")

    def forward(self, images: Tensor) -> list[Tensor]:
        standardised = (images - self.mean) / self.std
        if hasattr(self.model, "timm_model"):
            timm_model = self.model.timm_model
            return timm_model.forward_intermediates(standardised, 4, intermediates_only=True)
        return list(
            self.model(pixel_values=standardised, output_hidden_states=True).hidden_states[-4:]
        )
