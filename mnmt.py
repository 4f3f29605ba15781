"""Multimodal translation (Yuasa et al. 2023): translate a caption with the help of its photo.

python mnmt.py [--data PATH] [--images DIR] [--preset quick|paper|demo] [--out RUN]    train, then score
python mnmt.py test --run RUN --data PATH [--images DIR]
python mnmt.py translate --run RUN [--input FILE] [--images LIST]
python mnmt.py experiment [--data PATH] --images original=DIR converted=DIR --seeds 5 --out DIR
"""

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import tokenizers
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    import data
    import evaluate
else:
    from . import data, evaluate

PAD, START, END, UNKNOWN = range(4)
Photos = list[Path | None]  # for each sentence


@dataclass(frozen=True)
class Config:
    preset: Literal["quick", "paper", "demo"] = "paper"  # sets the other defaults: quick with --data, demo without
    data: str = ""  # a folder of train.en, train.de, val.*, test*.*, or the multi30k/dataset repository
    src: str = "en"  # source language
    tgt: str = "de"  # target language
    images: str = ""  # a folder of photos; without one, the text-only baseline is trained
    out: str = ""  # the run folder; by default under runs/
    seed: int = 1  # of the weights, the batches and the dropout
    mask: Literal["none", "colours"] = "none"  # hide the source's colour words, so that only the photo can tell
    # The model
    merges: int = 10_000  # of the byte-pair encoding that both languages share
    layers: int = 4  # in the encoder, and in the decoder
    width: int = 128  # of every word's vector
    feed_forward: int = 256  # hidden units
    heads: int = 4  # of the Transformer's attention; selective attention has one
    pre_norm: bool = False  # normalise before each sublayer, not after it
    encoder: str = "google/vit-base-patch16-384"  # the frozen image model: a hub id, a folder, or "pixels"
    # Training
    dropout: float = 0.3  # on embeddings and on each sublayer's output
    image_dropout: float = 0.1  # on image features and on selective attention
    smoothing: float = 0.1  # label smoothing
    r_drop: float = 0.0  # weight of the agreement between two dropout passes; doubles the work
    both_ways: float = 0.0  # the first share of the epochs also translates target to source
    optimiser: Literal["adam", "muon"] = "adam"  # muon orthogonalises the matrices' updates; the rest use Adam
    lr: float = 5e-3  # peak learning rate
    warmup: int = 2000  # updates
    decay: Literal["inverse_sqrt", "linear"] = "inverse_sqrt"  # linear falls to 0 over the last 60% of training
    weight_decay: float = 0.0  # decoupled, on the matrices
    batch_tokens: int = 8192  # padded tokens in an update, over all processes
    epochs: int = 1000  # at most
    updates: int = 8000  # stop after the epoch that reaches this many; 0 for no limit
    patience: int = 10  # stop after this many epochs without a better validation loss; 0 never does
    average: int = 10  # last epochs whose weights are averaged
    # Decoding
    beam: int = 5  # hypotheses kept
    length_penalty: float = 0.8  # a hypothesis scores log p / length ** this

    def __post_init__(self) -> None:
        positive = "layers width feed_forward heads lr warmup batch_tokens epochs average beam"
        data.require(self, positive, "dropout image_dropout smoothing")
        if self.width % (2 * self.heads) or self.src == self.tgt:
            raise data.InputError("--width must be a multiple of twice --heads, and --src must differ from --tgt")


PAPER = Config()
QUICK = replace(
    PAPER, preset="quick", pre_norm=True, encoder="facebook/dinov2-small", dropout=0.15, both_ways=0.5,
    optimiser="muon", lr=7e-3, warmup=150, decay="linear", weight_decay=0.1, batch_tokens=4096, epochs=24, updates=0,
    patience=0, average=5,
)  # fmt: skip
DEMO = replace(
    QUICK, preset="demo", layers=2, width=64, feed_forward=128, encoder="pixels", both_ways=0.0, dropout=0.1, warmup=30,
    batch_tokens=1024, epochs=16, average=2,
)  # fmt: skip
PRESETS = {"quick": QUICK, "paper": PAPER, "demo": DEMO}

# ---------------------------------------------------- Transformer ----------------------------------------------------


@functools.cache
def dropout_masks(rate: float, dtype: torch.dtype) -> Tensor:
    return ((torch.rand(2**24, generator=torch.Generator().manual_seed(0)) >= rate) / (1 - rate)).to(dtype)


def dropout(x: Tensor, rate: float, training: bool) -> Tensor:
    """A CPU draws random numbers slowly, so there the mask is a random window on one long mask, drawn once."""
    if not (training and rate):
        return x
    if x.is_cuda or x.numel() > 2**23:
        return F.dropout(x, rate)
    start = int(torch.randint(2**23, ()))
    return x * dropout_masks(rate, x.dtype)[start : start + x.numel()].view(x.shape)


def positions(first: int, count: int, width: int, device: torch.device) -> Tensor:
    """Sinusoids, (count, width)."""
    rates = 10_000 ** -torch.linspace(0, 1, width // 2, device=device)
    angles = torch.arange(first, first + count, device=device)[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], 1)


