"""What the benchmark and the tests compare with: other libraries given our weights, and plain-PyTorch baselines."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import data
import mnmt
import rdegan


def marian(model: mnmt.Model) -> Any:
    """transformers' Marian model, holding the weights of a post-norm, text-only translator."""
    cfg, size = model.cfg, model.embedding.num_embeddings
    shape = {"layers": cfg.layers, "attention_heads": cfg.heads, "ffn_dim": cfg.feed_forward}
    config = transformers.MarianConfig(
        vocab_size=size, d_model=cfg.width, activation_function="relu", scale_embedding=True, pad_token_id=mnmt.PAD,
        decoder_start_token_id=mnmt.START, eos_token_id=mnmt.END, forced_eos_token_id=mnmt.END,
        **{f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in shape.items()},
    )  # fmt: skip
    peer = transformers.MarianMTModel(config).eval()
    peer.model.shared.load_state_dict(model.embedding.state_dict())
    stacks: Any = (model.encoder, peer.model.encoder), (model.decoder, peer.model.decoder)
    for ours, theirs in stacks:
        theirs.embed_positions.weight.data = mnmt.positions(0, 1024, cfg.width, torch.device("cpu"))
        for a, b in zip(ours, theirs.layers):
            pairs = [(a.feed_forward[0], b.fc1), (a.feed_forward[2], b.fc2), (a.norms[-1], b.final_layer_norm)]
            for norm, (own, name) in zip(a.norms[:-1], (("own", "self_attn"), ("cross", "encoder_attn"))):
                x, y = getattr(a, own), getattr(b, name)
                pairs += [(x.q, y.q_proj), (x.out, y.out_proj), (norm, getattr(b, f"{name}_layer_norm"))]
                for half, projection in enumerate((y.k_proj, y.v_proj)):
                    projection.load_state_dict({k: v.chunk(2)[half] for k, v in x.kv.state_dict().items()})
            for source, target in pairs:
                target.load_state_dict(source.state_dict())
    return peer.to(model.embedding.weight.device)


def ctranslate2_translator(model: mnmt.Model, folder: str) -> Any:
    """The same weights in CTranslate2, whose tokens are our ids written as text, but for the special ones."""
    import ctranslate2

    peer, loader = marian(model).cpu(), ctranslate2.converters.transformers.BartLoader()
    peer.config.normalize_before = peer.config.normalize_embedding = False
    spec = loader.get_model_spec(peer)
    words = ["<pad>", "<s>", "</s>", "<unk>", *map(str, range(4, model.embedding.num_embeddings))]
    spec.register_source_vocabulary(words)
    spec.register_target_vocabulary(words)
    spec.validate()
    spec.optimize()
    spec.save(folder)
    return ctranslate2.Translator(folder, intra_threads=torch.get_num_threads())


class PlainTranslator(nn.Module):
    """The paper's model from stock parts: torch's Transformer, attention, dropout and loss, in float32."""

    def __init__(self, vocabulary: int, patch_width: int = 768) -> None:
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(vocabulary, 128), nn.Dropout(0.3)
        self.transformer = nn.Transformer(128, 4, 4, 4, 256, dropout=0.3, batch_first=True)
        for layer in (*self.transformer.encoder.layers, *self.transformer.decoder.layers):
            layer.dropout.p = 0  # the paper has none inside the feed-forward network, or on attention weights
            for part in layer.children():
                if isinstance(part, nn.MultiheadAttention):
                    part.dropout = 0
        self.select = nn.MultiheadAttention(128, 1, 0.1, kdim=patch_width, vdim=patch_width, batch_first=True)
        self.gate = nn.Linear(256, 128)
        nn.init.normal_(self.embedding.weight, std=128**-0.5)

    def forward(self, source: Tensor, target: Tensor, patches: Tensor | None) -> Tensor:
        def embed(x: Tensor) -> Tensor:
            return self.dropout(self.embedding(x) * math.sqrt(128) + mnmt.positions(0, x.shape[1], 128, x.device))

        padding = source == mnmt.PAD
        text = self.transformer.encoder(embed(source), src_key_padding_mask=padding)
        if patches is not None:
            patches = F.dropout(patches.float(), 0.1)
            attended = self.select(text, patches, patches, need_weights=False)[0]
            text = text.lerp(attended, self.gate(torch.cat([text, attended], 2)).sigmoid())
        causal = nn.Transformer.generate_square_subsequent_mask(target.shape[1], target.device)
        before = embed(F.pad(target[:, :-1], (1, 0), value=mnmt.START))
        hidden = self.transformer.decoder(before, text, causal, memory_key_padding_mask=padding, tgt_is_causal=True)
        logits = hidden.flatten(0, 1) @ self.embedding.weight.T
        return F.cross_entropy(logits, target.flatten(), ignore_index=mnmt.PAD, label_smoothing=0.1)


def repeat_then_convolve(layer: nn.Conv2d, x: Tensor) -> Tensor:
    """`rdegan.Doubling`, as it is usually written."""
    return F.conv2d(F.interpolate(x, scale_factor=2), layer.weight, layer.bias, padding="same")


def packed_last_state(lstm: nn.LSTM, items: Tensor, lengths: list[int]) -> Tensor:
    """`rdegan.last_state`, as it is usually written."""
    padded = nn.utils.rnn.pad_sequence(list(items.split(lengths)))
    _, (state, _) = lstm(nn.utils.rnn.pack_padded_sequence(padded, lengths, enforce_sorted=False))
    return torch.cat(list(state), 1)


@contextmanager
def plain_float32() -> Iterator[None]:
    """Our own networks and losses, with every speed-up swapped for the usual form."""
    with (
        mock.patch.object(data, "fast_dtype", lambda: torch.float32),
        mock.patch.object(rdegan.Doubling, "forward", repeat_then_convolve),
        mock.patch.object(rdegan, "last_state", packed_last_state),
    ):
        yield


def scipy_frechet(a: np.ndarray, b: np.ndarray) -> float:
    """The usual form, with a matrix square root."""
    import scipy.linalg

    first, second = np.cov(a, rowvar=False), np.cov(b, rowvar=False)
    root = scipy.linalg.sqrtm(first @ second).real
    return float(np.square(a.mean(0) - b.mean(0)).sum() + np.trace(first + second - 2 * root))
