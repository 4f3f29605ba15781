"""Multimodal translation: translate a caption with the help of its photo.

python mnmt.py [--data PATH] [--images DIR] [--preset quick|paper|demo] [--out RUN]    train
python mnmt.py test --run RUN --data PATH [--images DIR]
python mnmt.py translate --run RUN [--input FILE] [--images LIST]
python mnmt.py experiment [--data PATH] --images original=DIR converted=DIR --seeds 5 --out DIR
"""

# Yuasa, Tamura, Kajiwara, Ninomiya and Kato, "Multimodal Neural Machine Translation Using
# Synthetic Images Transformed by Latent Diffusion Model", ACL Student Research Workshop 2023:
# https://aclanthology.org/2023.acl-srw.12
#
# A caption mentions only part of its photo. The paper claims that a photo redrawn to show what the
# sentence says helps translation more than the original does. This file is the translator, and
# diffusion_images.py redraws (eq. 6). Eq. 7, CLIPScore, and the choice of the best seed are in
# evaluate.py. Equation numbers are those of the authors' Japanese report.
#
#   1. Settings           4. Training                7. What quick and demo add
#   2. The Transformer    5. Beam search             8. Using a trained run
#   3. Eqs. 1-5           6. Subwords and batches    9. Commands

import signal

if __name__ == "__main__":  # Ctrl-C during the imports ends quietly
    signal.signal(signal.SIGINT, signal.SIG_DFL)

import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import tokenizers
import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    import data
    import evaluate
    from support import cache, checkpoints, cli, colours, demos, devices, encoders, figures, files
    from support import moses, photos, pixels, placeholders, runs, scenes, settings, streams
    from support import twins, typed
    from support.console import RANK, WORLD, InputError, Row, leave_out, note, progress
    from support.photos import Photo
else:
    from . import data, evaluate
    from .support import cache, checkpoints, cli, colours, demos, devices, encoders, figures, files
    from .support import moses, photos, pixels, placeholders, runs, scenes, settings, streams
    from .support import twins, typed
    from .support.console import RANK, WORLD, InputError, Row, leave_out, note, progress
    from .support.photos import Photo

# ------------------------------------------ 1. Settings ------------------------------------------

PAD, START, END, UNKNOWN = range(4)  # the first ids of the vocabulary
FIRST_SUBWORD = 4
DECODING_TOKENS = 81_920 if devices.ON_GPU else 8192  # source tokens in a batch, times the beam
GROUP_SIZE = 512 if devices.ON_GPU else 16  # photos attended to at once
MAX_BEAM = 100
MAX_SUBWORDS = 1000  # in a sentence


@dataclass(frozen=True)
class Paper:
    """The paper's settings. Where it is silent, those of the code that it used (Li et al. 2022)."""

    merges: int = 10_000  # of the byte-pair encoding that both languages share
    layers: int = 4  # in the encoder, and in the decoder
    width: int = 128  # of every word's vector
    feed_forward: int = 256  # hidden units
    heads: int = 4  # of the Transformer's attention; selective attention has one
    encoder: str = "google/vit-base-patch16-384"  # the frozen ViT: a hub id, a folder or "pixels"
    dropout: float = 0.3  # on embeddings and on each sublayer's output
    image_dropout: float = 0.1  # on image features and on selective attention
    smoothing: float = 0.1  # label smoothing
    lr: float = 5e-3  # peak learning rate
    warmup: int = 2000  # updates
    batch_tokens: int = 8192  # padded tokens in an update, over all processes
    epochs: int = 1000  # at most
    updates: int = 8000  # stop after the epoch that reaches this many; 0 for no limit
    patience: int = 10  # stop after this many epochs without a better validation loss; 0: never
    average: int = 10  # last epochs whose weights are averaged
    beam: int = 5  # hypotheses kept in decoding
    length_penalty: float = 0.8  # a hypothesis scores log p / length ** this


@dataclass(frozen=True)
class Additions:
    """What quick and demo add to the paper. Each is off by default."""

    pre_norm: bool = False  # normalise before each sublayer, not after it
    optimiser: Literal["adam", "muon"] = "adam"  # muon orthogonalises the matrices' updates
    decay: Literal["inverse_sqrt", "linear"] = "inverse_sqrt"  # linear: to 0 at the end
    weight_decay: float = 0.0  # decoupled, on the matrices
    both_ways: float = 0.0  # the first share of the epochs also translates target to source
    r_drop: float = 0.0  # the weight of agreement between two dropout passes; doubles the work
    fast_dropout: bool = False  # on a CPU, cut dropout masks from one long mask
    copying: bool = False  # teach it placeholders, which carry unseen names and numbers through


@dataclass(frozen=True)
class Text:
    """What to train on: the same for one system and for a whole experiment."""

    preset: Literal["quick", "paper", "demo"] = "paper"  # quick with --data, demo without
    data: str = ""  # a folder of train.en, train.de, val.*, test*.*, or multi30k/dataset
    src: str = "en"  # source language
    tgt: str = "de"  # target language
    mask: Literal["none", "colours"] = "none"  # hide colour words, so that only the photo can tell
    out: str = ""  # the folder to write; by default under runs/
    seed: int = 1  # of the weights, the batches and the dropout


@dataclass(frozen=True)
class Run:
    """One system."""

    images: str = ""  # a folder of photos; with --data and without this, it is text-only
    init_from: str = ""  # a finished run whose weights and vocabulary this one starts from


@dataclass(frozen=True)
class Config(Text, Run, Paper, Additions, settings.Settings):
    def __post_init__(self) -> None:
        self.require(
            positive="layers width feed_forward heads lr warmup batch_tokens epochs average beam",
            shares="dropout image_dropout smoothing",
        )
        if self.width % (2 * self.heads):
            raise InputError("--width must be a multiple of twice --heads")
        if self.src == self.tgt:
            raise InputError("--src must differ from --tgt")
        if self.beam > MAX_BEAM or self.length_penalty > 10:
            raise InputError(f"--beam may be at most {MAX_BEAM}, and --length-penalty 10")


PAPER = Config()
QUICK = replace(
    PAPER,
    preset="quick",
    encoder="facebook/dinov2-small",
    dropout=0.15,
    lr=7e-3,
    warmup=150,
    batch_tokens=4096,
    epochs=24,
    updates=0,
    patience=0,
    average=5,
    pre_norm=True,
    optimiser="muon",
    decay="linear",
    weight_decay=0.1,
    both_ways=0.5,
    fast_dropout=True,
    copying=True,
)
DEMO = replace(
    QUICK,
    preset="demo",
    layers=2,
    width=64,
    feed_forward=128,
    encoder="pixels",
    dropout=0.1,
    warmup=30,
    batch_tokens=1024,
    epochs=16,
    average=2,
    both_ways=0.0,
    copying=False,
)
Config.presets = {"quick": QUICK, "paper": PAPER, "demo": DEMO}

# --------------------------------------- 2. The Transformer ---------------------------------------