class Attention(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.heads = cfg.heads
        self.q, self.kv, self.out = (nn.Linear(cfg.width, n * cfg.width) for n in (1, 2, 1))

    def keys_values(self, x: Tensor) -> Tensor:
        split = self.kv(x).unflatten(2, (2, self.heads, -1))
        return split.permute(2, 0, 3, 1, 4).contiguous()  # (2, batch, heads, words, head width)

    def forward(self, x: Tensor, keys_values: Tensor, bias: Tensor | None) -> Tensor:
        """`bias` is -inf where a word may not look. In beam search a sentence's hypotheses share `keys_values`."""
        k, v = keys_values
        q = self.q(x).view(len(k), -1, self.heads, k.shape[3]).transpose(1, 2)  # (batch, heads, words, head width)
        scores = q * k.shape[3] ** -0.5 @ k.mT  # written out: on short sentences, torch's fused CPU kernel is slower
        weights = (scores if bias is None else scores + bias.to(scores.dtype)).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).reshape(x.shape))


class Layer(nn.Module):
    """Self-attention, then in the decoder attention to the source, then a feed-forward network."""

    def __init__(self, cfg: Config, decoder: bool) -> None:
        super().__init__()
        self.cfg = cfg
        self.own = Attention(cfg)
        if decoder:
            self.cross = Attention(cfg)
        self.feed_forward = nn.Sequential(
            nn.Linear(cfg.width, cfg.feed_forward), nn.ReLU(), nn.Linear(cfg.feed_forward, cfg.width)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(cfg.width) for _ in range(2 + decoder))

    def before(self, sublayer: int, x: Tensor) -> Tensor:
        return self.norms[sublayer](x) if self.cfg.pre_norm else x

    def after(self, sublayer: int, x: Tensor, update: Tensor) -> Tensor:
        x = x + dropout(update, self.cfg.dropout, self.training)
        return x if self.cfg.pre_norm else self.norms[sublayer](x)

    def forward(
        self, x: Tensor, bias: Tensor | None, source: tuple[Tensor, Tensor] | None = None, past: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Also returns the keys and values so far, to pass as `past` with the next word."""
        h = self.before(0, x)
        seen = self.own.keys_values(h) if past is None else torch.cat([past, self.own.keys_values(h)], 3)
        x = self.after(0, x, self.own(h, seen, bias))
        if source is not None:
            x = self.after(1, x, self.cross(self.before(1, x), *source))
        return self.after(-1, x, self.feed_forward(self.before(-1, x))), seen


# ------------------------------------------- The translator: eqs. 1 to 5 --------------------------------------------


class Model(nn.Module):
    def __init__(self, cfg: Config, vocabulary: int, patch_width: int = 0) -> None:
        super().__init__()
        self.cfg, width = cfg, cfg.width
        self.embedding = nn.Embedding(vocabulary, width)  # shared by source, target and output
        self.encoder = nn.ModuleList(Layer(cfg, decoder=False) for _ in range(cfg.layers))
        self.decoder = nn.ModuleList(Layer(cfg, decoder=True) for _ in range(cfg.layers))
        self.encoder_norm, self.decoder_norm = (nn.LayerNorm(width) if cfg.pre_norm else nn.Identity() for _ in "ed")
        if patch_width:
            self.W = nn.Linear(patch_width, width, bias=False)
            self.query, self.key, self.value, self.mix, self.U, self.V = (nn.Linear(width, width) for _ in range(6))
        nn.init.normal_(self.embedding.weight, std=width**-0.5)
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear):
                gain = {"q": 0.5, "kv": 0.75}.get(name.rpartition(".")[2], 1) ** 0.5  # as fairseq starts attention
                nn.init.xavier_uniform_(module.weight, gain)

    def embed(self, tokens: Tensor, first: int = 0) -> Tensor:
        width = self.cfg.width
        x = self.embedding(tokens) * width**0.5 + positions(first, tokens.shape[1], width, tokens.device)
        return dropout(x, self.cfg.dropout, self.training)  # (batch, words, width)

    def encode_text(self, source: Tensor) -> Tensor:
        """Eq. 1: H_text = TransformerEncoder(source)."""
        x, bias = self.embed(source), padding_bias(source)
        for layer in self.encoder:
            x, _ = layer(x, bias)
        return self.encoder_norm(x)  # (batch, words, width)

    def project_image(self, patches: Tensor) -> Tensor:
        """Eq. 2: H_img = W · ViT(image). The frozen ViT's output comes from the feature cache."""
        return self.W(patches)  # (batch, rows, width)

    def selective_attention(self, text: Tensor, patches: Tensor) -> tuple[Tensor, Tensor]:
        """Eq. 3: H_attn = softmax(Q Kᵀ / √d) V, with Q from H_text, and K and V from H_img. Also gives the weights.

        A photo has far more patches than a sentence has words, so we never project the patches x. For the keys,
        q · (Wk W x) = (q Wk W) · x, and their bias cancels in the softmax. For the values, the projection is linear,
        so it can follow the weighted sum.
        """
        patches = dropout(patches, self.cfg.image_dropout, self.training)  # (batch, patches, patch width)
        query = self.query(text) / self.cfg.width**0.5 @ self.key.weight @ self.W.weight  # (batch, words, patch width)
        weights = (query @ patches.mT).softmax(-1)  # (batch, words, patches)
        kept = dropout(weights, self.cfg.image_dropout, self.training)
        values = self.project_image(kept @ patches) @ self.value.weight.T + kept.sum(-1, keepdim=True) * self.value.bias
        return self.mix(values), weights  # (batch, words, width)

    def gate(self, text: Tensor, attended: Tensor) -> Tensor:
        """Eq. 4: λ = sigmoid(U H_text + V H_attn). Each word decides how much of the image to take."""
        return torch.sigmoid(self.U(text) + self.V(attended))  # (batch, words, width)

    def gated_fusion(self, text: Tensor, attended: Tensor, gate: Tensor) -> Tensor:
        """Eq. 5: H = (1 - λ) H_text + λ H_attn."""
        return (1 - gate) * text + gate * attended

    def encode(self, source: Tensor, photos: Iterable[tuple[Tensor, Tensor]] = ()) -> Tensor:
        """Eqs. 1 to 5. `photos` gives (rows of the batch, their patches) a few at a time. Other rows keep λ = 0."""
        text = self.encode_text(source)
        if parts := [(rows, self.selective_attention(text[rows], patches)[0]) for rows, patches in photos]:
            rows, attended = map(torch.cat, zip(*parts))
            fused = self.gated_fusion(text[rows], attended, self.gate(text[rows], attended))
            text = text.index_copy(0, rows, fused.to(text.dtype))
        return text

    def source_memory(self, encoded: Tensor) -> list[Tensor]:
        return [layer.cross.keys_values(encoded) for layer in self.decoder]  # type: ignore[operator, union-attr]

    def decode(
        self, target: Tensor, memory: list[Tensor], source_bias: Tensor, past: list[Tensor] | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """A whole target at once, or with `past` one more word of it."""
        x, seen = self.embed(target, past[0].shape[3] if past else 0), []
        causal = None if past else x.new_full((x.shape[1], x.shape[1]), -math.inf).triu(1)
        for i, layer in enumerate(self.decoder):
            x, keys_values = layer(x, causal, (memory[i], source_bias), past[i] if past else None)
            seen.append(keys_values)
        return self.decoder_norm(x), seen  # (batch, words, width)

    def forward(self, source: Tensor, target: Tensor, photos: Iterable[tuple[Tensor, Tensor]] = ()) -> Tensor:
        """The vector that predicts each target word from the words before it."""
        before = F.pad(target[:, :-1], (1, 0), value=START)
        return self.decode(before, self.source_memory(self.encode(source, photos)), padding_bias(source))[0]


def padding_bias(tokens: Tensor) -> Tensor:
    return torch.where(tokens == PAD, -math.inf, 0.0)[:, None, None]  # (batch, 1, 1, words)


# ------------------------------------------------ Loss and optimiser ------------------------------------------------


@torch.no_grad()
def output_loss(hidden: Tensor, embedding: Tensor, target: Tensor, cfg: Config) -> tuple[Tensor, Tensor, Tensor]:
    """The output layer and its label-smoothed cross-entropy, summed over words, with the gradients by hand.

    hidden: (dropout passes, words, width). Returns the loss without smoothing, and the smoothed loss's gradients
    for `hidden` and `embedding`. The logits' gradient is p - (1 - ε) onehot - ε / vocabulary, so a few words can be
    done at a time and the (words, vocabulary) matrix never leaves the processor's cache. R-Drop adds the KL
    divergence from the other pass's p, held constant, whose gradient is p - p_other.
    """
    real = (target != PAD)[:, None]  # (words, 1)
    hidden, weight = (hidden * real).to(data.fast_dtype()), embedding.to(data.fast_dtype())
    likelihoods, to_hidden, to_embedding = [], [], torch.zeros_like(embedding)
    size = len(target) if hidden.is_cuda else 512 // len(hidden)
    for h, words in zip(hidden.split(size, 1), target.split(size)):
        p = (h @ weight.T).softmax(-1)  # (passes, words, vocabulary)
        index = words[:, None].expand(len(h), -1, 1)
        likelihoods.append(p.gather(2, index).float())
        error = p.lerp(p.flip(0), -cfg.r_drop) if len(h) == 2 else p
        error.scatter_(2, index, (error.gather(2, index).float() - (1 - cfg.smoothing)).to(p.dtype))
        to_hidden.append(error @ weight)
        to_embedding += error.flatten(0, 1).T @ h.flatten(0, 1)
    to_embedding -= cfg.smoothing / len(weight) * hidden.float().sum((0, 1))
    loss = -(torch.cat(likelihoods, 1).clamp_min(1e-30).log() * real).sum()
    return loss, (torch.cat(to_hidden, 1) - cfg.smoothing * embedding.mean(0)) * real, to_embedding


def backward(model: Model, source: Tensor, target: Tensor, photos: Iterable[tuple[Tensor, Tensor]] = ()) -> Tensor:
    """Leave the gradient of the mean loss in the model's parameters, and return that loss."""
    model.zero_grad(set_to_none=False)
    passes = 2 if model.cfg.r_drop else 1
    photos = ((rows + i * len(source), patches) for rows, patches in photos for i in range(passes))
    with data.autocast():
        hidden = model(source.repeat(passes, 1), target.repeat(passes, 1), photos).view(passes, target.numel(), -1)
    loss, to_hidden, to_embedding = output_loss(hidden, model.embedding.weight, target.flatten(), model.cfg)
    words = passes * (target != PAD).sum()
    torch.autograd.backward([hidden, model.embedding.weight], [to_hidden / words, to_embedding / words])
    return loss / words


def learning_rate(cfg: Config, update: int, done: float) -> float:
    """At update 1, 2, ..., when the share `done` of the epochs has passed."""
    rising = 1e-7 + (cfg.lr - 1e-7) * update / cfg.warmup
    falling = math.sqrt(cfg.warmup / update) if cfg.decay == "inverse_sqrt" else min(1, (1 - done) / 0.6)
    return min(rising, cfg.lr * falling)


def orthogonalise(x: Tensor) -> Tensor:
    """Push every singular value of (matrices, rows, columns) towards 1, by five Newton-Schulz steps."""
    if x.shape[1] > x.shape[2]:
        return orthogonalise(x.mT).mT
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)).to(data.fast_dtype())
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.float()


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with orthogonal updates (Jordan et al. 2024). Unlike torch's, it does equal shapes at once."""

    def __init__(self, matrices: list[Tensor], weight_decay: float) -> None:
        shapes = sorted({p.shape for p in matrices})
        groups = [{"params": [p for p in matrices if p.shape == shape]} for shape in shapes]
        super().__init__(groups, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices, lr = group["params"], group["lr"]
            gradient = torch.stack([p.grad for p in matrices])
            momentum = self.state[matrices[0]].setdefault("momentum", torch.zeros_like(gradient)).lerp_(gradient, 0.05)
            size = 0.2 * max(gradient.shape[1:]) ** 0.5  # that of an Adam update, so that one learning rate serves both
            update = size * orthogonalise(gradient.lerp(momentum, 0.95)).contiguous()
            torch._foreach_mul_(matrices, 1 - lr * group["weight_decay"])
            torch._foreach_add_(matrices, update.unbind(), alpha=-lr)


def make_optimisers(model: Model) -> dict[str, torch.optim.Optimizer]:
    cfg = model.cfg
    for p in model.parameters():
        p.grad = torch.zeros_like(p)  # a batch without photos gives the fusion layers a gradient of zero
    matrices = [m.weight for m in model.modules() if isinstance(m, nn.Linear) and cfg.optimiser == "muon"]
    rest = [p for p in model.parameters() if not any(p is matrix for matrix in matrices)]
    groups = [{"params": [p for p in rest if p.ndim == n], "weight_decay": cfg.weight_decay * (n == 2)} for n in (1, 2)]
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
    return {"adam": adam, "muon": Muon(matrices, cfg.weight_decay)} if matrices else {"adam": adam}


# ----------------------------------------------------- Training -----------------------------------------------------


def update_weights(model: Model, optimisers: dict[str, torch.optim.Optimizer], lr: float) -> None:
    data.average_gradients(model.parameters())
    for optimiser in optimisers.values():
        for group in optimiser.param_groups:
            group["lr"] = lr
        optimiser.step()


@torch.no_grad()
def validation_loss(model: Model, corpus: "Corpus") -> float:
    """The smoothed cross-entropy of a word."""
    model.eval()
    losses, criterion = [], nn.CrossEntropyLoss(ignore_index=PAD, reduction="sum", label_smoothing=model.cfg.smoothing)
    for lines in corpus.batches(2048):
        source, target = corpus.tensors(lines)
        with data.autocast():
            logits = model(source, target, corpus.photos(lines, data.fast_dtype())) @ model.embedding.weight.T
            losses.append(criterion(logits.flatten(0, 1), target.flatten()))
    return float(torch.stack(losses).sum()) / sum(map(len, corpus.target))


def fit(model: Model, training: "Corpus", validation: "Corpus", folder: Path) -> list[data.Row]:
    """Train, and leave the average of the last epochs' weights in the model."""
    cfg, optimisers = model.cfg, make_optimisers(model)
    run = data.Checkpoint(folder, cfg.seed, model=model, **optimisers)
    recent = run.extra.setdefault("recent", [])
    backward_pass = backward_on(model)
    for epoch, order in run.epochs("translation", cfg.epochs):
        update = int(run.history[-1]["updates"]) if epoch else 0
        stale = epoch - 1 - np.argmin([row["val loss"] for row in run.history]) if epoch else 0
        if 0 < cfg.updates <= update or 0 < cfg.patience <= stale:
            break
        model.train()
        corpus = training.both_ways() if epoch < cfg.both_ways * cfg.epochs else training
        batches, losses = data.my_share(corpus.batches(cfg.batch_tokens // data.WORLD, order)), []
        for step, lines in enumerate(data.progress(batches, "batches")):
            losses.append(backward_pass(corpus, lines))
            update += 1
            update_weights(model, optimisers, learning_rate(cfg, update, (epoch + step / len(batches)) / cfg.epochs))
        recent[:] = [*recent, data.snapshot(model)][-cfg.average :]
        row = {"loss": torch.stack(losses).mean(), "val loss": validation_loss(model, validation), "updates": update}
        run.log("translation", epoch, row)
    model.load_state_dict({name: torch.stack([weights[name] for weights in recent]).mean(0) for name in recent[0]})
    return run.history


# ---------------------------------------------------- Beam search ----------------------------------------------------


@torch.inference_mode()
def beam_search(model: Model, source: Tensor, photos: Iterable[tuple[Tensor, Tensor]] = ()) -> list[list[int]]:
    """The best translation of each sentence. A sentence leaves the batch once no open hypothesis can beat its best."""
    beam, penalty, device = model.cfg.beam, model.cfg.length_penalty, source.device
    memory, bias, past = model.source_memory(model.encode(source, photos)), padding_bias(source), None
    limit = 2 * (source != PAD).sum(1) + 10  # (sentences,) most tokens, END included
    active = torch.arange(len(source), device=device)  # the sentences still searched
    tokens = torch.full((len(source), 1, 1), START, device=device)  # (sentences, hypotheses, length)
    scores = torch.zeros(len(source), 1, device=device)  # (sentences, hypotheses) log-probabilities
    best_score = torch.full((len(source),), -math.inf, device=device)
    best = torch.full((len(source), int(limit.max())), END, device=device)
    while len(active):
        count, hypotheses, length = tokens.shape
        hidden, past = model.decode(tokens[..., -1].reshape(-1, 1), memory, bias, past)
        next_scores, next_words = likeliest_words(hidden[:, 0], model.embedding.weight, beam)  # column 0 is END
        next_scores = scores[..., None] + next_scores.view(count, hypotheses, -1)

        ended, which = (next_scores[..., 0] / length**penalty).max(1)
        better = torch.nonzero(ended > best_score[active])[:, 0]
        best_score[active[better]] = ended[better]
        best[active[better], : length - 1] = tokens[better, which[better], 1:]

        continued = next_scores[..., 1:].flatten(1)  # (sentences, hypotheses * words)
        scores, chosen = continued.topk(min(beam, continued.shape[1]))
        going = torch.nonzero((scores[:, 0] / limit**penalty > best_score[active]) & (length < limit))[:, 0]
        parents = (going[:, None] * hypotheses + chosen[going] // next_words.shape[1]).flatten()
        words = next_words.view(count, -1).gather(1, chosen)[going]
        tokens = torch.cat([tokens.flatten(0, 1)[parents].view(*words.shape, length), words[..., None]], 2)
        scores, past = scores[going], [seen.index_select(1, parents) for seen in past]
        if len(going) < count:
            active, limit, bias, memory = active[going], limit[going], bias[going], [m[:, going] for m in memory]
    return [ids[: ids.index(END)] for ids in best.tolist()]


def largest(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`x.topk(k)`, several times faster on long rows: the k largest lie in the k blocks with the largest maxima."""
    whole = x.shape[1] // 64 * 64
    best = x[:, :whole].unflatten(1, (whole // 64, 64)).amax(2).topk(min(k, whole // 64)).indices  # (rows, k)
    inside, rest = torch.arange(64, device=x.device), torch.arange(whole, x.shape[1], device=x.device)
    candidates = torch.cat([(64 * best[..., None] + inside).flatten(1), rest.expand(len(x), -1)], 1)
    values, places = x.gather(1, candidates).topk(k)
    return values, candidates.gather(1, places)


def likeliest_words(hidden: Tensor, embedding: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For each hypothesis: the log-probabilities of END and of the `count` likeliest words, and those words."""
    scores, words = [], []
    for part in hidden.split(len(hidden) if hidden.is_cuda else 256):
        log_p = evaluate.dot_products(part, embedding).log_softmax(1)  # (hypotheses, vocabulary)
        top, found = largest(log_p[:, UNKNOWN + 1 :], min(count, len(embedding) - UNKNOWN - 1))
        scores.append(torch.cat([log_p[:, END, None], top], 1))
        words.append(found + UNKNOWN + 1)
    return torch.cat(scores), torch.cat(words)


# ------------------------------------------------------ Batches ------------------------------------------------------


@dataclass
class Corpus:
    """Sentences as subword ids that end in END, with the patch features of those that have a photo."""

    source: list[list[int]]
    target: list[list[int]]
    photo: np.ndarray  # for each sentence its row of `patches`, or -1
    patches: Any = None  # indexed by rows, gives (rows, patches, patch width)

    def batches(self, tokens: int, order: torch.Generator | None = None) -> list[list[int]]:
        """Sentences of like length go together, so that little is padding."""
        lines = torch.randperm(len(self.source), generator=order).tolist() if order else range(len(self.source))
        batches: list[list[int]] = [[]]
        longest = 0
        for i in sorted(lines, key=lambda i: (len(self.target[i]), len(self.source[i]))):
            length = max(len(self.source[i]), len(self.target[i]))
            if batches[-1] and (len(batches[-1]) + 1) * max(longest, length) > tokens:
                batches.append([])
                longest = 0
            batches[-1].append(i)
            longest = max(longest, length)
        return [batches[i] for i in torch.randperm(len(batches), generator=order)] if order else batches

    def tensors(self, lines: Sequence[int]) -> tuple[Tensor, Tensor]:
        return pad([self.source[i] for i in lines]), pad([self.target[i] for i in lines])

    def photos(self, lines: Sequence[int], dtype: torch.dtype = torch.float32) -> Iterable[tuple[Tensor, Tensor]]:
        """What `Model.encode` takes. On a CPU, a few photos at a time stay in the processor's cache."""
        photo = self.photo[list(lines)]
        for rows in data.batched(np.flatnonzero(photo >= 0).tolist(), 512 if data.DEVICE.type == "cuda" else 16):
            yield data.to_device(torch.tensor(rows)), self.patches[photo[list(rows)]].to(dtype)

    def both_ways(self) -> "Corpus":
        return Corpus(self.source + self.target, self.target + self.source, np.tile(self.photo, 2), self.patches)


def pad(sentences: list[list[int]]) -> Tensor:
    longest = max(map(len, sentences))
    return data.to_device(torch.from_numpy(np.array([ids + [PAD] * (longest - len(ids)) for ids in sentences])))


def replayed(step: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A small model keeps a GPU waiting for Python, so record its kernels once for each input shape and replay them."""
    if data.DEVICE.type != "cuda":
        return step
    graphs: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def replay(*inputs: Tensor) -> Tensor:
        shapes = tuple(x.shape for x in inputs)
        if shapes not in graphs:
            graph, slots = torch.cuda.CUDAGraph(), [x.clone() for x in inputs]
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                step(*slots)  # libraries choose their kernels on a first, ordinary call
                graph.capture_begin(pool)
                graphs[shapes] = graph, slots, step(*slots)
                graph.capture_end()
            torch.cuda.current_stream().wait_stream(stream)
        graph, slots, output = graphs[shapes]
        for slot, x in zip(slots, inputs):
            slot.copy_(x)
        graph.replay()
        return output.clone()

    return replay


def backward_on(model: Model) -> Callable[[Corpus, list[int]], Tensor]:
    """`backward` for some lines of a corpus. Batches with photos vary too much in shape to be replayed."""
    text_only = replayed(functools.partial(backward, model))

    def run(corpus: Corpus, lines: list[int]) -> Tensor:
        if corpus.patches is None:
            return text_only(*corpus.tensors(lines))
        return backward(model, *corpus.tensors(lines), corpus.photos(lines, data.fast_dtype()))

    return run


# -------------------------------------------------- A trained run ---------------------------------------------------


def learn_subwords(lines: list[str], merges: int) -> tokenizers.Tokenizer:
    subwords = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    subwords.pre_tokenizer, subwords.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    special = ["<pad>", "<s>", "</s>", "<unk>"]
    size = len(special) + len(set("".join(lines)) | {" "}) + merges
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, special_tokens=special, show_progress=False)
    subwords.train_from_iterator(lines, trainer)
    return subwords


def complete_pairs(text: data.Sentences) -> list[int]:
    """The lines to train on: those with both sides."""
    sides = [(bool(source), bool(target)) for source, target in zip(text.source, text.target)]
    halves = [f"{text.file}, line {i + 1}: one language is blank" for i, pair in enumerate(sides) if sum(pair) == 1]
    data.leave_out(halves, len(halves), sum(map(any, sides)), text.file)
    return [i for i, pair in enumerate(sides) if all(pair)]


def usual_casing(path: Path | str, language: str) -> dict[str, str]:
    """lowercase word -> how the training text usually writes it inside a sentence."""
    file = data.text_files(Path(path))["train"][language]
    raw = file.parent.parent / f"raw/train.{language}.gz"
    lines = data.read_lines(raw if ".tok." in file.name and raw.exists() else file)
    counts = Counter(word for line in lines for word in re.findall(r"\w+", line)[1:])
    usual = {word.lower(): word for word, _ in reversed(counts.most_common())}
    return {lower: word for lower, word in usual.items() if lower != word}


def hide(cfg: Config, source: list[str]) -> list[str]:
    return [evaluate.mask_colours(line, cfg.src) for line in source] if cfg.mask == "colours" else source


def pixel_patches(images: Sequence[Image.Image]) -> Tensor:
    """The demo's stand-in for a ViT: a 32 x 32 picture as its four quarters, (images, 4, 768)."""
    pixels = torch.from_numpy(np.array([data.square(image, 32) for image in images])).permute(0, 3, 1, 2) / 255
    return F.unfold(pixels, 16, stride=16).mT


@dataclass
class Translator:
    """A model with its vocabulary. `load(run)` gives one."""

    cfg: Config
    subwords: tokenizers.Tokenizer
    casing: dict[str, str]
    model: Model = None  # type: ignore[assignment]

    @functools.cached_property
    def image_encoder(self) -> evaluate.Encoder:
        return evaluate.Encoder(self.cfg.encoder)

    def patches(self, paths: Sequence[Path]) -> evaluate.Features:
        pixels = self.cfg.encoder == "pixels"
        encode = pixel_patches if pixels else self.image_encoder.patches
        name = "pixels" if pixels else self.image_encoder.identity("photos")
        return evaluate.cached(f"patches-{name}", paths, lambda part: encode(data.in_threads(data.read_photo, part)))

    def corpus(self, source: list[str], target: list[str], photos: Sequence[Path | None] = ()) -> Corpus:
        sides = [[" ".join(line.split()) for line in side] for side in (hide(self.cfg, source), target)]
        ids = [[line.ids + [END] for line in self.subwords.encode_batch(side)] for side in sides]
        lines = [i for i, path in enumerate(photos) if path]
        rows = np.full(len(source), -1)
        rows[lines] = range(len(lines))
        return Corpus(ids[0], ids[1], rows, self.patches([path for path in photos if path]) if lines else None)

    def decode(self, corpus: Corpus) -> list[str]:
        """Translations, tokenised like the references. A blank line gives a blank line."""
        self.model.eval()
        result = [""] * len(corpus.source)
        sources_only = replace(corpus, target=corpus.source)  # the references must not even shape the batches
        for batch in data.progress(sources_only.batches(16384 if data.DEVICE.type == "cuda" else 3072), "Translating"):
            if lines := [i for i in batch if len(corpus.source[i]) > 1]:
                for i, ids in zip(lines, beam_search(self.model, sources_only.tensors(lines)[0], corpus.photos(lines))):
                    result[i] = " ".join(self.subwords.decode(ids).split())
        return result

    def translate(self, sentences: Sequence[str], photos: Sequence[Path | str | None] = ()) -> list[str]:
        """Readable translations of sentences as people type them, each with its photo or None."""
        data.check_lengths(sentences, "the input")
        if photos and len(photos) != len(sentences):
            raise data.InputError(f"{len(sentences)} sentences, but {len(photos)} lines of photos")
        self.check_sees(any(photos))
        source = [data.tokenise(line, self.cfg.src) for line in sentences]
        lines = self.decode(self.corpus(source, source, [Path(photo) if photo else None for photo in photos]))
        lines = [re.sub(r"\w+", lambda w: self.casing.get(w[0], w[0]), data.detokenise(x, self.cfg.tgt)) for x in lines]
        return [line[:1].upper() + line[1:] for line in lines]

    def check_sees(self, photos_given: bool) -> None:
        if photos_given and not hasattr(self.model, "W"):
            raise data.InputError("this is a text-only run, so it cannot use photos")

    @torch.no_grad()
    def look(self, corpus: Corpus) -> tuple[list[Tensor], list[Tensor]]:
        """For sentences that have photos: each word's mean gate, and its attention over the patches."""
        gates, maps = [], []
        for part in data.batched(range(len(corpus.source)), 16):
            text = self.model.encode_text(corpus.tensors(part)[0])
            attended, weights = self.model.selective_attention(text, corpus.patches[corpus.photo[list(part)]].float())
            gates += [g[: len(corpus.source[i])].mean(1).cpu() for i, g in zip(part, self.model.gate(text, attended))]
            maps += [w[: len(corpus.source[i]) - 1].cpu() for i, w in zip(part, weights)]
        return gates, maps

    def probe(self, text: data.Sentences, photos: Photos, outputs: list[str], sheet: Path | None) -> data.Row:
        """Does it look at the picture? Of the sentences with photos: the gate, and scores with the photos shuffled."""
        lines = [i for i, photo in enumerate(photos) if photo]
        source, target, own = ([side[i] for i in lines] for side in (text.source, text.target, outputs))
        photos = [photos[i] for i in lines]
        corpus, order = self.corpus(source, target, photos), np.random.default_rng(0).permutation(len(lines))
        shuffled = self.decode(replace(corpus, photo=np.roll(order, 1)[np.argsort(order)]))  # none keeps its own
        gates, maps = self.look(corpus)
        if sheet:
            words = [[self.subwords.decode([token]) for token in ids[:-1]] for ids in corpus.source[:5]]
            evaluate.attention_sheet(photos[:5], words, maps, sheet)
        bleu = [evaluate.corpus_bleu(lines, target)[0] for lines in (own, shuffled)]
        row = {"BLEU": bleu[0], "BLEU, shuffled": bleu[1], "mean gate": float(torch.cat(gates).mean())}
        return row | self.colour_accuracy(source, target, {"right": own, "right, shuffled": shuffled})

    def colour_accuracy(self, source: list[str], target: list[str], outputs: dict[str, list[str]]) -> data.Row:
        if self.cfg.mask == "none" and not all(map(evaluate.is_scene, source)):
            return {}
        return evaluate.colour_accuracy(hide(self.cfg, source), target, outputs, self.cfg.src, self.cfg.tgt)

    def score(self, splits: dict[str, data.Sentences], photos: dict[str, Photos], out: Path | None) -> data.Row:
        """Score every split but the training one."""
        scores, probes, signature = [], [], ""
        for split, text in splits.items():
            if split == "train":
                continue
            paths = photos.get(split, [])
            outputs = self.decode(self.corpus(text.source, text.target, paths))
            bleu, signature = evaluate.corpus_bleu(outputs, text.target)
            row = {"split": split, "BLEU": bleu, "sentences": len(outputs), "with a photo": sum(map(bool, paths))}
            scores.append(row | self.colour_accuracy(text.source, text.target, {"right": outputs}))
            if any(paths):
                sheet = out and out / f"attention-{split}.png"
                probes.append({"split": split} | self.probe(text, paths, outputs, sheet))
            if out:
                data.write_lines(out / f"{split}.{self.cfg.tgt}", outputs)
                data.write_lines(out / f"references/{split}.{self.cfg.tgt}", text.target)
        results = {"system": "with photos" if photos else "text only", "scores": scores, "signature": signature}
        return results | ({"on the sentences with photos": probes} if probes else {})

    def test(self, path: Path | str, images: Path | str = "", out: Path | None = None) -> data.Row:
        self.check_sees(bool(images))
        splits = data.read_parallel(path, self.cfg.src, self.cfg.tgt)
        splits.pop("train", None)
        if not splits:
            raise data.InputError(f"{path}: has no val or test split")
        return self.score(splits, data.find_photos(splits, images) if images else {}, out)


def load(run: Path | str) -> Translator:
    weights, record = data.load_tensors(Path(run, "weights.safetensors"), "mnmt")
    cfg, subwords = Config(**record["config"]), tokenizers.Tokenizer.from_str(record["subwords"])
    model = Model(cfg, subwords.get_vocab_size(), weights["W.weight"].shape[1] if "W.weight" in weights else 0)
    model.load_state_dict(weights)
    return Translator(cfg, subwords, record["casing"], model.to(data.DEVICE).eval())


# ----------------------------------------------------- Commands -----------------------------------------------------


def read(cfg: Config) -> tuple[Config, dict[str, data.Sentences]]:
    if not cfg.data:
        folder = evaluate.demo_set("scenes")
        cfg = replace(cfg, data=str(folder), images=cfg.images or str(folder / "images"))
    splits = data.read_parallel(cfg.data, cfg.src, cfg.tgt)
    if not {"train", "val"} <= set(splits):
        raise data.InputError(f"{cfg.data}: training needs train and val files for both {cfg.src} and {cfg.tgt}")
    return cfg, splits


def train_system(cfg: Config, splits: dict[str, data.Sentences], photos: dict[str, Photos]) -> data.Row:
    out = Path(cfg.out or f"runs/mnmt-{cfg.preset}-{cfg.src}-{cfg.tgt}{'-images' * bool(photos)}")
    if photos and not any(photos["train"]):
        raise data.InputError(f"{cfg.images}: holds no photo of a training sentence")
    coverage = ", ".join(f"{split} {sum(map(bool, paths))} of {len(paths)}" for split, paths in photos.items())
    data.note(f"Multimodal. Sentences with a photo: {coverage}" if photos else "The text-only baseline: no --images")
    data.note_departures(cfg, PAPER)
    text, val = splits["train"], splits["val"]
    lines = complete_pairs(text)
    source, target = [text.source[i] for i in lines], [text.target[i] for i in lines]
    contents = {"text": data.digest([(s.source, s.target) for s in splits.values()])}
    digests = [path and data.file_digest(path) for paths in photos.values() for path in paths]
    contents["photos"] = data.digest(digests) if photos else "none"
    with data.claim(out, "config.json", asdict(cfg) | contents):
        if results := data.read_results(out):
            return results
        subwords = learn_subwords(hide(cfg, source) + target, cfg.merges)
        translator = Translator(cfg, subwords, usual_casing(cfg.data, cfg.tgt))
        training = translator.corpus(source, target, [photos["train"][i] for i in lines] if photos else ())
        validation = translator.corpus(val.source, val.target, photos.get("val", ()))
        torch.manual_seed(cfg.seed)
        model = Model(cfg, translator.subwords.get_vocab_size(), training.patches.store.shape[2] if photos else 0)
        data.note(f"{sum(p.numel() for p in model.parameters()):,} parameters, on {data.DEVICE}")
        translator.model = model.to(data.DEVICE)
        history = fit(model, training, validation, out)

        def save() -> data.Row:
            record = {"config": asdict(cfg), "subwords": subwords.to_str(), "casing": translator.casing}
            data.save_tensors(out / "weights.safetensors", model.state_dict(), kind="mnmt", **record)
            evaluate.draw_curves(history, out / "curves.png")
            return data.finish(out, translator.score(splits, photos, out))

        return data.first_only(save)


def train(cfg: Config) -> data.Row:
    """Train, or resume, then score every validation and test split."""
    cfg, splits = read(cfg)
    return train_system(cfg, splits, data.find_photos(splits, cfg.images) if cfg.images else {})


@dataclass(frozen=True)
class Experiment(Config):
    images: tuple[str, ...] = ()  # type: ignore[assignment]  # NAME=FOLDER for each system with images
    seeds: int = 5  # runs of each system
    clip: str = evaluate.CLIP  # the model for CLIPScore; "" for none


def experiment(cfg: Experiment) -> data.Row:
    """The paper's tables: the text-only system against one for each folder of images. Finished runs are reused."""
    folders = {name: folder for name, _, folder in (item.partition("=") for item in cfg.images)}
    well_named = all(re.fullmatch(r"(?!text$)[\w-]+", name) and folder for name, folder in folders.items())
    if len(folders) < len(cfg.images) or not well_named or not cfg.seeds:
        raise data.InputError("give --seeds above 0, and --images as NAME=FOLDER with distinct names other than text")
    base, splits = read(Config(**{name: getattr(cfg, name) for name in vars(PAPER) if name != "images"}))
    folders = ({} if cfg.data else {"original": base.images}) | folders
    found = {name: data.find_photos(splits, folder) for name, folder in folders.items()}
    shared = {split: [all(paths) for paths in zip(*(photos[split] for photos in found.values()))] for split in splits}
    found = {n: {s: [p if ok else None for p, ok in zip(ps[s], shared[s])] for s in splits} for n, ps in found.items()}
    out, seeds = Path(cfg.out or f"runs/experiment-{cfg.preset}"), range(cfg.seed, cfg.seed + cfg.seeds)
    runs = {name: [out / f"{name}-{seed}" for seed in seeds] for name in ("text", *folders)}
    for name in runs:  # a sentence has an image in every system or in none
        for seed, run in zip(seeds, runs[name]):
            system = replace(base, images=folders.get(name, ""), seed=seed, out=str(run))
            train_system(system, splits, found.get(name, {}))
    clip = cfg.clip if cfg.data or cfg.clip != evaluate.CLIP else ""  # the demo downloads nothing unasked
    return data.first_only(lambda: evaluate.compare_systems(runs) | evaluate.clip_table(clip, splits, found, cfg.src))


def test(run: Path, data_: data.DataFlag, images: str = "", out: Path | None = None) -> data.Row:
    """Score a trained run on any parallel text. --out, a new folder, receives the translations."""
    return load(run).test(data_, images, out and data.new_path(out))


def translate(run: Path, input: Path | None = None, images: Path | None = None) -> list[str]:
    """Translate --input or standard input, a line for each line. --images lists a photo, or a blank, for each line."""
    translator, sentences = load(run), data.read_lines(input)
    if not images:
        return translator.translate(sentences)
    names, find = [name.strip() for name in data.read_lines(images)], data.PhotoFinder(images.parent)
    while len(names) > len(sentences) and not names[-1]:
        names.pop()
    while len(sentences) > len(names) and not sentences[len(names)].strip():
        names.append("")
    return translator.translate(sentences, [name and find(name) for name in names])


def main() -> None:
    data.main_of(__doc__, {"train": train, "test": test, "translate": translate, "experiment": experiment}, PRESETS)


if __name__ == "__main__":
    main()
