"""Hardware: one GPU or CPU for each process that torchrun starts."""

import functools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from .console import RANK, WORLD

LOCAL_RANK = int(os.environ.get("LOCAL_RANK", 0))
DEVICE = torch.device(f"cuda:{LOCAL_RANK}" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"


@contextmanager
def process_group() -> Iterator[None]:
    """Join torchrun's other processes."""
    if ON_GPU:
        torch.cuda.set_device(DEVICE)  # or streams and CUDA graphs would belong to GPU 0
    dist.init_process_group("nccl" if ON_GPU else "gloo", timeout=timedelta(hours=12))
    try:
        yield
    finally:
        dist.destroy_process_group()


@functools.cache
def fast_dtype() -> torch.dtype:
    """bfloat16 where the hardware multiplies it natively."""
    if ON_GPU:
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def autocast() -> torch.autocast:
    enabled = fast_dtype() == torch.bfloat16
    reuse_casts = not ON_GPU  # a CUDA graph must record them
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled, reuse_casts)


def full_precision() -> torch.autocast:
    return torch.autocast(DEVICE.type, enabled=False)


def to_device(x: Tensor) -> Tensor:
    """Copy without waiting for the GPU's queue."""
    return x.pin_memory().to(DEVICE, non_blocking=True) if ON_GPU else x


def joined(arrays: Sequence[np.ndarray]) -> Tensor:
    """Arrays end to end, on the device."""
    return to_device(torch.from_numpy(np.concatenate(arrays)))


def place(model: nn.Module) -> None:
    """Move a model to the device, in the memory layout that makes convolutions twice as fast."""
    model.to(DEVICE)
    for weight in model.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.to(memory_format=torch.channels_last)


def my_share[T](batches: Sequence[T]) -> list[T]:
    """This process's batches. The list wraps around, so all processes take as many steps."""
    padded_length = math.ceil(len(batches) / WORLD) * WORLD
    return [batches[index % len(batches)] for index in range(RANK, padded_length, WORLD)]


def average_gradients(parameters: Iterable[nn.Parameter]) -> None:
    if WORLD == 1:
        return
    gradients = [weight.grad for weight in parameters if weight.grad is not None]
    flat = torch.cat([gradient.flatten() for gradient in gradients]) / WORLD
    dist.all_reduce(flat)
    parts = flat.split([gradient.numel() for gradient in gradients])
    for gradient, part in zip(gradients, parts):
        gradient.copy_(part.view_as(gradient))


def share_buffers(model: nn.Module) -> None:
    """Give every process the first one's batch-norm statistics."""
    if WORLD > 1:
        for buffer in model.buffers():
            dist.broadcast(buffer, 0)


def barrier() -> None:
    if WORLD > 1:
        dist.barrier()
