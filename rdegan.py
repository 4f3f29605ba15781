"""RDEGAN (Sugiyama and Yanai 2021): match recipes and photos, and draw any recipe in the shape of any dish.

python rdegan.py [--data PATH] [--preset quick|paper|demo] [--out RUN]    train both stages, then score
python rdegan.py test --run RUN --data PATH [--out DIR]
python rdegan.py search --run RUN (--photo FILE | --recipe FILE | --text "...") [--data PATH]
python rdegan.py generate --run RUN (--photo FILE | --recipe FILE | --text "...") --shape PHOTO --out FILE
"""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    import data
    import evaluate
else:
    from . import data, evaluate

Field = Literal["title", "ingredients", "steps"]
FIELDS: tuple[Field, ...] = ("title", "ingredients", "steps")


@dataclass(frozen=True)
class Config:
    preset: Literal["quick", "paper", "demo"] = "paper"  # sets the other defaults: quick with --data, demo without
    data: str = ""  # recipes as JSON Lines, JSON, CSV or Recipe1M; without it, the drawn dishes
    out: str = ""  # the run folder; by default under runs/
    seed: int = 1  # of the weights and the batches
    limit: int = 0  # read only this many recipes; 0 reads all
    # The networks
    cnn: str = "microsoft/resnet-50"  # the start of each trained image encoder: a ResNet's hub id or folder, or "small"
    photo_encoder: str = ""  # a frozen model for photos, by hub id or folder; "" trains the CNN instead
    text_encoder: str = ""  # a frozen model for recipes, by hub id or folder; "" trains the paper's LSTMs instead
    fields: tuple[Field, ...] = ("ingredients", "steps")  # what the recipe encoder reads
    width: int = 1024  # of the shared space
    word_width: int = 300  # of the LSTMs' word and ingredient vectors
    size: int = 112  # of generated images; a ResNet reads twice this
    channels: int = 256  # of the generators at their coarsest; the other small networks scale with it
    kernel: int = 5  # of the convolutions after upsampling
    first_shape: Literal["vector", "map", "none"] = "vector"  # of stage 1; map trains all at once, none is ACME's way
    map_channels: int = 0  # narrow the shape map to this many; 0 leaves it whole
    shape_noise: float = 0.0  # added to the shape in training, so that the generator prefers what the meaning tells
    # The losses. At weight 0, a loss is not computed
    w_class: float = 0.02  # eq. 1
    w_alignment: float = 0.01  # eq. 2
    w_triplet: float = 1.0  # eq. 3
    w_generation: float = 0.02  # eq. 4
    w_disentangle: float = 0.005  # eq. 5
    w_reconstruction: float = 0.5  # eq. 6
    w_pixel: float = 0.0  # MUNIT's pixel L1, which the paper does not have
    margin: float = 0.3  # α in eq. 3
    softness: float = 0.0  # above 0, eq. 3 takes a soft minimum over the negatives, at this temperature
    judge_swaps: bool = False  # eq. 4 also covers the swapped images of eq. 5
    judge_meaning: bool = False  # stage 2's discriminator is told the recipe
    # Training
    epochs: int = 50  # of stage 1, Encode Vector
    map_epochs: int = 50  # of stage 2, Encode Map
    batch: int = 64  # pairs in a step of stage 1, in each process
    drawn: int = 64  # how many of them are drawn as images; the batch of stage 2
    lr: float = 1e-4  # of the meaning encoders and the shared layer
    gan_lr: float = 1e-4  # of all other networks
    beta2: float = 0.999  # Adam's memory of gradient sizes; a shorter one steadies high learning rates
    slow_after: float = 0.4  # after this share of a stage, learning rates fall to a tenth
    dropout: float = 0.0  # on frozen features and on words, where they are corrected
    drop_fields: float = 0.0  # the chance of hiding each field of a recipe from a frozen text encoder
    hubs: float = 0.0  # in retrieval, mark down what is near to many training pairs by this much
    augment: bool = True  # shift and mirror the training photos
    score: Literal["test", "val"] = "test"  # the split to report; use val while tuning
    fid_model: str = evaluate.INCEPTION  # the extractor for FID; "" skips FID

    def __post_init__(self) -> None:
        data.require(self, "width word_width size channels kernel epochs lr gan_lr", "beta2 dropout drop_fields hubs")
        if self.size % 16 or self.channels % 4 or self.width % 4 or self.kernel % 2 == 0:
            raise data.InputError("--size must be a multiple of 16, --channels and --width of 4, and --kernel odd")
        if min(self.batch, self.drawn) < 2 or not self.fields or not (self.draws or self.w_class or self.w_triplet):
            raise data.InputError("training needs batches of two or more, a field to read, and a loss")

    @property
    def draws(self) -> bool:
        return any((self.w_generation, self.w_disentangle, self.w_reconstruction, self.w_pixel))

    @property
    def photo_size(self) -> int:
        """The shape map is a quarter of `size` wide: a ResNet reduces by 8 to get there, and the small CNN by 4."""
        return self.size if self.cnn == "small" else 2 * self.size


SIGLIP = "google/siglip-base-patch16-224"
PAPER = Config()
QUICK = replace(
    PAPER, preset="quick", cnn="small", photo_encoder=SIGLIP, text_encoder=SIGLIP, fields=FIELDS, width=768, size=64,
    channels=64, kernel=3, map_channels=3, shape_noise=0.4, w_alignment=0.001, w_reconstruction=0.02, w_pixel=0.1,
    softness=0.01, judge_swaps=True, judge_meaning=True, epochs=36, map_epochs=8, batch=256, drawn=16, lr=3e-5,
    gan_lr=6e-4, slow_after=0.8, dropout=0.5, drop_fields=0.15, hubs=0.7,
)  # fmt: skip
DEMO = replace(
    PAPER, preset="demo", cnn="small", width=64, word_width=32, size=32, channels=48, kernel=3, map_channels=4,
    shape_noise=0.5, w_class=0.3, w_generation=0.002, w_disentangle=0.006, w_reconstruction=0.04, w_pixel=0.2,
    softness=0.1, judge_swaps=True, judge_meaning=True, epochs=60, map_epochs=70, drawn=16, lr=3e-3, gan_lr=2e-3,
    beta2=0.95, slow_after=0.8, augment=False, fid_model="",
)  # fmt: skip
PRESETS = {"quick": QUICK, "paper": PAPER, "demo": DEMO}

# -------------------------------------------------- Meaning encoders --------------------------------------------------


def mlp(*widths: int) -> nn.Sequential:
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.LeakyReLU(0.2))]
    return nn.Sequential(*layers[:-1])


def normalised(convolution: nn.Conv2d) -> nn.Sequential:
    return nn.Sequential(convolution, nn.GroupNorm(1, convolution.out_channels), nn.ReLU(True))