def positions(first: int, count: int, width: int, device: torch.device) -> Tensor:
    """Sinusoids, (count, width)."""
    rates = 10_000 ** -torch.linspace(0, 1, width // 2, device=device)
    angles = torch.arange(first, first + count, device=device)[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], 1)


def padding_mask(tokens: Tensor) -> Tensor:
    """Added to attention scores: -inf where a word may not look."""
    return torch.where(tokens == PAD, -math.inf, 0.0)[:, None, None]  # (batch, 1, 1, words)


def causal_mask(words: int, device: torch.device) -> Tensor:
    return torch.full((words, words), -math.inf, device=device).triu(1)


class Memory(NamedTuple):
    """What attention looks at. Each is (batch, heads, words, head width)."""

    keys: Tensor
    values: Tensor

    def extended(self, new: Memory) -> Memory:
        return Memory(torch.cat([self.keys, new.keys], 2), torch.cat([self.values, new.values], 2))

    def select(self, rows: Tensor) -> Memory:
        return Memory(self.keys.index_select(0, rows), self.values.index_select(0, rows))


class Attention(nn.Module):
    """Multi-head attention."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.heads = cfg.heads
        self.head_width = cfg.width // cfg.heads
        self.q = nn.Linear(cfg.width, cfg.width)
        self.kv = nn.Linear(cfg.width, 2 * cfg.width)  # keys and values, side by side
        self.out = nn.Linear(cfg.width, cfg.width)

    def split_heads(self, x: Tensor, batch: int) -> Tensor:
        return x.view(batch, -1, self.heads, self.head_width).transpose(1, 2).contiguous()

    def remember(self, x: Tensor) -> Memory:
        keys, values = self.kv(x).chunk(2, dim=2)
        return Memory(self.split_heads(keys, len(x)), self.split_heads(values, len(x)))

    def forward(self, x: Tensor, memory: Memory, mask: Tensor | None) -> Tensor:
        """softmax(Q Kᵀ / √d + mask) V, for each head."""
        # In beam search, a sentence's hypotheses share its memory, and count as its words here
        queries = self.split_heads(self.q(x), len(memory.keys))  # (batch, heads, words, head width)
        scores = (queries * self.head_width**-0.5) @ memory.keys.mT
        if mask is not None:
            scores = scores + mask.to(scores.dtype)
        mixed = twins.softmax(scores) @ memory.values
        return self.out(mixed.transpose(1, 2).reshape(x.shape))  # (batch, words, width)


class Layer(nn.Module):
    """What EncoderLayer and DecoderLayer share.

    In the paper, each sublayer f gives norm(x + dropout(f(x))). `pre_norm`, an addition, makes
    that x + dropout(f(norm(x))).
    """

    def __init__(self, cfg: Config, in_decoder: bool) -> None:
        super().__init__()
        self.pre_norm = cfg.pre_norm
        self.dropout = make_dropout(cfg, cfg.dropout)
        self.own = Attention(cfg)
        if in_decoder:
            self.cross = Attention(cfg)
        self.feed_forward = nn.Sequential(
            nn.Linear(cfg.width, cfg.feed_forward),
            nn.ReLU(),
            nn.Linear(cfg.feed_forward, cfg.width),
        )
        sublayers = 3 if in_decoder else 2
        self.norms = nn.ModuleList(nn.LayerNorm(cfg.width) for _ in range(sublayers))

    def input_of(self, x: Tensor, norm: nn.Module) -> Tensor:
        return norm(x) if self.pre_norm else x

    def add_and_norm(self, x: Tensor, update: Tensor, norm: nn.Module) -> Tensor:
        x = x + self.dropout(update)
        return x if self.pre_norm else norm(x)


class EncoderLayer(Layer):
    def forward(self, x: Tensor, source_mask: Tensor) -> Tensor:
        own_norm, last_norm = self.norms
        h = self.input_of(x, own_norm)
        x = self.add_and_norm(x, self.own(h, self.own.remember(h), source_mask), own_norm)
        h = self.input_of(x, last_norm)
        return self.add_and_norm(x, self.feed_forward(h), last_norm)


class DecoderLayer(Layer):
    def forward(
        self, x: Tensor, source: Memory, source_mask: Tensor, past: Memory | None
    ) -> tuple[Tensor, Memory]:
        """All words at once or, given the `past` words' memory, one more. Returns that too."""
        own_norm, cross_norm, last_norm = self.norms
        h = self.input_of(x, own_norm)
        so_far = past.extended(self.own.remember(h)) if past else self.own.remember(h)
        mask = None if past else causal_mask(x.shape[1], x.device)
        x = self.add_and_norm(x, self.own(h, so_far, mask), own_norm)
        h = self.input_of(x, cross_norm)
        x = self.add_and_norm(x, self.cross(h, source, source_mask), cross_norm)
        h = self.input_of(x, last_norm)
        return self.add_and_norm(x, self.feed_forward(h), last_norm), so_far


# ------------------------------------------ 3. Eqs. 1-5 ------------------------------------------


class PhotoGroup(NamedTuple):
    """Some of a batch's sentences, with their photos."""

    rows: Tensor  # (sentences,)
    patches: Tensor  # ViT(image), from the feature cache: (sentences, patches, patch width)


