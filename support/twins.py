"""Faster forms of a few of the models' functions. Each is tested equal to the literal one.

A twin stands in only while the literal code is the code that it was tested against. Edit that
code, and your version runs, with a note.
"""

import ast
import functools
import inspect
import math
import textwrap
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import devices, files
from .console import note

TESTED_AGAINST = {  # digests of the literal code
    "output_loss": "73d92eceb460a7a03ad75a911fffe25f",
    "attend": "226c53990dc13f15e415ec2e47d25acd",
}


def code_digest(*functions: Callable[..., object]) -> str:
    """Changes with the functions' code, but not with their comments, docstrings or layout."""
    bodies = []
    for function in functions:
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        except OSError, TypeError, SyntaxError:
            return "unknown"
        if not isinstance(tree, ast.FunctionDef):
            return "unknown"
        statements = tree.body[1:] if ast.get_docstring(tree) else tree.body
        bodies.append([ast.unparse(tree.args), *map(ast.unparse, statements)])
    return files.digest(bodies)


@functools.cache
def is_unchanged(literal: Callable[..., object], *helpers: Callable[..., object]) -> bool:
    unchanged = code_digest(literal, *helpers) == TESTED_AGAINST[literal.__name__]
    if not unchanged:
        note(f"The code behind {literal.__name__} was edited: it runs, in place of its faster twin")
    return unchanged


def faster[**P, R](
    twin: Callable[..., Any], *methods: str
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Run `twin` in place of a function. `methods` names others that the twin also replaces."""

    def decorate(literal: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(literal)
        def either(*args: P.args, **kwargs: P.kwargs) -> R:
            bound = [getattr(args[0], name) for name in methods]
            helpers = [getattr(method, "__func__", method) for method in bound]
            chosen = twin if is_unchanged(literal, *helpers) else literal
            return chosen(*args, **kwargs)

        return either

    return decorate


class ChunkedCrossEntropy(torch.autograd.Function):
    """The logits' gradient is p - (1 - ε) onehot - ε / vocabulary, and is known at once.

    So a few words are done at a time, and the (words, vocabulary) matrix never leaves the
    processor's cache.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, embedding: Tensor, target: Tensor, real: Tensor, smoothing: float
    ) -> Tensor:
        rows = (hidden * real).to(devices.fast_dtype())  # (words, width); padding is zero
        weight = embedding.to(devices.fast_dtype())
        likelihoods = []
        to_hidden = []
        to_embedding = torch.zeros_like(embedding)
        chunk = len(target) if hidden.is_cuda else 512
        for h, words in zip(rows.split(chunk), target.split(chunk)):
            error = (h @ weight.T).softmax(1, dtype=h.dtype)  # p so far: (chunk, vocabulary)
            each = torch.arange(len(words), device=words.device)
            likelihood = error[each, words].float()
            # Not by scatter_, which on a CPU copies all of a bfloat16 matrix, twice
            error[each, words] = (likelihood - (1 - smoothing)).to(error.dtype)
            likelihoods.append(likelihood)
            to_hidden.append(error @ weight)
            to_embedding += error.T @ h
        mean_word = embedding.mean(0)
        to_embedding -= smoothing / len(embedding) * rows.float().sum(0)
        count = real.sum()
        ctx.save_for_backward(
            (torch.cat(to_hidden) - smoothing * mean_word) * real / count, to_embedding / count
        )
        surprise = -(torch.cat(likelihoods).clamp_min(1e-30).log() * real[:, 0]).sum()
        lead_over_mean_logit = (rows * (embedding[target] - mean_word)).sum()
        return (surprise + smoothing * lead_over_mean_logit) / count

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        to_hidden, to_embedding = ctx.saved_tensors
        return gradients[0] * to_hidden, gradients[0] * to_embedding, None, None, None


def output_loss(hidden: Tensor, embedding: Tensor, target: Tensor, smoothing: float) -> Tensor:
    words = target.flatten()
    real = (words != 0)[:, None]  # 0 is the padding
    return ChunkedCrossEntropy.apply(hidden.flatten(0, 1), embedding, words, real, smoothing)