class CNN(nn.Module):
    """An ImageNet ResNet or a small new network. `cut` ends it four layers early, after the ResNet's second stage."""

    def __init__(self, cfg: Config, cut: bool) -> None:
        super().__init__()
        self.size, self.pretrained, c = cfg.photo_size, cfg.cnn != "small", cfg.channels
        if self.pretrained:
            import transformers

            resnet, stages = evaluate.pretrained(transformers.ResNetModel, cfg.cnn), 2 if cut else 4
            layers = [resnet.embedder, *resnet.encoder.stages[:stages]]
            self.channels = resnet.config.hidden_sizes[stages - 1]
        else:
            steps = [(3, c // 2, 2), (c // 2, c // 2, 1), (c // 2, c, 2)]  # channels in, channels out, stride
            steps += [] if cut else [(c, 2 * c, 2), (2 * c, 2 * c, 1)]
            layers, self.channels = [normalised(nn.Conv2d(a, b, 3, by, 1)) for a, b, by in steps], steps[-1][1]
        self.layers = nn.Sequential(*layers)
        self.mean = nn.Buffer(2 * torch.tensor([0.485, 0.456, 0.406])[:, None, None] - 1)  # ImageNet's, for [-1, 1]
        self.std = nn.Buffer(2 * torch.tensor([0.229, 0.224, 0.225])[:, None, None])

    def train(self, mode: bool = True) -> "CNN":
        """Batch norm keeps ImageNet's statistics, or the generated images that pass through would corrupt them."""
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        return self.layers((resize(images, self.size) - self.mean) / self.std)  # (batch, channels, height, width)


def resize(images: Tensor, size: int) -> Tensor:
    if images.shape[-1] > size:
        return F.avg_pool2d(images, images.shape[-1] // size)
    return images if images.shape[-1] == size else F.interpolate(images, size, mode="bilinear")


def last_layer(before: int, after: int) -> nn.Sequential:
    """Hardest negatives pull a new encoder's outputs into one point. Standardising over the batch rules that out."""
    return nn.Sequential(nn.Linear(before, after), nn.BatchNorm1d(after, momentum=0.5, affine=False))


def photo_encoder(cfg: Config) -> nn.Sequential:
    """E_V^m: a ResNet-50 with a new last layer. (batch, 3, height, width) -> (batch, width)"""
    cnn = CNN(cfg, cut=False)
    return nn.Sequential(cnn, nn.AdaptiveAvgPool2d(1), nn.Flatten(), *last_layer(cnn.channels, cfg.width))


class Text(NamedTuple):
    """A recipe as its encoder reads it."""

    ids: list[np.ndarray]  # for the LSTMs: the ingredients, then each step's words. Otherwise each field's words
    weights: np.ndarray  # TF-IDF of those words
    features: Tensor  # (2, width): the title and the ingredients by a frozen encoder, zero if missing


class RecipeLSTM(nn.Module):
    """E_R: a BiLSTM over the ingredients, and over the steps a hierarchical LSTM: first words, then steps."""

    def __init__(self, cfg: Config, labels: "Labels") -> None:
        super().__init__()
        self.ingredient = nn.Embedding(len(labels.ingredients) + 1, cfg.word_width)  # row 0 is for the unknown
        self.word = nn.Embedding(len(labels.idf) + 1, cfg.word_width)
        self.over_ingredients = nn.LSTM(cfg.word_width, cfg.word_width, bidirectional=True)
        self.over_words, self.over_steps = nn.LSTM(cfg.word_width, cfg.width), nn.LSTM(cfg.width, cfg.width)
        self.out = last_layer(2 * cfg.word_width + cfg.width, cfg.width)

    def forward(self, recipes: Sequence[Text]) -> Tensor:
        names, steps = [r.ids[0] for r in recipes], [step for r in recipes for step in r.ids[1:]]
        ingredients = last_state(self.over_ingredients, self.ingredient(joined(names)), list(map(len, names)))
        each_step = last_state(self.over_words, self.word(joined(steps)), list(map(len, steps)))  # (steps, width)
        method = last_state(self.over_steps, each_step, [len(r.ids) - 1 for r in recipes])  # (batch, width)
        return self.out(torch.cat([ingredients, method], 1))  # (batch, width)


def joined(arrays: Sequence[np.ndarray]) -> Tensor:
    return data.to_device(torch.from_numpy(np.concatenate(arrays)))


def last_state(lstm: nn.LSTM, items: Tensor, lengths: list[int]) -> Tensor:
    """Run an LSTM over sequences that lie end to end in `items`. (items, width) -> (sequences, directions * width)

    A CPU runs padded sequences of like length five times faster than packed ones. Each direction is padded at the
    end that it reads last, and its state is taken before it gets there.
    """
    sizes, states = torch.tensor(lengths), []
    for rows in (order := sizes.argsort()).chunk(1 if items.is_cuda else 4):
        time, columns = torch.arange(int(sizes[rows].max())), torch.arange(len(rows), device=items.device)
        starts, spare, found = (sizes.cumsum(0) - sizes)[rows], len(time) - sizes[rows], []
        for way, (first, last) in enumerate([(starts, sizes[rows] - 1), (starts - spare, spare)]):
            if way == 0 or lstm.bidirectional:
                with torch.autocast("cuda", enabled=False):  # cuDNN's float16 gradients could underflow
                    outputs, _ = lstm(items.float()[data.to_device((first + time[:, None]) % len(items))])
                found.append(outputs[data.to_device(last), columns].split(lstm.hidden_size, 1)[way])
        states.append(torch.cat(found, 1))
    return torch.cat(states)[data.to_device(order.argsort())]


class Corrected(nn.Module):
    """In place of a trained encoder: centred frozen features, plus a linear correction that starts at zero."""

    def __init__(self, cfg: Config, parts: int, width: int) -> None:
        super().__init__()
        self.cfg, self.correction = cfg, nn.Linear(parts * width, cfg.width)
        self.mean = nn.Buffer(torch.zeros(parts, width))
        nn.init.zeros_(self.correction.weight)
        nn.init.zeros_(self.correction.bias)

    def forward(self, features: Tensor) -> Tensor:
        features = (features - self.mean) * features.any(2, keepdim=True) * self.cfg.width**0.5  # (batch, parts, width)
        own = F.pad(features.sum(1), (0, self.cfg.width - features.shape[2]))
        return own + self.correction(F.dropout(features.flatten(1), self.cfg.dropout, self.training))


class FrozenRecipe(nn.Module):
    """A frozen encoder reads the title and the ingredient names. A bag of words adds those, and the steps."""

    def __init__(self, cfg: Config, labels: "Labels", width: int) -> None:
        super().__init__()
        self.cfg, self.corrected = cfg, Corrected(cfg, 2, width)
        self.bag = nn.EmbeddingBag(len(labels.idf) + 1, cfg.width, mode="sum")
        nn.init.zeros_(self.bag.weight)

    def forward(self, recipes: Sequence[Text]) -> Tensor:
        features = data.to_device(torch.stack([r.features for r in recipes]))  # (batch, 2, feature width)
        fields = [ids for r in recipes for ids in r.ids]
        starts = joined([np.cumsum([0, *map(len, fields)])[:-1]])
        weights = F.dropout(joined([r.weights for r in recipes]), self.cfg.dropout, self.training)
        words = self.bag(joined(fields), starts, weights).view(len(recipes), len(FIELDS), -1)  # (batch, fields, width)
        keep = torch.rand_like(words[..., :1]) >= self.cfg.drop_fields * self.training
        keep |= ~(keep[:, :2] & features.any(2, keepdim=True)).any(1, keepdim=True)  # never hide all that there is
        return self.corrected(features * keep[:, :2]) + (words * keep).sum(1) * self.cfg.width**0.5


# ------------------------------------------------ Shape and generation ------------------------------------------------


class ShapeEncoder(nn.Module):
    """A second CNN, cut early. Its output is the shape map; one more convolution and a linear layer make the vector."""

    def __init__(self, cfg: Config, kind: str) -> None:
        super().__init__()
        self.cnn = CNN(cfg, cut=True)
        self.channels, c, side = cfg.map_channels or self.cnn.channels, cfg.channels // 4, cfg.size // 8
        self.head = nn.Sequential()
        if kind == "vector":
            self.head.extend([nn.Conv2d(self.cnn.channels, c, 3, 2, 1), nn.InstanceNorm2d(c), nn.Flatten()])
            self.head.append(nn.Linear(c * side**2, cfg.width, bias=False))
        elif cfg.map_channels:
            self.head.append(nn.Conv2d(self.cnn.channels, cfg.map_channels, 1))

    def forward(self, images: Tensor) -> Tensor:
        return F.group_norm(self.head(self.cnn(images)), 1)  # normalised, or eq. 6 could be met by shrinking it


class Doubling(nn.Conv2d):
    """Repeat each pixel 2 x 2, then convolve. Summing the kernel over 2 x 2 instead is the same, for half the work."""

    def forward(self, x: Tensor) -> Tensor:
        summed = F.avg_pool2d(self.weight, 2, stride=1, padding=1, divisor_override=1)
        return F.conv_transpose2d(x, summed.flip(2, 3).transpose(0, 1), self.bias, 2, self.kernel_size[0] // 2)


def upsampler(cfg: Config, doublings: int) -> nn.Sequential:
    """Features to an image in [-1, 1]. The last two doublings halve the channels."""
    widths, layers = [cfg.channels] * (doublings - 1) + [cfg.channels // 2, cfg.channels // 4], nn.Sequential()
    for before, after in itertools.pairwise(widths):
        layers.extend([nn.Identity(), normalised(Doubling(before, after, cfg.kernel))])  # saved weights are numbered so
    return layers.extend(nn.Sequential(nn.Conv2d(widths[-1], 3, cfg.kernel, padding="same"), nn.Tanh()))


class VectorGenerator(nn.Module):
    """Stage 1, Encode Vector: the meaning and shape vectors are joined and upsampled."""

    def __init__(self, cfg: Config, inputs: int) -> None:
        super().__init__()
        self.side = cfg.size // 16
        self.start, self.up = nn.Linear(inputs, cfg.channels * self.side**2), upsampler(cfg, 4)

    def forward(self, meaning: Tensor, shape: Tensor) -> Tensor:
        x = self.start(torch.cat([meaning, shape], 1))
        return self.up(x.view(len(x), self.side, self.side, -1).permute(0, 3, 1, 2))  # (batch, 3, size, size)


def adain(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Each channel keeps its layout but takes its mean and spread from the meaning."""
    return torch.addcmul(shift, F.instance_norm(x).contiguous(memory_format=torch.channels_last), scale)


class MapGenerator(nn.Module):
    """Stage 2, Encode Map: the shape map passes four residual blocks whose AdaIN parameters come from the meaning."""

    def __init__(self, cfg: Config, inputs: int) -> None:
        super().__init__()
        c = cfg.channels
        self.mlp = mlp(cfg.width, 4 * c, 4 * c, 16 * c)  # a scale and a shift for each of eight convolutions
        self.blocks = nn.ModuleList(nn.Conv2d(c, c, 3, padding=1, bias=False) for _ in range(8))
        self.start, self.up = nn.Conv2d(inputs, c, 3, padding=1), upsampler(cfg, 2)
        self.idle = nn.Buffer(torch.tensor([1.0, 0, 0, 0] * 4)[:, None])  # those that make each block add nothing

    def forward(self, meaning: Tensor, shape: Tensor) -> Tensor:
        x = self.start(shape)  # (batch, channels, size / 4, size / 4)
        styles = (self.mlp(meaning).view(len(x), 16, -1) + self.idle).to(x.dtype)
        styles = styles.view(len(x), 8, 2, -1, 1, 1).movedim(0, 2)  # (8, 2, batch, channels, 1, 1)
        for i in range(0, 8, 2):
            x = x + adain(self.blocks[i + 1](adain(self.blocks[i](x), *styles[i]).relu()), *styles[i + 1])
        return self.up(x)  # (batch, 3, size, size)


class Discriminator(nn.Module):
    """Scores patches as real or generated. A conditional one also scores how well they fit a vector that it is told."""

    def __init__(self, cfg: Config, scales: int, told: int) -> None:
        super().__init__()
        widths = [3, cfg.channels // 2, cfg.channels, 2 * cfg.channels]
        self.scales, self.scores = nn.ModuleList(), nn.ModuleList()
        for _ in range(scales):
            layers = [[nn.Conv2d(a, b, 4, 2, 1), nn.LeakyReLU(0.2, True)] for a, b in itertools.pairwise(widths)]
            self.scales.append(nn.Sequential(*itertools.chain(*layers)))
            self.scores.append(nn.Conv2d(widths[-1], 1, 1))
        self.condition = nn.Linear(told, scales * widths[-1], bias=False) if told else None

    def forward(self, images: Tensor, told: Tensor) -> Tensor:
        scores = []
        for i, (layers, score) in enumerate(zip(self.scales, self.scores)):
            h = layers(F.avg_pool2d(images, 2) if i else images)
            wanted = self.condition(told).chunk(len(self.scales), 1)[i][..., None, None] if self.condition else None
            scores.append((score(h) if wanted is None else score(h) + (h * wanted).sum(1, keepdim=True)).flatten(1))
        return torch.cat(scores, 1).float()  # (batch, patches)


class Painter(nn.Module):
    """One stage's shape encoder, generator and discriminator."""

    def __init__(self, cfg: Config, kind: str, classes: int) -> None:
        super().__init__()
        self.kind, self.encoder = kind, ShapeEncoder(cfg, kind) if kind != "none" else None
        self.generator: nn.Module
        if self.encoder and kind == "map":
            self.generator = MapGenerator(cfg, self.encoder.channels)
        else:
            self.generator = VectorGenerator(cfg, cfg.width * (2 if self.encoder else 1))
        scales, told = (2, cfg.width * cfg.judge_meaning) if kind == "map" else (1, classes)
        self.discriminator = Discriminator(cfg, scales, told)

    def shape(self, images: Tensor) -> Tensor:
        return self.encoder(images) if self.encoder else images.new_zeros(len(images), 0)


class Model(nn.Module):
    def __init__(self, cfg: Config, labels: "Labels", photo_dim: int = 0, text_dim: int = 0, pairs: int = 0) -> None:
        """The dimensions are those of frozen features, and `pairs` is the size of the training split."""
        super().__init__()
        self.cfg, self.classes, width = cfg, len(labels.titles) + 1, cfg.width
        self.photo_encoder = Corrected(cfg, 1, photo_dim) if cfg.photo_encoder else photo_encoder(cfg)  # E_V^m
        self.recipe_encoder = FrozenRecipe(cfg, labels, text_dim) if cfg.text_encoder else RecipeLSTM(cfg, labels)
        self.shared = nn.Linear(width, width, bias=False)  # FC
        self.classifier = nn.Linear(width, self.classes + len(labels.ingredients))  # C
        self.critic = mlp(width, width // 2, width // 4, 1)  # D_M
        stages = [cfg.first_shape, "map"] if cfg.map_epochs else [cfg.first_shape]
        self.painters: Any = nn.ModuleList(Painter(cfg, kind, self.classes) for kind in stages if cfg.draws)
        # Generated images are too many to pass through a large frozen encoder, so a small CNN learns to imitate it.
        needed = cfg.photo_encoder and (cfg.w_disentangle or cfg.w_reconstruction)
        self.stand_in = photo_encoder(cfg)[:-1] if needed else None
        self.known = nn.Buffer(torch.zeros(2, min(pairs, 8192) if cfg.hubs else 0, width))  # training V and R
        nn.init.eye_(self.shared.weight)
        nn.init.zeros_(self.classifier.weight)
        nn.init.constant_(self.classifier.bias, -math.log(max(2, len(labels.ingredients) / 10)))  # most are absent

    def embed(self, features: Tensor) -> Tensor:
        """V = FC(E_V^m(photo)) and R = FC(E_R(recipe)), by the same weights, at a fixed length."""
        return F.normalize(self.shared(features).float()) * self.cfg.width**0.5  # (batch, width)

    def searchable(self, embeddings: Tensor, of_photos: bool) -> Tensor:
        """Unit vectors to rank by cosine."""
        x, hubs = F.normalize(embeddings), self.cfg.hubs
        return evaluate.mark_down_hubs(x, self.known[int(of_photos)], hubs, of_photos) if hubs else x

    def encode_again(self, images: Tensor) -> Tensor:
        """E_V^m of generated images, which must not move its batch statistics."""
        features = (self.stand_in or self.photo_encoder).eval()(images)
        self.photo_encoder.train(self.training)
        return features

    def classify(self, embedding: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.classifier(embedding).float()
        return logits[:, : self.classes], logits[:, self.classes :]  # titles, ingredients


# --------------------------------------------- The losses: eqs. 1 to 7 -----------------------------------------------


def class_loss(logits: tuple[Tensor, Tensor], title_class: Tensor, ingredients: Tensor) -> Tensor:
    """Eq. 1: an embedding must tell its title class and its ingredients. Class 0, the background, has weight 0."""
    title = F.cross_entropy(logits[0], title_class, ignore_index=0, reduction="sum")
    present = F.binary_cross_entropy_with_logits(logits[1], ingredients, reduction="sum")
    return title / title_class.bool().sum().clamp_min(1) + present / ingredients.sum().clamp_min(len(ingredients))


def alignment_loss(critic: nn.Module, photos: Tensor, recipes: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 2, as WGAN-GP: the encoders close the gap that the critic opens. Returns their loss, then the critic's."""
    gap = critic(photos).float().mean() - critic(recipes).float().mean()
    share = torch.rand(len(photos), 1, device=photos.device)
    between = (share * photos + (1 - share) * recipes).detach().requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    return gap, 10 * (slope.norm(dim=1) - 1).square().mean() - gap


def triplet_loss(V: Tensor, R: Tensor, margin: float, softness: float = 0) -> Tensor:
    """Eq. 3: [d(Va, Rp) - d(Va, Rn) + α]+ + [d(Ra, Vp) - d(Ra, Vn) + α]+, with n the nearest negative in the batch."""
    with torch.autocast(V.device.type, enabled=False):
        d = (2 - 2 * F.normalize(V) @ F.normalize(R).T).clamp_min(1e-6).sqrt()  # (photos, recipes), Euclidean
    negatives = d + 10 * torch.eye(len(d), device=d.device)
    nearest = [-softness * (-negatives / softness).logsumexp(i) if softness else negatives.amin(i) for i in (1, 0)]
    return (d.diagonal() - torch.stack(nearest) + margin).relu().sum(0).mean()


def generation_loss(real: Tensor, generated: Tensor, least_squares: bool) -> tuple[Tensor, Tensor]:
    """Eq. 4, from the discriminator's scores: generated images must pass as photos. Returns G's loss, then D's."""
    if least_squares:
        return (generated - 1).square().mean(), (real - 1).square().mean() + generated.square().mean()
    return F.softplus(-generated).mean(), F.softplus(-real).mean() + F.softplus(generated).mean()


def disentangle_loss(model: Model, redrawn: Tensor, swapped: Tensor, titles: Tensor, ingredients: Tensor) -> Tensor:
    """Eq. 5, from the features of G(V1, S1) and G(V1, S2): whatever its shape, an image has its meaning's class.

    Each pair is photo 1 of one swap and photo 2 of another, so the third term, G(V2, S1) -> l2, equals the second.
    """
    own, other = (class_loss(model.classify(model.embed(x)), titles, ingredients) for x in (redrawn, swapped))
    return own + 2 * other


def vector_loss(title_logits: Tensor) -> Tensor:
    """L_vector, in stage 1's eq. 5: the shape vector must say nothing about the class."""
    return (title_logits.softmax(1) - 1 / title_logits.shape[1]).square().mean()


def reconstruction_loss(meaning_found: Tensor, meaning: Tensor, shape_found: Tensor, shape: Tensor) -> Tensor:
    """Eq. 6: encoding G(V1, S2) again must give back meaning 1 and shape 2."""
    loss = F.l1_loss(meaning_found, meaning.detach())
    return loss + F.l1_loss(shape_found, shape.detach()) if shape.numel() else loss


def total_loss(cfg: Config, losses: dict[str, Tensor]) -> Tensor:
    """Eq. 7: the weighted sum. A term that was not computed counts as 0."""
    L: dict[str, Any] = defaultdict(int, losses)
    return (
        cfg.w_class * L["class"]
        + cfg.w_alignment * L["alignment"]
        + cfg.w_triplet * L["triplet"]
        + cfg.w_generation * L["generation"]
        + cfg.w_disentangle * L["disentangle"]
        + cfg.w_reconstruction * L["reconstruction"]
        + cfg.w_pixel * L["pixel"]
    )


class Batch(NamedTuple):
    photos: Tensor  # pixels, or frozen features (batch, 1, width)
    recipes: list[Text]
    title_class: Tensor  # (batch,)
    ingredients: Tensor  # (batch, ingredient labels), 1 where present
    pixels: Tensor  # (drawn, 3, height, width): the first photos, which are also drawn


TwoSides = tuple[dict[str, Tensor], dict[str, Tensor]]  # terms of eq. 7, and losses of the networks that judge them


def all_losses(model: Model, batch: Batch, stage: int) -> TwoSides:
    """Every term of eq. 7. Stage 2 freezes both meaning encoders and FC, so only eqs. 4 to 6 are left to it."""
    cfg, losses, judging = model.cfg, {}, {}
    with torch.set_grad_enabled(stage == 1):
        photos, recipes = model.photo_encoder(batch.photos), model.recipe_encoder(batch.recipes)  # (batch, width)
        V, R = model.embed(photos), model.embed(recipes)
    if stage == 1 and cfg.w_class:  # eq. 1
        of_photos, of_recipes = (class_loss(model.classify(x), batch.title_class, batch.ingredients) for x in (V, R))
        losses["class"] = of_photos + of_recipes
    if stage == 1 and cfg.w_alignment:  # eq. 2
        losses["alignment"], judging["critic"] = alignment_loss(model.critic, photos, recipes)
    if stage == 1 and cfg.w_triplet:  # eq. 3
        losses["triplet"] = triplet_loss(V, R, cfg.margin, cfg.softness)
    if cfg.draws:
        drawing, judges = drawing_losses(model, model.painters[stage - 1], batch, photos, V, R)
        losses, judging = losses | drawing, judging | judges
    return losses, judging


def drawing_losses(model: Model, painter: Painter, batch: Batch, photos: Tensor, V: Tensor, R: Tensor) -> TwoSides:
    """Eqs. 4 to 6, on the batch's first n pairs. `photos` is V before FC."""
    cfg, losses, judging = model.cfg, {}, {}
    n, real = len(batch.pixels), resize(batch.pixels, cfg.size)
    title_class, ingredients = batch.title_class[:n], batch.ingredients[:n]
    S = painter.shape(batch.pixels)
    S2 = S.roll(1, 0)  # each pair's neighbour lends its shape
    swaps = bool(cfg.w_disentangle or cfg.w_reconstruction)
    meanings, shapes = map(torch.cat, zip(*[(R[:n], S), (V[:n], S), (V[:n], S2)][: 2 + swaps]))
    images = painter.generator(meanings, shapes + cfg.shape_noise * torch.randn_like(shapes))  # n of each kind
    if swaps:
        found = model.encode_again(images[n if cfg.w_disentangle else 2 * n :])  # of G(V1, S1), then of G(V1, S2)
    if cfg.w_generation:  # eq. 4
        judged = 2 + (swaps and cfg.judge_swaps)
        told = F.normalize(R[:n].detach()) if painter.kind == "map" else F.one_hot(title_class, model.classes).float()
        scores = painter.discriminator(real, told), painter.discriminator(images[: judged * n], told.repeat(judged, 1))
        losses["generation"], judging["discriminator"] = generation_loss(*scores, least_squares=painter.kind == "map")
    if cfg.w_disentangle:  # eq. 5
        losses["disentangle"] = disentangle_loss(model, found[:n], found[n:], title_class, ingredients)
        if painter.kind == "vector":
            losses["disentangle"] = losses["disentangle"] + vector_loss(model.classify(S)[0])
    if cfg.w_reconstruction:  # eq. 6
        losses["reconstruction"] = reconstruction_loss(found[-n:], photos[:n], painter.shape(images[-n:]), S2)
    if cfg.w_pixel:
        losses["pixel"] = F.l1_loss(images[: 2 * n], real.repeat(2, 1, 1, 1))
    if model.stand_in:
        judging["stand-in"] = F.mse_loss(model.stand_in(real), photos[:n].detach())
    return losses, judging


# ------------------------------------------------------ Training ------------------------------------------------------


def training_step(model: Model, batch: Batch, stage: int, optimisers: dict[str, torch.optim.Adam]) -> dict[str, Tensor]:
    """One forward pass serves both sides: each takes its own loss's gradient for its own weights."""
    with data.autocast():
        losses, judging = all_losses(model, batch, stage)
    goals = {"judges": sum(judging.values()), "learners": total_loss(model.cfg, losses)}
    model.zero_grad()
    for side, goal in goals.items():
        if isinstance(goal, Tensor):
            weights = [p for group in optimisers[side].param_groups for p in group["params"]]
            goal.backward(inputs=weights, retain_graph=side == "judges")
    data.average_gradients(model.parameters())
    for optimiser in optimisers.values():
        optimiser.step()
    return {name: loss.detach() for name, loss in (losses | judging).items()}


def make_optimisers(model: Model, stage: int) -> dict[str, torch.optim.Adam]:
    """The learners descend eq. 7. The judges descend their own losses."""
    cfg, painters = model.cfg, model.painters[stage - 1 : stage]
    meaning = [model.photo_encoder, model.recipe_encoder, model.shared] if stage == 1 else []
    others = [model.classifier if stage == 1 else None, *(net for p in painters for net in (p.encoder, p.generator))]
    judges = [model.critic if stage == 1 else None, model.stand_in, *(painter.discriminator for painter in painters)]

    def adam(*groups: tuple[Sequence[nn.Module | None], float]) -> torch.optim.Adam:
        listed = [{"params": nn.ModuleList(filter(None, nets)).parameters(), "lr": lr} for nets, lr in groups]
        return torch.optim.Adam([g | {"full_lr": g["lr"]} for g in listed], betas=(0.5, cfg.beta2), fused=True)

    return {"judges": adam((judges, cfg.gan_lr)), "learners": adam((meaning, cfg.lr), (others, cfg.gan_lr))}


def retrieval(model: Model, V: Tensor, R: Tensor, pool: int = 1000) -> list[data.Row]:
    return evaluate.retrieval_scores(model.searchable(V, True), model.searchable(R, False), pool)


def fit(model: Model, training: "Pairs", validation: "Pairs", folder: Path) -> list[data.Row]:
    """Stage 1, keeping the epoch with the best validation recall; then stage 2 around those frozen encoders."""
    cfg = model.cfg
    sides = {stage: make_optimisers(model, stage) for stage in range(1, max(1, len(model.painters)) + 1)}
    named = {f"{side} {stage}": optimiser for stage in sides for side, optimiser in sides[stage].items()}
    run = data.Checkpoint(folder, cfg.seed, model=model, **named)
    for stage, optimisers in sides.items():
        epochs, size = (cfg.epochs, cfg.batch) if stage == 1 else (cfg.map_epochs, cfg.drawn)
        for epoch, order in run.epochs(f"stage {stage}", epochs):
            model.train(stage == 1)
            for group in (group for optimiser in optimisers.values() for group in optimiser.param_groups):
                group["lr"] = group["full_lr"] * (0.1 if epoch >= cfg.slow_after * epochs else 1)
            shuffled = torch.randperm(len(training.recipes), generator=order)
            batches = shuffled.tensor_split(min(len(shuffled) // 2, math.ceil(len(shuffled) / size)))
            mine = data.progress(data.my_share(batches), "batches")
            steps = [training_step(model, training.batch(rows), stage, optimisers) for rows in mine]
            row: data.Row = {name: torch.stack([step[name] for step in steps]).mean() for name in steps[0]}
            if stage == 1:
                training.settle(model, batches[:6])
                data.share_buffers(model)
                photos, recipes, _ = evaluate.retrieval_scores(*validation.embed(model))
                row["val R@1"] = (photos["R@1"] + recipes["R@1"]) / 2
                if row["val R@1"] >= max((past["val R@1"] for past in run.history), default=0):
                    run.extra["best"] = data.snapshot(model)
                if epoch == epochs - 1:
                    model.load_state_dict(run.extra.pop("best"))
                    training.remember(model)
            run.log(f"stage {stage}", epoch, row)
        data.note(data.render({f"Validation after stage {stage}": retrieval(model, *validation.embed(model))}))
    return run.history


# ------------------------------------------------- Labels and inputs -------------------------------------------------

BAG_WEIGHTS = (0.0, 1.5, 4.5)  # of each field's words: the frozen encoder already knows the title's best
FILLERS = {"a", "and", "au", "de", "for", "in", "la", "of", "on", "or", "s", "the", "with"}


def title_bigrams(recipe: data.Recipe) -> set[str]:
    return {" ".join(pair) for pair in itertools.pairwise(data.words(recipe.title)) if not FILLERS.intersection(pair)}


def field_texts(recipe: data.Recipe) -> dict[Field, str]:
    return dict(zip(FIELDS, (recipe.title, ", ".join(data.ingredient_names(recipe)), " ".join(recipe.steps))))


class Labels(NamedTuple):
    """Classes and vocabulary, most frequent first and numbered from 1. They come from the training split alone."""

    titles: dict[str, int]
    ingredients: dict[str, int]
    words: dict[str, int]
    idf: list[float]


def derive_labels(recipes: Sequence[data.Recipe]) -> Labels:
    """As in ACME: title bigrams of over 20 recipes, and ingredients of at least 4. Small sets get lower thresholds."""

    def frequent(sets: Iterable[Iterable[str]], least: int, most: int) -> dict[str, int]:
        counts = Counter(item for items in sets for item in sorted(set(items)))
        return {item: n for item, n in counts.most_common(most) if n >= min(least, 2 + len(recipes) // 1000)}

    titles = frequent(map(title_bigrams, recipes), 21, 1047)
    ingredients = frequent(map(data.ingredient_names, recipes), 4, 4102)
    words = frequent((data.words(" ".join(field_texts(r).values())) for r in recipes), 4, 30_000)
    titles, ingredients, ids = ({x: i for i, x in enumerate(items, 1)} for items in (titles, ingredients, words))
    return Labels(titles, ingredients, ids, [math.log(1 + len(recipes) / count) for count in words.values()])


class Inputs:
    """Turns photos and recipes into what the encoders read."""

    def __init__(self, cfg: Config, labels: Labels) -> None:
        self.cfg, self.labels, self.idf = cfg, labels, np.array([0, *labels.idf], np.float32)
        self.frozen = functools.cache(evaluate.Encoder)

    def features(self, encoder: evaluate.Encoder, side: Any, items: Sequence[Any], cache: bool) -> Any:
        """A frozen encoder's vector for each of some "photos" or "texts"."""

        def of_photos(paths: Sequence[Path]) -> Tensor:
            return encoder.photos(data.in_threads(data.read_photo, paths))[:, None]

        compute, batch = (of_photos, 8) if side == "photos" else (encoder.texts, 32)
        if cache:
            return evaluate.cached(f"{side}-{encoder.identity(side)}", items, compute, batch)
        return torch.cat([compute(part) for part in data.batched(items, batch)])

    def photos(self, paths: Sequence[Path], cache: bool = True) -> Any:
        """Something to index with rows: frozen features, or pixels."""
        if not self.cfg.photo_encoder:
            return evaluate.photo_pixels(paths, self.cfg.photo_size, cache)
        return self.features(self.frozen(self.cfg.photo_encoder), "photos", paths, cache)

    def recipes(self, recipes: Sequence[data.Recipe], cache: bool = True) -> list[Text]:
        if not self.cfg.text_encoder:
            return [Text(self.sequences(recipe), self.idf[:0], torch.empty(0)) for recipe in recipes]
        texts = [x.lower() if name in self.cfg.fields else "" for r in recipes for name, x in field_texts(r).items()]
        short = [text for i, text in enumerate(texts) if FIELDS[i % 3] != "steps"]
        given = torch.tensor(list(map(bool, short)))
        found = self.features(self.frozen(self.cfg.text_encoder), "texts", list(filter(None, short)) or [""], cache)
        features = (found[:].cpu().float()[given.cumsum(0) - 1] * given[:, None]).split(2)  # zero for an empty text
        bags = data.batched([self.bag(text, BAG_WEIGHTS[i % 3]) for i, text in enumerate(texts)], 3)
        return [Text([ids for ids, _ in bag], np.concatenate([w for _, w in bag]), x) for bag, x in zip(bags, features)]

    def word_ids(self, text: str) -> np.ndarray:
        return np.array([self.labels.words.get(word, 0) for word in data.words(text)] or [0])

    def bag(self, text: str, length: float) -> tuple[np.ndarray, np.ndarray]:
        """The distinct words of a text, with TF-IDF weights of the given length."""
        ids, counts = np.unique(self.word_ids(text), return_counts=True)
        weights = (1 + np.log(counts, dtype=np.float32)) * self.idf[ids]
        return ids, length * weights / (np.linalg.norm(weights) + 1e-6)

    def sequences(self, recipe: data.Recipe) -> list[np.ndarray]:
        """The first 20 ingredients, then each step. A title, if it is read, counts as the first step."""
        fields = self.cfg.fields
        names = data.ingredient_names(recipe)[:20] if "ingredients" in fields else []
        steps = [recipe.title] * ("title" in fields) + recipe.steps * ("steps" in fields)
        return [np.array([self.labels.ingredients.get(n, 0) for n in names] or [0]), *map(self.word_ids, steps or [""])]


class Pairs:
    """Recipes with their photos, ready to batch. Training draws one of a recipe's photos; scoring takes the first."""

    def __init__(self, inputs: Inputs, recipes: Sequence[data.Recipe], training: bool = False) -> None:
        self.cfg, self.labels, self.recipes = inputs.cfg, inputs.labels, recipes
        photos = [recipe.photos if training else recipe.photos[:1] for recipe in recipes]
        self.paths, self.counts = list(itertools.chain(*photos)), torch.tensor(list(map(len, photos)))
        self.firsts = self.counts.cumsum(0) - self.counts
        self.photos, self.texts = inputs.photos(self.paths), inputs.recipes(recipes)
        self.pixels = evaluate.photo_pixels(self.paths, self.cfg.photo_size) if training and self.cfg.draws else None
        classes = ([self.labels.titles[b] for b in title_bigrams(r) if b in self.labels.titles] for r in recipes)
        self.title_class = torch.tensor([min(found, default=0) for found in classes])  # the most frequent bigram

    def batch(self, rows: Tensor) -> Batch:
        cfg, chosen = self.cfg, (self.firsts[rows] + (torch.rand(len(rows)) * self.counts[rows]).long()).numpy()
        vary = augment if cfg.augment else Tensor.float
        if cfg.photo_encoder:
            photos = self.photos[chosen]
            pixels = vary(self.pixels[chosen[: cfg.drawn]]) if self.pixels else torch.empty(0)
        else:
            photos = vary(self.photos[chosen])
            pixels = photos[: cfg.drawn]
        present = np.zeros((len(rows), len(self.labels.ingredients) + 1), np.float32)
        for marks, row in zip(present, rows.tolist()):
            marks[[self.labels.ingredients.get(name, 0) for name in data.ingredient_names(self.recipes[row])]] = 1
        texts = [self.texts[row] for row in rows.tolist()]
        return Batch(photos, texts, data.to_device(self.title_class[rows]), joined([present[:, 1:]]), pixels)

    def embed(self, model: Model) -> tuple[Tensor, Tensor]:
        return embed(model, model.photo_encoder, self.photos), embed(model, model.recipe_encoder, self.texts)

    def centre(self, model: Model) -> None:
        if isinstance(model.photo_encoder, Corrected):
            model.photo_encoder.mean.copy_(self.photos[:20_000].float().mean(0))
        if isinstance(model.recipe_encoder, FrozenRecipe):
            x = torch.stack([text.features for text in self.texts[:20_000]]).float()
            model.recipe_encoder.corrected.mean.copy_(x.sum(0) / x.any(2, keepdim=True).sum(0).clamp_min(1))

    @torch.no_grad()
    def settle(self, model: Model, batches: Sequence[Tensor]) -> None:
        """A trained photo encoder's batch statistics lag behind its weights, which can halve recall. Renew them."""
        for rows in () if self.cfg.photo_encoder else batches:
            model.photo_encoder(self.batch(rows).photos)

    def remember(self, model: Model) -> None:
        """Keep training embeddings in the model, to tell hubs by."""
        if count := model.known.shape[1]:
            model.known[0] = embed(model, model.photo_encoder, self.photos[self.firsts[:count].numpy()])
            model.known[1] = embed(model, model.recipe_encoder, self.texts[:count])


def augment(pixels: Tensor) -> Tensor:
    """A random seven eighths of each photo, mirrored half of the time."""
    frames = torch.eye(2, 3).repeat(len(pixels), 1, 1) * 0.875
    frames[:, 0, 0] *= 2 * torch.randint(2, (len(pixels),)) - 1
    frames[:, :, 2].uniform_(-0.125, 0.125)
    grid = F.affine_grid(data.to_device(frames), list(pixels.shape), align_corners=False)
    return F.grid_sample(pixels.float(), grid, "bicubic", "border", align_corners=False).clamp(-1, 1)


@torch.no_grad()
def embed(model: Model, encoder: nn.Module, items: Any) -> Tensor:
    """Photos or recipes in the shared space, (items, width)."""
    model.eval()
    parts = (items[start : start + 64] for start in data.progress(range(0, len(items), 64), "Embedding"))
    return torch.cat([model.embed(encoder(part.float() if isinstance(part, Tensor) else part)) for part in parts])


# --------------------------------------------------- A trained run ---------------------------------------------------


class RDEGAN:
    """A model with its labels. `load(run)` gives one."""

    def __init__(self, model: Model, inputs: Inputs, folder: Path) -> None:
        self.model = model.to(data.DEVICE).to(memory_format=torch.channels_last)
        self.inputs, self.folder = inputs, folder
        self.collection = functools.cache(self.read_collection)

    def embed_photos(self, paths: Sequence[Path], cache: bool = True) -> Tensor:
        return embed(self.model, self.model.photo_encoder, self.inputs.photos(paths, cache))

    def embed_recipes(self, recipes: Sequence[data.Recipe], cache: bool = True) -> Tensor:
        return embed(self.model, self.model.recipe_encoder, self.inputs.recipes(recipes, cache))

    def meaning(self, photo: Path | str | None = None, recipe: data.Recipe | None = None, text: str = "") -> Tensor:
        """The embedding of a photo, a recipe or free text, (1, width)."""
        if [bool(photo), bool(recipe), bool(text.strip())].count(True) != 1:
            raise data.InputError("give exactly one of --photo, --recipe and --text")
        if photo:
            return self.embed_photos([Path(photo)], cache=False)
        recipe = recipe or data.Recipe(title=text)
        if not any(field_texts(recipe)[name] for name in self.model.cfg.fields):  # a model that reads no title
            text = " ".join(data.words(" ".join(field_texts(recipe).values())))
            names = sorted((n for n in self.inputs.labels.ingredients if f" {n} " in f" {text} "), key=text.index)
            recipe = data.Recipe(title=text, steps=names or [text], names=names)
        return self.embed_recipes([recipe], cache=False)

    def save_collection(self, recipes: Sequence[data.Recipe], path: Path) -> None:
        photos = [(recipe, photo) for recipe in recipes for photo in recipe.photos]
        vectors = {"recipes": self.model.searchable(self.embed_recipes(recipes), False).half()}
        if photos:
            vectors["photos"] = self.model.searchable(self.embed_photos([p for _, p in photos]), True).half()
        entries = {"recipes": [{"id": r.id, "title": r.title} for r in recipes]}
        entries["photos"] = [{"id": r.id, "title": r.title, "photo": str(p.resolve())} for r, p in photos]
        data.save_tensors(path, vectors, kind="collection", entries=entries)

    def read_collection(self, path: Path | str | None) -> tuple[dict[str, Tensor], dict[str, list[data.Row]]]:
        """Vectors and descriptions of the "recipes" and "photos" to search: the run's own, or those at `path`."""
        file = self.folder / "collection.safetensors"
        if path:
            recipes = data.with_readable_photos(data.read_recipes(path))
            weights = evaluate.weights_digest(self.model)
            name = data.digest(weights, data.recipes_digest(recipes), [r.photos for r in recipes])
            if not (file := data.cache_folder() / f"collections/{name}.safetensors").exists():
                self.save_collection(recipes, file)
        vectors, record = data.load_tensors(file, "collection")
        return {name: x.to(data.DEVICE).float() for name, x in vectors.items()}, record["entries"]

    def nearest(self, embeddings: Tensor, of_photos: bool, among: Path | str | None = None, top: int = 5) -> list[Any]:
        """For each photo's embedding the nearest recipes, or for each recipe's the nearest photos."""
        (vectors, entries), side = self.collection(among), "recipes" if of_photos else "photos"
        if side not in vectors or top < 1:
            raise data.InputError("--top must be at least 1" if top < 1 else f"{among}: has no photos to search")
        queries, top = self.model.searchable(embeddings, of_photos), min(top, len(entries[side]))
        best = (pair for part in queries.split(256) for pair in zip(*(part @ vectors[side].T).topk(top)))
        return [[{"score": s, **entries[side][i]} for s, i in zip(scores.tolist(), at.tolist())] for scores, at in best]

    def search(self, among: Path | str | None = None, top: int = 5, **query: Any) -> list[data.Row]:
        """The recipes nearest to `photo=`, or the photos nearest to `recipe=` or `text=`."""
        return self.nearest(self.meaning(**query), bool(query.get("photo")), among, top)[0]

    @torch.no_grad()
    def draw(self, meanings: Tensor, shapes: Sequence[Path], stage: int = 0) -> list[Image.Image]:
        """G(meaning, shape of the photo) for each pair, by default with the last stage."""
        if not self.model.painters:
            raise data.InputError("this run was trained without generation")
        painter, images = self.model.painters[stage - 1], []
        for part, paths in zip(meanings.split(32), data.batched(shapes, 32)):
            with data.autocast():
                shape = painter.shape(data.read_pixels(paths, self.model.cfg.photo_size))
                images += data.to_images(painter.generator(part, shape))
        return images

    def generate(self, shape: Path | str, **query: Any) -> Image.Image:
        """The meaning of `photo=`, `recipe=` or `text=`, in the shape of another photo."""
        return self.draw(self.meaning(**query), [Path(shape)])[0]

    def score(self, recipes: Sequence[data.Recipe], out: Path | None) -> data.Row:
        """Retrieval and generation on these pairs. `out` receives the embeddings and the figures."""
        pairs = Pairs(self.inputs, recipes)
        (V, R), fid = pairs.embed(self.model), self.model.cfg.fid_model
        results: data.Row = {"pairs": len(recipes), "retrieval": retrieval(self.model, V, R)}
        if len(recipes) >= 10_000:
            results["retrieval"] += retrieval(self.model, V, R, 10_000)
        if self.model.cfg.hubs:
            results["retrieval with hubs left as they are"] = evaluate.retrieval_scores(V, R)[:2]
        if self.model.cfg.text_encoder and "title" in self.model.cfg.fields:
            titles = self.embed_recipes([data.Recipe(title=r.title) for r in recipes])
            results["retrieval from titles alone"] = retrieval(self.model, V, titles)[:2]
        if self.model.painters:
            stages = len(self.model.painters)
            results["generation"] = evaluate.generation_scores(self.draw, stages, V, R, pairs.paths, fid)
        if out:
            evaluate.save_retrieval(self.model.searchable(V, True), self.model.searchable(R, False), recipes, out)
        if out and self.model.painters:
            n = min(6, len(recipes))
            images = self.draw(V[-n:].repeat_interleave(n, 0), pairs.paths[:n] * n)
            evaluate.swap_grid(images, recipes[-n:], pairs.paths[:n], out / "grid.png")
        return results

    def test(self, path: Path | str, split: str = "test", out: Path | None = None) -> data.Row:
        """Score a split of any collection, or "all" of it."""
        recipes = data.read_pairs(path)
        if not (recipes := recipes if split == "all" else data.by_split(recipes).get(split, [])):
            raise data.InputError(f"{path}: has no {split} recipes; --split all scores every recipe")
        return {"split": split} | self.score(recipes, out)


def load(run: Path | str) -> RDEGAN:
    weights, record = data.load_tensors(Path(run, "weights.safetensors"), "rdegan")
    cfg, labels = Config(**record["config"]), Labels(**record["labels"])
    model = Model(cfg, labels, *record["sizes"])
    model.load_state_dict(weights)
    return RDEGAN(model.eval(), Inputs(cfg, labels), Path(run))


# ------------------------------------------------------ Commands ------------------------------------------------------


def train(cfg: Config) -> data.Row:
    """Train, or resume, then score the test split."""
    out = Path(cfg.out or f"runs/rdegan-{cfg.preset}")
    recipes = data.read_pairs(cfg.data or evaluate.demo_set("dishes"), cfg.limit)
    splits = data.by_split(recipes)
    counts = ", ".join(f"{len(part)} {name}" for name, part in splits.items())
    if min(len(splits["train"]), len(splits["val"])) < 2:
        raise data.InputError(f"{cfg.data}: training needs two train and two val recipes, but there are {counts}")
    data.note(f"Recipes: {counts}. Training on {data.DEVICE}")
    data.note_departures(cfg, PAPER)
    with data.claim(out, "config.json", asdict(cfg) | {"recipes": data.recipes_digest(recipes)}):
        if results := data.read_results(out):
            return results
        inputs = Inputs(cfg, derive_labels(splits["train"]))
        if cfg.draws and cfg.fid_model:
            evaluate.Encoder(cfg.fid_model)  # if it cannot be had, say so now and not after training
        training, validation = Pairs(inputs, splits["train"], training=True), Pairs(inputs, splits["val"])
        sizes = training.photos[:1].shape[-1], training.texts[0].features.shape[-1], len(training.recipes)
        torch.manual_seed(cfg.seed)
        trained = RDEGAN(Model(cfg, inputs.labels, *sizes), inputs, out)
        training.centre(trained.model)
        history = fit(trained.model, training, validation, out)

        def save() -> data.Row:
            record = {"config": asdict(cfg), "labels": inputs.labels._asdict(), "sizes": sizes}
            data.save_tensors(out / "weights.safetensors", trained.model.state_dict(), kind="rdegan", **record)
            trained.save_collection(recipes, out / "collection.safetensors")
            evaluate.draw_curves(history, out / "curves.png")
            split = cfg.score if splits[cfg.score] else "val"
            return data.finish(out, {"split": split} | trained.score(splits[split], out))

        return data.first_only(save)


def test(run: Path, data_: data.DataFlag, split: str = "test", out: Path | None = None) -> data.Row:
    """Score a --split of any recipes: train, val, test or all. --out, a new folder, gets embeddings and figures."""
    return load(run).test(data_, split, out and data.new_path(out))


def search(
    run: Path,
    photo: Path | None = None,
    recipe: Path | None = None,
    text: str = "",
    data_: data.OptionalDataFlag = None,
    top: int = 5,
) -> data.Row:
    """Find recipes for a photo, or photos for a recipe file or a text: in the run's own collection, or in --data."""
    query = {"photo": photo, "recipe": recipe and data.read_recipe(recipe), "text": text}
    return {"nearest": load(run).search(data_, top, **query)}


def generate(
    run: Path, shape: Path, out: Path, photo: Path | None = None, recipe: Path | None = None, text: str = ""
) -> data.Row:
    """Draw the meaning of a photo, a recipe file or a text in the shape of another photo."""
    if out.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
        raise data.InputError(f"{out}: --out must end in .png, .jpg or .webp")
    with data.writing(data.new_path(out)) as partial:
        load(run).generate(shape, photo=photo, recipe=recipe and data.read_recipe(recipe), text=text).save(partial)
    return {"image": str(out)}


def main() -> None:
    data.main_of(__doc__, {"train": train, "test": test, "search": search, "generate": generate}, PRESETS)


if __name__ == "__main__":
    main()