class Model(nn.Module):
    def __init__(self, cfg: Config, vocabulary: int, patch_width: int = 0) -> None:
        """With no `patch_width`, it is the text-only baseline."""
        super().__init__()
        self.cfg = cfg
        self.patch_width = patch_width
        width = cfg.width
        self.embedding = nn.Embedding(vocabulary, width)  # shared by source, target and output
        self.dropout = make_dropout(cfg, cfg.dropout)
        self.encoder = nn.ModuleList(EncoderLayer(cfg, False) for _ in range(cfg.layers))
        self.decoder = nn.ModuleList(DecoderLayer(cfg, True) for _ in range(cfg.layers))
        if cfg.pre_norm:
            self.encoder_norm = nn.LayerNorm(width)
            self.decoder_norm = nn.LayerNorm(width)
        if patch_width:
            self.image_dropout = make_dropout(cfg, cfg.image_dropout)
            self.W = nn.Linear(patch_width, width, bias=False)  # eq. 2
            self.query = nn.Linear(width, width)  # eq. 3 has these four in the authors' code
            self.key = nn.Linear(width, width)
            self.value = nn.Linear(width, width)
            self.mix = nn.Linear(width, width)
            self.U = nn.Linear(width, width)  # eq. 4
            self.V = nn.Linear(width, width)  # the paper uses the letter V in eq. 3 too
        initialise(self)

    def embed(self, tokens: Tensor, first_position: int = 0) -> Tensor:
        width = self.cfg.width
        places = positions(first_position, tokens.shape[1], width, tokens.device)
        return self.dropout(self.embedding(tokens) * width**0.5 + places)  # (batch, words, width)

    def encode_text(self, source: Tensor) -> Tensor:
        """Eq. 1: H_text = TransformerEncoder(source)"""
        x = self.embed(source)
        mask = padding_mask(source)
        for layer in self.encoder:
            x = layer(x, mask)
        return self.encoder_norm(x) if self.cfg.pre_norm else x  # (batch, words, width)

    def project_image(self, patches: Tensor) -> Tensor:
        """Eq. 2: H_img = W · ViT(image). The frozen ViT has run before, in `Inputs.patches`."""
        return self.W(self.image_dropout(patches))  # (batch, patches, width)

    def selective_attention(self, H_text: Tensor, H_img: Tensor) -> tuple[Tensor, Tensor]:
        """Eq. 3: H_attn = softmax(Q Kᵀ / √d) V. Each word picks its patches, by these weights."""
        Q = self.query(H_text)  # (batch, words, d)
        K = self.key(H_img)  # (batch, patches, d)
        V = self.value(H_img)  # (batch, patches, d)
        weights = (Q @ K.mT / math.sqrt(Q.shape[2])).softmax(-1)  # (batch, words, patches)
        H_attn = self.mix(self.image_dropout(weights) @ V)  # (batch, words, width)
        return H_attn, weights

    # A faster twin computes the same numbers, as long as the source of `attend` and of the three
    # methods named is unchanged. Edit any of them, and it is your code that runs.
    @twins.faster(twins.attend, "__init__", "project_image", "selective_attention")
    def attend(self, H_text: Tensor, patches: Tensor) -> tuple[Tensor, Tensor]:
        H_img = self.project_image(patches)
        return self.selective_attention(H_text, H_img)

    def gate(self, H_text: Tensor, H_attn: Tensor) -> Tensor:
        """Eq. 4: λ = sigmoid(U H_text + V H_attn). Each word decides how much image to take."""
        return torch.sigmoid(self.U(H_text) + self.V(H_attn))  # (batch, words, width)

    def gated_fusion(self, H_text: Tensor, H_attn: Tensor) -> Tensor:
        """Eq. 5: H = (1 - λ) · H_text + λ · H_attn"""
        gate = self.gate(H_text, H_attn)
        return (1 - gate) * H_text + gate * H_attn

    def encode(self, source: Tensor, with_photos: Sequence[PhotoGroup] = ()) -> Tensor:
        """Eqs. 1 to 5. A sentence without a photo has λ = 0, so its H is H_text."""
        H_text = self.encode_text(source)
        H = H_text.clone()
        for rows, patches in with_photos:  # groups are only for speed: think of one, with all rows
            H_attn, _ = self.attend(H_text[rows], patches)
            H[rows] = self.gated_fusion(H_text[rows], H_attn).to(H.dtype)
        return H

    def source_memory(self, H: Tensor) -> list[Memory]:
        """H as each decoder layer attends to it."""
        layers = [layer for layer in self.decoder if isinstance(layer, DecoderLayer)]
        return [layer.cross.remember(H) for layer in layers]

    def decode(
        self, words: Tensor, source: list[Memory], source_mask: Tensor, past: Sequence[Memory] = ()
    ) -> tuple[Tensor, list[Memory]]:
        """The vector that predicts each next word, and each layer's memory of the words so far."""
        x = self.embed(words, first_position=past[0].keys.shape[2] if past else 0)
        memories = []
        for layer, layer_source, layer_past in itertools.zip_longest(self.decoder, source, past):
            x, so_far = layer(x, layer_source, source_mask, layer_past)
            memories.append(so_far)
        hidden = self.decoder_norm(x) if self.cfg.pre_norm else x  # (batch, words, width)
        return hidden, memories

    def forward(
        self, source: Tensor, target: Tensor, with_photos: Sequence[PhotoGroup] = ()
    ) -> Tensor:
        H = self.encode(source, with_photos)
        words_before = F.pad(target[:, :-1], (1, 0), value=START)
        hidden, _ = self.decode(words_before, self.source_memory(H), padding_mask(source))
        return hidden


def initialise(model: Model) -> None:
    """As fairseq does."""
    nn.init.normal_(model.embedding.weight, std=model.cfg.width**-0.5)
    variances = {"q": 0.5, "kv": 0.75}  # so that q, k and v each get 1 / (2 · width)
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            variance = variances.get(name.split(".")[-1], 1)
            nn.init.xavier_uniform_(module.weight, gain=variance**0.5)


# ------------------------------------------ 4. Training ------------------------------------------


# A faster twin computes the same loss, as long as this source is unchanged. Edit it, and it runs.
@twins.faster(twins.output_loss)
def output_loss(hidden: Tensor, embedding: Tensor, target: Tensor, smoothing: float) -> Tensor:
    """The label-smoothed cross-entropy of a word."""
    logits = hidden @ embedding.T  # (batch, words, vocabulary)
    return F.cross_entropy(
        logits.flatten(0, 1), target.flatten(), ignore_index=PAD, label_smoothing=smoothing
    )


def training_loss(
    model: Model, source: Tensor, target: Tensor, with_photos: Sequence[PhotoGroup] = ()
) -> Tensor:
    """Any term that you add here is trained on."""
    hidden = model(source, target, with_photos)
    loss = output_loss(hidden, model.embedding.weight, target, model.cfg.smoothing)
    if model.cfg.r_drop:  # section 7
        loss = (loss + second_pass_loss(model, hidden, source, target, with_photos)) / 2
    return loss


def backward(
    model: Model, source: Tensor, target: Tensor, with_photos: Sequence[PhotoGroup] = ()
) -> Tensor:
    """Leave the loss's gradient in the model, and return the loss."""
    model.zero_grad(set_to_none=False)
    with devices.autocast():
        loss = training_loss(model, source, target, with_photos)
    loss.backward()
    return loss.detach()


def learning_rate(cfg: Config, update: int, done: float) -> float:
    """At update 1, 2, ..., when the share `done` of the epochs has passed."""
    rising = 1e-7 + (cfg.lr - 1e-7) * update / cfg.warmup
    if cfg.decay == "inverse_sqrt":
        return min(rising, cfg.lr * math.sqrt(cfg.warmup / update))
    if cfg.updates:  # an addition from here on: the rate reaches 0 at the nearer limit
        done = min(1, max(done, update / cfg.updates))
    return min(rising, cfg.lr, cfg.lr * (1 - done) / 0.6)


def make_optimisers(model: Model) -> dict[str, torch.optim.Optimizer]:
    cfg = model.cfg
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)  # a batch without photos gives eqs. 2-4 none
    for_muon = muon_matrices(model) if cfg.optimiser == "muon" else []  # section 7
    for_adam = [weight for weight in model.parameters() if weight not in set(for_muon)]
    vectors = [weight for weight in for_adam if weight.ndim < 2]
    matrices = [weight for weight in for_adam if weight.ndim >= 2]
    groups = [
        {"params": vectors, "weight_decay": 0.0},
        {"params": matrices, "weight_decay": cfg.weight_decay},
    ]
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
    return {"adam": adam, "muon": Muon(for_muon, cfg.weight_decay)} if for_muon else {"adam": adam}


