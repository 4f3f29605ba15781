"""Photos as tensors, and back."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from . import cache, devices, photos

LARGEST_CACHED = 64  # pixels a side. Thumbnails are worth caching; more would fill the disk


def from_images(images: Sequence[Image.Image]) -> Tensor:
    """(images, 3, size, size) in [-1, 1]"""
    stacked = torch.from_numpy(np.array(images))
    return devices.to_device(stacked).permute(0, 3, 1, 2) / 127.5 - 1


def read(sources: Sequence[photos.Photo], size: int, decoded_at: int = 0) -> Tensor:
    """The photos' central squares."""

    def central_square(photo: photos.Photo) -> Image.Image:
        return photos.square(photos.read(photo, decoded_at or size), size)

    return from_images(photos.in_threads(central_square, sources))


def squashed(sources: Sequence[photos.Photo], size: int) -> Tensor:
    """The whole photos, each resized to a square."""
    return from_images([photos.read(photo, size).resize((size, size)) for photo in sources])


def to_images(pixels: Tensor) -> list[Image.Image]:
    levels = ((pixels.float().clamp(-1, 1) + 1) * 127.5).round().byte()
    return [Image.fromarray(array) for array in levels.permute(0, 2, 3, 1).cpu().numpy()]


def resize(images: Tensor, size: int) -> Tensor:
    side = images.shape[-1]
    if side == size:
        return images
    if side % size == 0:
        return F.avg_pool2d(images, side // size)
    return F.interpolate(images, size, mode="bilinear")


def shift_and_mirror(images: Tensor) -> Tensor:
    """A random seven eighths of each image, mirrored half of the time."""
    frames = torch.eye(2, 3).repeat(len(images), 1, 1) * 0.875
    frames[:, 0, 0] *= 2 * torch.randint(2, (len(images),)) - 1
    frames[:, :, 2].uniform_(-0.125, 0.125)
    grid = F.affine_grid(devices.to_device(frames), list(images.shape), align_corners=False)
    sampled = F.grid_sample(images.float(), grid, "bicubic", "border", align_corners=False)
    return sampled.clamp(-1, 1)


def imagenet_mean() -> Tensor:
    """For pixels in [-1, 1]."""
    return 2 * torch.tensor([0.485, 0.456, 0.406])[:, None, None] - 1


def imagenet_std() -> Tensor:
    return 2 * torch.tensor([0.229, 0.224, 0.225])[:, None, None]


class Decoded:
    """Like `cache.Features`, but decoded whenever it is indexed."""

    def __init__(self, sources: Sequence[photos.Photo], size: int) -> None:
        self.sources = sources
        self.size = size
        self.places = np.arange(len(sources))

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, index: np.ndarray | slice) -> Tensor:
        return read([self.sources[place] for place in self.places[index]], self.size)


def rows(sources: Sequence[photos.Photo], size: int, cached: bool = True) -> cache.Rows:
    """Something to index with rows, giving (rows, 3, size, size)."""
    if cached and size <= LARGEST_CACHED and (paths := photos.as_paths(sources)):
        return cache.of_photos(f"pixels-{size}", paths, lambda part: read(part, size), 256)
    return Decoded(sources, size)