def attend(model: Any, H_text: Tensor, patches: Tensor) -> tuple[Tensor, Tensor]:
    """Eqs. 2 and 3, rebracketed. A photo has far more patches x than a sentence has words.

    So no patch is projected. For the keys, q · (Wk W x) = (q Wk W) · x, and their bias cancels in
    the softmax. For the values, the projection is linear, so it can follow the weighted sum.
    """
    patches = model.image_dropout(patches)
    queries = model.query(H_text) / H_text.shape[2] ** 0.5 @ model.key.weight @ model.W.weight
    weights = (queries @ patches.mT).softmax(-1)  # (batch, words, patches)
    kept = model.image_dropout(weights)
    values = model.W(kept @ patches) @ model.value.weight.T
    return model.mix(values + kept.sum(-1, keepdim=True) * model.value.bias), weights


def softmax(scores: Tensor) -> Tensor:
    """Over the last axis. A CPU is slow along one as short as a sentence, so it goes first."""
    if scores.is_cpu:
        return scores.movedim(-1, 0).softmax(0).movedim(0, -1)
    return scores.softmax(-1)


class Upsampling(nn.Sequential):
    """Repeating each pixel 2 x 2 and convolving equals one cheaper, transposed convolution.

    Only that very pair of layers is fused. Any other layer, or any other setting, runs as it is.
    """

    def forward(self, x: Tensor) -> Tensor:
        layers: list[nn.Module] = []
        for layer in self:
            layers += list(layer) if type(layer) is nn.Sequential else [layer]
        while layers:
            layer = layers.pop(0)
            if layers and repeats_pixels(layer) and (convolution := plain_convolution(layers[0])):
                layers.pop(0)
                summed = F.avg_pool2d(convolution.weight, 2, 1, padding=1, divisor_override=1)
                kernel = summed.flip(2, 3).transpose(0, 1)
                x = F.conv_transpose2d(
                    x, kernel, convolution.bias, 2, convolution.kernel_size[0] // 2
                )
            else:
                x = layer(x)
        return x


def repeats_pixels(layer: nn.Module) -> bool:
    return type(layer) is nn.Upsample and (layer.scale_factor, layer.mode) == (2, "nearest")


def plain_convolution(layer: nn.Module) -> nn.Conv2d | None:
    """The layer, if it is a convolution that keeps the size and that nothing has hooked into."""
    if type(layer) is not nn.Conv2d or layer._forward_hooks or layer._forward_pre_hooks:
        return None
    half = layer.kernel_size[0] // 2
    found = (layer.kernel_size, layer.padding, layer.stride, layer.dilation)
    usual = ((2 * half + 1, 2 * half + 1), (half, half), (1, 1), (1, 1))
    return layer if found == usual and (layer.groups, layer.padding_mode) == (1, "zeros") else None


@functools.cache
def long_mask(rate: float, dtype: torch.dtype) -> Tensor:
    kept = torch.rand(2**24, generator=torch.Generator().manual_seed(0)) >= rate
    return (kept / (1 - rate)).to(dtype)


class WindowDropout(nn.Dropout):
    """A CPU draws random numbers slowly, so there the mask is a random window on one long mask."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and x.is_cpu and x.numel() <= 2**23):
            return F.dropout(x, self.p, self.training)
        start = int(torch.randint(2**23, ()))
        return x * long_mask(self.p, x.dtype)[start : start + x.numel()].view(x.shape)


def in_a_common_shape(source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """A batch with more padding, and the same loss. An added row has no target words."""
    rows = -len(source) % 32
    words = 4 * math.ceil(max(source.shape[1], target.shape[1]) / 4)
    source = F.pad(source, (0, words - source.shape[1]))
    source = torch.cat([source, source[:1].expand(rows, -1)])  # attention needs a word to look at
    return source, F.pad(target, (0, words - target.shape[1], 0, rows))


def replayed(step: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """A small model keeps a GPU waiting for Python: record its kernels once for each input shape.

    What is replayed is whatever `step` does, so edits to it take effect.
    """
    if not devices.ON_GPU:
        return step
    graphs: dict[torch.Size, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}
    pool = torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream(devices.DEVICE)

    def replay(source: Tensor, target: Tensor) -> Tensor:
        inputs = in_a_common_shape(source, target)  # or nearly every batch would be recorded
        shape = inputs[0].shape
        if shape not in graphs:
            graph = torch.cuda.CUDAGraph()
            slots = [x.clone() for x in inputs]
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                step(*slots)  # libraries choose their kernels on a first, ordinary call
                graph.capture_begin(pool)
                graphs[shape] = (graph, slots, step(*slots))
                graph.capture_end()
            torch.cuda.current_stream().wait_stream(stream)
        graph, slots, output = graphs[shape]
        for slot, x in zip(slots, inputs):
            slot.copy_(x)
        graph.replay()
        return output.clone()

    return replay