def update_weights(model: Model, optimisers: dict[str, torch.optim.Optimizer], lr: float) -> None:
    devices.average_gradients(model.parameters())
    for optimiser in optimisers.values():
        for group in optimiser.param_groups:
            group["lr"] = lr
        optimiser.step()


@torch.no_grad()
def validation_loss(model: Model, corpus: Corpus) -> float:
    model.eval()
    total = torch.zeros((), device=devices.DEVICE)
    for lines in corpus.batches(2048):
        source, target = corpus.tensors(lines)
        with devices.autocast():
            hidden = model(source, target, corpus.photos(lines, devices.fast_dtype()))
            loss = output_loss(hidden, model.embedding.weight, target, model.cfg.smoothing)
        total += loss * (target != PAD).sum()
    return float(total) / sum(map(len, corpus.target))


def should_stop(cfg: Config, history: Sequence[Row]) -> bool:
    """At the limit of updates, or when patience with the validation loss runs out."""
    if not history:
        return False
    losses = [row["val loss"] for row in history]
    epochs_since_best = len(losses) - 1 - losses.index(min(losses))
    return 0 < cfg.updates <= history[-1]["updates"] or 0 < cfg.patience <= epochs_since_best


def average_weights(snapshots: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    averaged = {}
    for name in snapshots[0]:
        averaged[name] = torch.stack([snapshot[name] for snapshot in snapshots]).mean(0)
    return averaged


def fit(model: Model, training: Corpus, validation: Corpus, folder: Path) -> list[Row]:
    """Train, and leave the average of the last epochs' weights in the model."""
    cfg = model.cfg
    optimisers = make_optimisers(model)
    run = checkpoints.Checkpoint(folder, cfg.seed, model, optimisers)  # resumes, if it can
    recent = run.extra.setdefault("recent", [])
    update = int(run.history[-1]["updates"]) if run.history else 0
    # On a CPU this is plain `backward`. A GPU records its kernels once for each shape of batch and
    # replays them, so there a `print` in the model runs only while recording.
    text_only_backward = twins.replayed(functools.partial(backward, model))

    for epoch, shuffler in run.epochs("translation", cfg.epochs):
        if should_stop(cfg, run.history):
            break
        model.train()
        corpus = both_ways(training) if epoch < cfg.both_ways * cfg.epochs else training
        batches = devices.my_share(corpus.batches(cfg.batch_tokens // WORLD, shuffler))
        losses = []
        for step, lines in enumerate(progress(batches, "batches")):
            source, target = corpus.tensors(lines)
            if model.patch_width:
                with_photos = corpus.photos(lines, devices.fast_dtype())
                losses.append(backward(model, source, target, with_photos))
            else:
                losses.append(text_only_backward(source, target))
            update += 1
            done = (epoch + step / len(batches)) / cfg.epochs
            update_weights(model, optimisers, learning_rate(cfg, update, done))
        recent.append(checkpoints.snapshot(model))
        del recent[: -cfg.average]
        row = {"loss": float(torch.stack(losses).mean())}
        row["val loss"] = validation_loss(model, validation)
        row["updates"] = update
        run.log("translation", epoch, row)

    model.load_state_dict(average_weights(recent))
    return run.history


# ----------------------------------------- 5. Beam search -----------------------------------------


def next_words(hidden: Tensor, embedding: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each hypothesis: log p of END, log p of the `count` likeliest subwords, and their ids."""
    log_p = (hidden @ embedding.T).log_softmax(-1)  # (hypotheses, vocabulary)
    of_subwords = log_p[:, FIRST_SUBWORD:]
    likeliest = of_subwords.topk(min(count, of_subwords.shape[1]))
    return log_p[:, END], likeliest.values, likeliest.indices + FIRST_SUBWORD


@torch.inference_mode()
def beam_search(
    model: Model,
    source: Tensor,
    with_photos: Sequence[PhotoGroup],
    beam: int,
    length_penalty: float,
) -> list[list[int]]:
    """The best translation of each sentence.

    A sentence leaves the batch once no open hypothesis can beat its best finished one.
    """
    device = source.device
    memory = model.source_memory(model.encode(source, with_photos))
    source_mask = padding_mask(source)
    past: list[Memory] = []
    longest = 2 * (source != PAD).sum(1) + 10  # (sentences,) tokens allowed, END included
    searched = torch.arange(len(source), device=device)  # the sentences still in the batch
    tokens = torch.full(
        (len(source), 1, 1), START, device=device
    )  # (sentences, hypotheses, length)
    scores = torch.zeros(len(source), 1, device=device)  # (sentences, hypotheses), log p
    best_scores = torch.full((len(source),), -math.inf, device=device)
    best = torch.full((len(source), int(longest.max())), END, device=device)

    while len(searched):
        sentences, hypotheses, length = tokens.shape
        last_words = tokens[..., -1].reshape(-1, 1)
        hidden, past = model.decode(last_words, memory, source_mask, past)
        end_log_p, word_log_p, words = next_words(hidden[:, 0], model.embedding.weight, beam)

        # Each hypothesis could end here. Keep each sentence's best ending.
        ended = (scores + end_log_p.view(sentences, hypotheses)) / length**length_penalty
        ended_score, ended_hypothesis = ended.max(1)  # (sentences,)
        better = ended_score > best_scores[searched]
        best_scores[searched[better]] = ended_score[better]
        best[searched[better], : length - 1] = tokens[better, ended_hypothesis[better], 1:]

        # Or it goes on with one more word. Keep each sentence's `beam` best ways.
        continued = scores[..., None] + word_log_p.view(sentences, hypotheses, -1)
        scores, chosen = continued.flatten(1).topk(min(beam, continued[0].numel()))
        chosen_words = words.view(sentences, -1).gather(1, chosen)  # (sentences, beam)
        first_rows = hypotheses * torch.arange(sentences, device=device)[:, None]
        parents = chosen // words.shape[1]  # the hypothesis that each chosen word continues
        parent_rows = first_rows + parents  # the same, counted over the whole batch
        tokens = torch.cat([tokens.flatten(0, 1)[parent_rows], chosen_words[..., None]], 2)

        # log p can only fall, so a hypothesis scores at most its log p at the greatest length.
        could_win = scores[:, 0] / longest**length_penalty > best_scores[searched]
        going = torch.nonzero(could_win & (length < longest))[:, 0]
        tokens = tokens[going]
        scores = scores[going]
        past = [layer.select(parent_rows[going].flatten()) for layer in past]
        if len(going) < sentences:
            searched = searched[going]
            longest = longest[going]
            source_mask = source_mask[going]
            memory = [layer.select(going) for layer in memory]

    return [ids[: ids.index(END)] for ids in best.tolist()]


# ------------------------------------ 6. Subwords and batches ------------------------------------


def learn_subwords(lines: list[str], merges: int) -> tokenizers.Tokenizer:
    """One byte-pair encoding for both languages."""
    subwords = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    subwords.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    subwords.decoder = tokenizers.decoders.Metaspace()
    special = ["<pad>", "<s>", "</s>", "<unk>"]
    characters = set("".join(lines)) | {" "}
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=len(special) + len(characters) + merges,
        special_tokens=special,
        show_progress=False,
    )
    subwords.train_from_iterator(lines, trainer)
    return subwords


def pad(sentences: Sequence[list[int]]) -> Tensor:
    longest = max(map(len, sentences))
    padded = np.array([ids + [PAD] * (longest - len(ids)) for ids in sentences])
    return devices.to_device(torch.from_numpy(padded))


@dataclass
class Corpus:
    """Sentences as subword ids that end in END, and the patches of those that have a photo."""

    source: list[list[int]]
    target: list[list[int]]
    photo_row: np.ndarray  # for each sentence its row of `patches`, or -1
    patches: cache.Rows  # indexed by rows, gives (rows, patches, patch width)

    def batches(self, tokens: int, shuffler: torch.Generator | None = None) -> list[list[int]]:
        """The lines of each batch. Those of like length go together, so that little is padding."""
        lines = list(range(len(self.source)))
        if shuffler:
            lines = torch.randperm(len(lines), generator=shuffler).tolist()
        lines.sort(key=lambda line: (len(self.target[line]), len(self.source[line])))
        batches: list[list[int]] = [[]]
        longest = 0
        for line in lines:
            length = max(len(self.source[line]), len(self.target[line]))
            padded_size = (len(batches[-1]) + 1) * max(longest, length)
            if batches[-1] and padded_size > tokens:
                batches.append([])
                longest = 0
            batches[-1].append(line)
            longest = max(longest, length)
        if shuffler:
            return [batches[place] for place in torch.randperm(len(batches), generator=shuffler)]
        return batches

    def tensors(self, lines: Sequence[int]) -> tuple[Tensor, Tensor]:
        source = pad([self.source[line] for line in lines])
        target = pad([self.target[line] for line in lines])
        return source, target

    def photos(self, lines: Sequence[int], dtype: torch.dtype = torch.float32) -> list[PhotoGroup]:
        """In groups: on a CPU, a few photos at a time stay in the processor's cache."""
        photo_rows = self.photo_row[list(lines)]
        with_a_photo = np.flatnonzero(photo_rows >= 0).tolist()
        groups = []
        for rows in files.batched(with_a_photo, GROUP_SIZE):
            patches = self.patches[photo_rows[list(rows)]].to(dtype)
            groups.append(PhotoGroup(devices.to_device(torch.tensor(rows)), patches))
        return groups


# ----------------------------------- 7. What quick and demo add -----------------------------------
# Nothing here is in the paper, and `--preset paper` uses none of it.


def make_dropout(cfg: Config, rate: float) -> nn.Dropout:
    return twins.WindowDropout(rate) if cfg.fast_dropout else nn.Dropout(rate)


def both_ways(corpus: Corpus) -> Corpus:
    """Each pair also reversed: twice the examples, and no outside text."""
    source = corpus.source + corpus.target
    target = corpus.target + corpus.source
    return Corpus(source, target, np.tile(corpus.photo_row, 2), corpus.patches)


def with_placeholders(
    text: data.Sentences, found: data.Photos
) -> tuple[data.Sentences, data.Photos]:
    """Some pairs a second time, with a placeholder for a name or a number on both sides."""
    lessons = list(placeholders.lessons(text.source, text.target))
    if len(lessons) < placeholders.FEWEST_LESSONS:
        return text, found
    source = text.source + [lesson.source for lesson in lessons]
    target = text.target + [lesson.target for lesson in lessons]
    own_photos = [found[lesson.line] for lesson in lessons] if found else []
    return replace(text, source=source, target=target), found + own_photos


@torch.no_grad()
def likeliest(model: Model, corpus: Corpus) -> int:
    """The line whose target the model finds likeliest. They all have the same length."""
    losses = []
    for line in range(len(corpus.target)):
        source, target = corpus.tensors([line])
        hidden = model(source, target, corpus.photos([line]))
        losses.append(output_loss(hidden, model.embedding.weight, target, 0.0))
    return int(torch.stack(losses).argmin())


def second_pass_loss(
    model: Model, first: Tensor, source: Tensor, target: Tensor, with_photos: Sequence[PhotoGroup]
) -> Tensor:
    """R-Drop (Liang et al. 2021): a pass with other dropout, which must agree with the first."""
    second = model(source, target, with_photos)
    embedding = model.embedding.weight
    log_p = (first @ embedding.T).float().log_softmax(-1)
    log_q = (second @ embedding.T).float().log_softmax(-1)
    towards_q = F.kl_div(log_p, log_q.detach(), reduction="none", log_target=True)
    towards_p = F.kl_div(log_q, log_p.detach(), reduction="none", log_target=True)
    is_word = target != PAD
    disagreement = ((towards_q + towards_p).sum(-1) * is_word).sum() / is_word.sum()
    loss = output_loss(second, embedding, target, model.cfg.smoothing)
    return loss + model.cfg.r_drop * disagreement


def muon_matrices(model: Model) -> list[Tensor]:
    return [module.weight for module in model.modules() if isinstance(module, nn.Linear)]


def orthogonalise(x: Tensor) -> Tensor:
    """Push each singular value of (matrices, rows, columns) towards 1, by Newton-Schulz steps."""
    if x.shape[1] > x.shape[2]:
        return orthogonalise(x.mT).mT
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)).to(devices.fast_dtype())
    for _ in range(5):  # x ← 3.4445 x + (-4.775 G + 2.0315 G²) x, with G = x xᵀ
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x.float()


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with orthogonal updates (Jordan et al. 2024).

    torch's own always works in bfloat16, which a CPU without it emulates slowly.
    """

    def __init__(self, matrices: list[Tensor], weight_decay: float) -> None:
        groups = []
        for shape in sorted({matrix.shape for matrix in matrices}):
            groups.append({"params": [matrix for matrix in matrices if matrix.shape == shape]})
        super().__init__(groups, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices = group["params"]
            gradient = torch.stack([matrix.grad for matrix in matrices])
            momentum = self.state[matrices[0]].setdefault("momentum", torch.zeros_like(gradient))
            momentum.lerp_(gradient, 0.05)  # m ← 0.95 m + 0.05 g
            size = 0.2 * max(gradient.shape[1:]) ** 0.5  # an Adam update's: one rate serves both
            look_ahead = gradient.lerp(momentum, 0.95)  # Nesterov's 0.95 m + 0.05 g
            updates = size * orthogonalise(look_ahead)
            for matrix, update in zip(matrices, updates):
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.add_(update, alpha=-group["lr"])


def pixel_patches(sources: Sequence[Photo]) -> Tensor:
    """The demo's stand-in for a ViT: a 32 x 32 picture as its four quarters, (photos, 4, 768)."""
    brightness = (pixels.read(sources, 32, decoded_at=512) + 1) / 2
    return F.unfold(brightness, 16, stride=16).mT


# ------------------------------------- 8. Using a trained run -------------------------------------


def masked(cfg: Config, source: Sequence[str]) -> list[str]:
    return [colours.mask(line, cfg.src) if cfg.mask == "colours" else line for line in source]


class Inputs:
    """Turns tokenised sentences and photos into a Corpus."""

    def __init__(self, cfg: Config, subwords: tokenizers.Tokenizer, frozen: encoders.Frozen):
        self.cfg = cfg
        self.subwords = subwords
        self.frozen = frozen

    def ids(self, lines: Sequence[str]) -> list[list[int]]:
        encoded = self.subwords.encode_batch([" ".join(line.split()) for line in lines])
        for line, encoding in zip(lines, encoded):
            if len(encoding) > MAX_SUBWORDS:
                raise InputError(f"over {MAX_SUBWORDS} subwords in the sentence {line[:40]!r}…")
        return [[*encoding.ids, END] for encoding in encoded]

    def patches(self, sources: Sequence[Photo]) -> cache.Rows:
        if not sources:
            return torch.empty(0)
        if self.cfg.encoder == "pixels":
            return cache.of_any_photos("patches-pixels", sources, pixel_patches)
        return self.frozen.get(self.cfg.encoder, "photos").patch_rows(sources)

    def corpus(
        self, source: Sequence[str], target: Sequence[str], found: Sequence[Photo | None] = ()
    ) -> Corpus:
        with_a_photo = [line for line, photo in enumerate(found) if photo]
        photo_row = np.full(len(source), -1)
        photo_row[with_a_photo] = range(len(with_a_photo))
        patches = self.patches([photo for photo in found if photo])
        return Corpus(self.ids(masked(self.cfg, source)), self.ids(target), photo_row, patches)


class Look(NamedTuple):
    """How one sentence used its photo."""

    words: list[str]  # its subwords, and then the end mark
    gates: np.ndarray  # the mean of each word's λ
    attention: np.ndarray  # (words, patches)


class Translator:
    """A model with its vocabulary. `load(run)` gives one."""

    def __init__(self, model: Model, inputs: Inputs, words: typed.Words, folder: Path) -> None:
        self.model = model.to(devices.DEVICE)
        self.cfg = model.cfg
        self.inputs = inputs
        self.words = words
        self.folder = folder

    def __repr__(self) -> str:
        return f"<Translator {self.folder}, {self.cfg.src} to {self.cfg.tgt}>"

    def decode(self, corpus: Corpus) -> list[str]:
        """Translations, tokenised like the references. A blank line gives a blank line."""
        self.model.eval()
        beam = self.cfg.beam
        outputs = [""] * len(corpus.source)
        sources_only = replace(corpus, target=corpus.source)  # references must not shape batches
        batch_tokens = DECODING_TOKENS // max(beam, 5)
        for batch in progress(sources_only.batches(batch_tokens), "Translating"):
            lines = [line for line in batch if corpus.source[line] != [END]]
            if not lines:
                continue
            source = pad([corpus.source[line] for line in lines])
            with_photos = corpus.photos(lines)
            best = beam_search(self.model, source, with_photos, beam, self.cfg.length_penalty)
            for line, ids in zip(lines, best):
                outputs[line] = " ".join(self.inputs.subwords.decode(ids).split())
        return outputs

    def translate(
        self,
        sentences: str | Sequence[str],
        photos: Photo | Sequence[Photo | None] | None = None,
        first_line: int = 1,
    ) -> str | list[str]:
        """Lines as people type them, each with its photo or None. One text gives one text."""
        if isinstance(sentences, str):
            found = [photos] if isinstance(photos, Photo) else photos
            return self.translate_lines([sentences], found or (), first_line)[0]
        if isinstance(photos, Photo):
            photos = [photos] * len(sentences)
        return self.translate_lines(sentences, photos or (), first_line)

    def translate_lines(
        self, lines: Sequence[str], found: Sequence[Photo | None], first_line: int = 1
    ) -> list[str]:
        """Each sentence of a line is translated apart. An unreadable one is passed through."""
        data.check_lengths(lines, "the input", first_line)
        if found and len(found) != len(lines):
            raise InputError(f"{len(lines)} sentences, but {len(found)} lines of photos")
        self.require_sight(any(found))
        pieces = typed.pieces(lines, self.cfg.src, self.inputs.subwords, self.words, first_line)
        for piece in pieces:
            data.check_lengths([piece.tokenised], "the input", first_line + piece.line)
        source = [piece.tokenised for piece in pieces]
        own_photos = [found[piece.line] for piece in pieces] if found else ()
        outputs = self.decode(self.inputs.corpus(source, source, own_photos))
        for place, piece in enumerate(pieces):
            photo = found[piece.line] if found else None
            outputs[place] = self.put_back(piece, outputs[place], photo, first_line)
        readable = [typed.readable(output, self.cfg.tgt, self.words.casing) for output in outputs]
        return typed.as_lines(pieces, readable, len(lines), first_line)

    def put_back(
        self, piece: typed.Piece, output: str, photo: Photo | None, first_line: int
    ) -> str:
        """A placeholder that the search left out goes where the model finds it likeliest."""
        for lost in [placeholder for placeholder in piece.held if placeholder not in output]:
            note(f"line {first_line + piece.line}: check the place of {piece.held[lost]}")
            words = output.split()
            ways = [" ".join([*words[:n], lost, *words[n:]]) for n in range(len(words) + 1)]
            corpus = self.inputs.corpus([piece.tokenised] * len(ways), ways, [photo] * len(ways))
            output = ways[likeliest(self.model, corpus)]
        return output

    def require_sight(self, photos_given: bool) -> None:
        if photos_given and not self.model.patch_width:
            raise InputError("this is a text-only run, so it cannot use photos")

    # Does it look at the picture?

    @torch.no_grad()
    def looks(self, corpus: Corpus) -> Iterator[Look]:
        """For a corpus in which every sentence has a photo."""
        self.model.eval()
        for lines in files.batched(range(len(corpus.source)), GROUP_SIZE):
            source, _ = corpus.tensors(lines)
            (group,) = corpus.photos(lines)
            H_text = self.model.encode_text(source)
            H_attn, weights = self.model.attend(H_text, group.patches)
            gates = self.model.gate(H_text, H_attn).mean(2).cpu().numpy()
            for line, gate, attention in zip(lines, gates, weights.cpu().numpy()):
                ids = corpus.source[line]
                words = [self.inputs.subwords.decode([token]) or "(end)" for token in ids]
                yield Look(words, gate[: len(ids)], attention[: len(ids)])

    def look(self, sentence: str, photo: Photo, sheet: Path | str | None = None) -> Look:
        """Each word's gate and attention, for one sentence. `sheet` saves them as a picture."""
        self.require_sight(True)
        source = [moses.tokenise(sentence, self.cfg.src)]
        (look,) = self.looks(self.inputs.corpus(source, source, [photo]))
        if sheet:
            figures.sheet([figures.attention_row(photo, *look)], Path(sheet))
        return look

    def probe(
        self, text: data.Sentences, found: data.Photos, outputs: list[str], sheet: Path | None
    ) -> Row:
        """On the sentences with photos: the gate, and the scores with the photos shuffled."""
        lines = [line for line, photo in enumerate(found) if photo]
        paths = [photo for photo in found if photo]
        source = [text.source[line] for line in lines]
        target = [text.target[line] for line in lines]
        own = [outputs[line] for line in lines]
        corpus = self.inputs.corpus(source, target, paths)
        ring = np.random.default_rng(0).permutation(len(lines))
        neighbours = np.empty_like(ring)
        neighbours[ring] = np.roll(ring, 1)  # so that no sentence keeps its photo
        shuffled = self.decode(replace(corpus, photo_row=neighbours))
        looks = list(self.looks(corpus))
        if sheet:
            rows = [figures.attention_row(path, *look) for path, look in zip(paths[:5], looks)]
            figures.sheet(rows, sheet)
        row = {
            "BLEU": evaluate.corpus_bleu(own, target)[0],
            "BLEU, shuffled": evaluate.corpus_bleu(shuffled, target)[0],
            "mean gate": float(np.concatenate([look.gates for look in looks]).mean()),
        }
        return row | self.colour_scores(source, target, {"right": own, "right, shuffled": shuffled})

    def colour_scores(
        self, source: list[str], target: list[str], outputs: dict[str, list[str]]
    ) -> Row:
        cfg = self.cfg
        hides_colours = cfg.mask == "colours" or all(map(scenes.is_scene, source))
        if not (hides_colours and cfg.tgt in colours.WORDS):
            return {}
        return colours.accuracy(masked(cfg, source), target, outputs, cfg.src, cfg.tgt)

    # Scores

    def score(
        self, splits: dict[str, data.Sentences], found: dict[str, data.Photos], out: Path | None
    ) -> Row:
        """Every split but the training one."""
        trained_on = runs.read_seen(self.folder)
        scores = []
        probes = []
        for split, text in splits.items():
            if split == "train":
                continue
            paths = found.get(split, [])
            outputs = self.decode(self.inputs.corpus(text.source, text.target, paths))
            bleu, signature = evaluate.corpus_bleu(outputs, text.target)
            row: Row = {"split": split, "BLEU": bleu, "sentences": len(outputs)}
            row["with a photo"] = sum(map(bool, paths))
            row["also in train"] = runs.overlap(trained_on, data.sentence_digests(text), split)
            scores.append(row | self.colour_scores(text.source, text.target, {"right": outputs}))
            if any(paths):
                sheet = out / f"attention-{split}.png" if out else None
                probes.append({"split": split} | self.probe(text, paths, outputs, sheet))
            if out:
                files.write_lines(out / f"{split}.{self.cfg.tgt}", outputs)
                files.write_lines(out / f"references/{split}.{self.cfg.tgt}", text.target)
        system = "with photos" if found else "multimodal, but given no photos"
        results: Row = {"system": system if self.model.patch_width else "text only"}
        results |= {"scores": scores, "signature": signature}
        if probes:
            results["on the sentences with photos"] = probes
        return results

    def test(self, path: Path | str, images: Path | str = "", out: Path | str | None = None) -> Row:
        self.require_sight(bool(images))
        splits = data.read_parallel(path, self.cfg.src, self.cfg.tgt)
        splits.pop("train", None)
        if not splits:
            raise InputError(f"{path}: has no val or test split")
        found = data.find_photos(splits, images) if images else {}
        return self.score(splits, found, files.new_path(Path(out)) if out else None)


def load(
    run: Path | str, beam: int | None = None, length_penalty: float | None = None
) -> Translator:
    """A finished run, which decodes as it was trained to unless told otherwise."""
    weights, record = checkpoints.load_tensors(Path(run, "weights.safetensors"), "mnmt")
    values = record["config"] | encoders.still_there(record["folders"])
    decoding = {"beam": beam, "length_penalty": length_penalty}
    values |= {name: value for name, value in decoding.items() if value is not None}
    cfg = runs.known_settings(Config, values, run)
    subwords = tokenizers.Tokenizer.from_str(record["subwords"])
    patch_width = weights["W.weight"].shape[1] if "W.weight" in weights else 0
    model = Model(cfg, subwords.get_vocab_size(), patch_width)
    checkpoints.load_weights(model, weights, run)
    inputs = Inputs(cfg, subwords, encoders.Frozen(record["fingerprints"]))
    words = typed.Words(record["casing"], set(record.get("common", ())))
    return Translator(model.eval(), inputs, words, Path(run))


# ------------------------------------------ 9. Commands ------------------------------------------

NETWORK_SETTINGS = ("merges", "layers", "width", "feed_forward", "heads", "pre_norm", "copying")


def read_text(cfg: Config) -> tuple[Config, dict[str, data.Sentences]]:
    """Without --data, the config is pointed at the demo scenes."""
    if not cfg.data:
        folder = demos.folder("scenes")
        cfg = replace(cfg, data=str(folder), images=cfg.images or str(folder / "images"))
    if cfg.mask == "colours":
        colours.patterns(cfg.src)  # each refuses a language whose colours we do not know
        colours.patterns(cfg.tgt)
    splits = data.read_parallel(cfg.data, cfg.src, cfg.tgt)
    if not {"train", "val"} <= set(splits):
        raise InputError(f"{cfg.data}: training needs train and val in {cfg.src} and {cfg.tgt}")
    return cfg, splits


def training_pairs(text: data.Sentences, found: data.Photos) -> tuple[data.Sentences, data.Photos]:
    """The lines that have both sides."""
    lines = [line for line, pair in enumerate(zip(text.source, text.target)) if all(pair)]
    problems = data.half_blank(text)
    leave_out(problems, len(problems), len(lines) + len(problems), text.file)
    source = [text.source[line] for line in lines]
    target = [text.target[line] for line in lines]
    own_photos = [found[line] for line in lines] if found else []
    return replace(text, source=source, target=target), own_photos


def contents_of(splits: dict[str, data.Sentences], found: dict[str, data.Photos]) -> Row:
    """Digests that tell whether a run folder was started on the same inputs."""
    text = files.digest([(split.source, split.target) for split in splits.values()])
    paths = list(itertools.chain.from_iterable(found.values()))
    digest_of = photos.inspect([path for path in paths if path])
    digests = [digest_of[path] if path else None for path in paths]
    return {"text": text, "photos": files.digest(digests) if found else "none"}


def train_system(
    cfg: Config, splits: dict[str, data.Sentences], found: dict[str, data.Photos]
) -> Row:
    ending = "-images" if found else ""
    out = Path(cfg.out or f"runs/mnmt-{cfg.preset}-{cfg.src}-{cfg.tgt}{ending}")
    parent = load(cfg.init_from) if cfg.init_from else None
    if parent:
        inherited = (*NETWORK_SETTINGS, "encoder") if parent.model.patch_width else NETWORK_SETTINGS
        cfg = replace(cfg, **{name: getattr(parent.cfg, name) for name in inherited})
    cfg = runs.as_started(cfg, out)

    if found and not any(found["train"]):
        raise InputError(f"{cfg.images}: holds no photo of a training sentence")
    if found:
        counts = [f"{split} {sum(map(bool, own))} of {len(own)}" for split, own in found.items()]
        note(f"Multimodal. Sentences with a photo: {', '.join(counts)}")
    else:
        note("The text-only baseline: no --images")
    settings.note_departures(cfg, Paper, Additions)
    text, own_photos = training_pairs(splits["train"], found.get("train", []))

    frozen = parent.inputs.frozen if parent else encoders.Frozen({})
    uses_encoder = found and cfg.encoder != "pixels"
    fingerprints = frozen.fingerprints(photos=cfg.encoder if uses_encoder else "")
    contents = contents_of(splits, found) | fingerprints
    if parent:
        contents["run to start from"] = encoders.weights_digest(parent.model)
    with runs.claim(out, cfg, contents, __file__):
        if results := runs.earlier_results(out, needs=[out / "weights.safetensors"]):
            return results
        examples = data.sentence_digests(text)
        casing = data.usual_casing(cfg.data, cfg.src, cfg.tgt)
        common = placeholders.common_words(text.source)
        if cfg.copying:
            text, own_photos = with_placeholders(text, own_photos)
        if parent:
            subwords = parent.inputs.subwords
            casing = parent.words.casing | casing
            common = parent.words.common | common
        else:
            subwords = learn_subwords(masked(cfg, text.source) + text.target, cfg.merges)
        inputs = Inputs(cfg, subwords, frozen)
        for split in splits.values():
            inputs.ids(split.source + split.target)  # what is too long is refused before training
        training = inputs.corpus(text.source, text.target, own_photos)
        validation = inputs.corpus(splits["val"].source, splits["val"].target, found.get("val", ()))

        torch.manual_seed(cfg.seed)
        patch_width = training.patches[:1].shape[2] if found else 0
        model = Model(cfg, subwords.get_vocab_size(), patch_width)
        if parent:  # eqs. 2 to 4 start anew if it was text-only
            model.load_state_dict(parent.model.state_dict(), strict=False)
        translator = Translator(model, inputs, typed.Words(casing, common), out)
        note(f"{sum(x.numel() for x in model.parameters()):,} parameters, on {devices.DEVICE}")
        history = fit(model, training, validation, out)
        if RANK > 0:
            return {}

        runs.save_seen(out, examples, parent.folder if parent else None)
        checkpoints.save_tensors(
            out / "weights.safetensors",
            model.state_dict(),
            "mnmt",
            config=asdict(cfg),
            subwords=subwords.to_str(),
            casing=casing,
            common=sorted(common),
            folders=encoders.folders({"encoder": cfg.encoder if uses_encoder else ""}),
            fingerprints=fingerprints,
        )
        figures.curves(history, out / "curves.png")
        return runs.finish(out, translator.score(splits, found, out))


def train(cfg: Config | str | None = None, **changes: object) -> Row:
    """Train, or resume, then score. From Python: `train("quick", data="multi30k", epochs=3)`."""
    cfg, splits = read_text(Config.of(cfg, **changes))
    return train_system(cfg, splits, data.find_photos(splits, cfg.images) if cfg.images else {})


@dataclass(frozen=True)
class Systems:
    """What to compare with the text-only system."""

    images: tuple[str, ...] = ()  # NAME=FOLDER for each system with images
    seeds: int = 5  # runs of each system
    clip: str = evaluate.CLIP  # the model for CLIPScore; "" for none


@dataclass(frozen=True)
class Experiment(Text, Systems, Paper, Additions, settings.Settings):
    def one_system(self) -> Config:
        own = {field.name for field in fields(Systems)}
        return Config(**{name: value for name, value in vars(self).items() if name not in own})

    def folders(self) -> dict[str, str]:
        folders: dict[str, str] = {}
        for item in self.images:
            name, _, folder = item.partition("=")
            if not (re.fullmatch(r"[\w-]+", name) and folder) or name in ("text", *folders):
                raise InputError(
                    "give --images as NAME=FOLDER, with distinct names other than text"
                )
            folders[name] = folder
        return folders


Experiment.presets = settings.presets_for(Experiment, Config.presets, without="images")


def experiment(cfg: Experiment | str | None = None, **changes: object) -> Row:
    """The paper's tables: text only, against a system for each folder. Finished runs are reused."""
    cfg = Experiment.of(cfg, **changes)
    cfg.require(positive="seeds")
    folders = cfg.folders()
    base, splits = read_text(cfg.one_system())
    if not cfg.data:
        folders = {"original": base.images} | folders
    found = data.shared_photos({name: data.find_photos(splits, x) for name, x in folders.items()})
    out = Path(cfg.out or f"runs/experiment-{cfg.preset}")
    systems: dict[str, list[Path]] = {}
    for name in ("text", *folders):
        for seed in range(cfg.seed, cfg.seed + cfg.seeds):
            run = out / f"{name}-{seed}"
            systems.setdefault(name, []).append(run)
            one = replace(base, images=folders.get(name, ""), seed=seed, out=str(run))
            train_system(one, splits, found.get(name, {}))
    if RANK > 0:
        return {}
    clip = cfg.clip if cfg.data or cfg.clip != evaluate.CLIP else ""  # the demo downloads nothing
    return evaluate.compare_translators(systems) | evaluate.clip_table(clip, splits, found, cfg.src)


def test(
    run: Path,
    data_: cli.DataFlag,
    images: str = "",
    out: Path | None = None,
    beam: int | None = None,
    length_penalty: float | None = None,
) -> Row:
    """Score a trained run on any parallel text. --out, a new folder, receives the translations."""
    return load(run, beam, length_penalty).test(data_, images, out)


def translate(
    run: Path,
    input: Path | None = None,
    images: Path | None = None,
    beam: int | None = None,
    length_penalty: float | None = None,
) -> Iterable[str]:
    """Translate --input or standard input as it arrives, a line for each line.

    --images lists a photo, or a blank, for each line.
    """
    translator = load(run, beam, length_penalty)
    lines: Iterable[str] = files.stream_lines(input)
    found: data.Photos = []
    if images:  # the two lists must be known to line up before anything is printed
        lines = list(lines)
        found = data.listed_photos(images, lines)
    done = 0
    for batch in streams.ready_batches(lines, 4096):
        yield from translator.translate_lines(batch, found[done : done + len(batch)], done + 1)
        done += len(batch)


def main() -> None:
    cli.run(__doc__, train, test, translate, experiment)


if __name__ == "__main__":
    main()
