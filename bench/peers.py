"""What the benchmark and the tests compare with: other libraries, and plain PyTorch."""

import math

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
lazy import scipy.linalg

import mnmt


def copy_attention(ours: mnmt.Attention, theirs: nn.Module) -> None:
    key_weight, value_weight = ours.kv.weight.chunk(2)
    key_bias, value_bias = ours.kv.bias.chunk(2)
    theirs.load_state_dict(
        {
            "q_proj.weight": ours.q.weight,
            "q_proj.bias": ours.q.bias,
            "k_proj.weight": key_weight,
            "k_proj.bias": key_bias,
            "v_proj.weight": value_weight,
            "v_proj.bias": value_bias,
            "out_proj.weight": ours.out.weight,
            "out_proj.bias": ours.out.bias,
        }
    )


def copy_layer(ours: mnmt.Layer, theirs: nn.Module) -> None:
    parts = {
        "fc1": ours.feed_forward[0],
        "fc2": ours.feed_forward[2],
        "self_attn_layer_norm": ours.norms[0],
        "final_layer_norm": ours.norms[-1],
    }
    copy_attention(ours.own, theirs.get_submodule("self_attn"))
    if isinstance(ours, mnmt.DecoderLayer):
        copy_attention(ours.cross, theirs.get_submodule("encoder_attn"))
        parts["encoder_attn_layer_norm"] = ours.norms[1]
    for name, part in parts.items():
        theirs.get_submodule(name).load_state_dict(part.state_dict())


def marian(model: mnmt.Model) -> transformers.MarianMTModel:
    """transformers' Marian model, holding the weights of a post-norm, text-only translator."""
    cfg = model.cfg
    config = transformers.MarianConfig(
        vocab_size=model.embedding.num_embeddings,
        d_model=cfg.width,
        encoder_layers=cfg.layers,
        decoder_layers=cfg.layers,
        encoder_attention_heads=cfg.heads,
        decoder_attention_heads=cfg.heads,
        encoder_ffn_dim=cfg.feed_forward,
        decoder_ffn_dim=cfg.feed_forward,
        activation_function="relu",
        scale_embedding=True,
        pad_token_id=mnmt.PAD,
        decoder_start_token_id=mnmt.START,
        eos_token_id=mnmt.END,
        forced_eos_token_id=mnmt.END,
    )
    peer = transformers.MarianMTModel(config).eval()
    peer.model.shared.load_state_dict(model.embedding.state_dict())
    for ours, theirs in [(model.encoder, peer.model.encoder), (model.decoder, peer.model.decoder)]:
        theirs.embed_positions.weight.data = mnmt.positions(0, 1024, cfg.width, torch.device("cpu"))
        for our_layer, their_layer in zip(ours, theirs.layers):
            assert isinstance(our_layer, mnmt.Layer)
            copy_layer(our_layer, their_layer)
    return peer.to(model.embedding.weight.device)


class PlainTranslator(nn.Module):
    """The paper's model from stock parts: torch's Transformer, attention, dropout and loss."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, 128)
        self.dropout = nn.Dropout(0.3)
        self.transformer = nn.Transformer(128, 4, 4, 4, 256, dropout=0.3, batch_first=True)
        for name, part in self.transformer.named_modules():
            if isinstance(part, nn.MultiheadAttention):
                part.dropout = 0  # the paper has none on attention weights
            elif isinstance(part, nn.Dropout) and name.endswith(".dropout"):
                part.p = 0  # nor inside the feed-forward network
        self.select = nn.MultiheadAttention(128, 1, 0.1, kdim=768, vdim=768, batch_first=True)
        self.gate = nn.Linear(256, 128)
        nn.init.normal_(self.embedding.weight, std=128**-0.5)

    def embed(self, tokens: Tensor) -> Tensor:
        places = mnmt.positions(0, tokens.shape[1], 128, tokens.device)
        return self.dropout(self.embedding(tokens) * math.sqrt(128) + places)

    def forward(self, source: Tensor, target: Tensor, patches: Tensor | None) -> Tensor:
        padding = source == mnmt.PAD
        text = self.transformer.encoder(self.embed(source), src_key_padding_mask=padding)
        if patches is not None:
            patches = F.dropout(patches, 0.1)
            attended, _ = self.select(text, patches, patches, need_weights=False)
            gate = self.gate(torch.cat([text, attended], 2)).sigmoid()
            text = (1 - gate) * text + gate * attended
        causal = mnmt.causal_mask(target.shape[1], target.device)
        before = self.embed(F.pad(target[:, :-1], (1, 0), value=mnmt.START))
        hidden = self.transformer.decoder(
            before, text, causal, memory_key_padding_mask=padding, tgt_is_causal=True
        )
        logits = hidden.flatten(0, 1) @ self.embedding.weight.T
        return F.cross_entropy(logits, target.flatten(), ignore_index=mnmt.PAD, label_smoothing=0.1)


def scipy_frechet(a: np.ndarray, b: np.ndarray) -> float:
    """The usual form, with a matrix square root."""
    first = np.cov(a, rowvar=False)
    second = np.cov(b, rowvar=False)
    root = scipy.linalg.sqrtm(first @ second).real
    return float(np.square(a.mean(0) - b.mean(0)).sum() + np.trace(first + second - 2 * root))
