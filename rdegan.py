"""RDEGAN: match recipes and photos, and draw any recipe in the shape of any dish.

python rdegan.py [--data PATH] [--preset quick|paper|demo] [--out RUN]    train, then score
python rdegan.py test --run RUN --data PATH [--out DIR]
python rdegan.py search --run RUN (--photo FILE | --recipe FILE | --text "...") [--data PATH]
python rdegan.py generate --run RUN (--photo | --recipe | --text) ... --shape PHOTO --out FILE
"""

# Sugiyama and Yanai, "Cross-Modal Recipe Embeddings by Disentangling Recipe Contents and Dish
# Styles", ACM Multimedia 2021: https://doi.org/10.1145/3474085.3475422
#
# A dish photo holds a meaning (which recipe) and a shape (plate, layout, viewpoint). The paper
# claims that embedding the meaning alone improves retrieval, and lets a generator G draw any
# meaning in any shape. Equation numbers are those of the authors' Japanese report.
#
#   1. Settings           4. Training                    7. Using a trained run
#   2. Networks           5. Labels and batches          8. Commands
#   3. Losses, eqs. 1-7   6. What quick and demo add
#
# V and R are the meanings of a photo and of a recipe, and S is a photo's shape.

import signal

if __name__ == "__main__":  # Ctrl-C during the imports ends quietly
    signal.signal(signal.SIGINT, signal.SIG_DFL)

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    import data
    import evaluate
    from support import cache, checkpoints, cli, collection, demos, devices, dishes, encoders
    from support import figures, files, migrations, photos, pixels, runs, settings, twins, words
    from support.console import RANK, InputError, Row, note, progress, render
    from support.photos import Photo
else:
    from . import data, evaluate
    from .support import cache, checkpoints, cli, collection, demos, devices, dishes, encoders
    from .support import figures, files, migrations, photos, pixels, runs, settings, twins, words
    from .support.console import RANK, InputError, Row, note, progress, render
    from .support.photos import Photo

# ------------------------------------------ 1. Settings ------------------------------------------

Field = Literal["title", "ingredients", "steps"]
FIELDS: tuple[Field, ...] = ("title", "ingredients", "steps")
SIGLIP = "google/siglip-base-patch16-224"
SIGLIP2 = "google/siglip2-base-patch16-224"


@dataclass(frozen=True)
class Paper:
    """The paper's settings. Where it is silent, those of ACME and MUNIT, which it builds on."""

    cnn: str = "microsoft/resnet-50"  # starts each image encoder: a hub id, a folder or "small"
    fields: tuple[Field, ...] = ("ingredients", "steps")  # what the recipe encoder reads
    width: int = 1024  # of the shared space
    word_width: int = 300  # of the LSTMs' word and ingredient vectors
    size: int = 112  # of generated images; a ResNet reads twice this
    channels: int = 256  # of the generators at their coarsest
    kernel: int = 5  # of the convolutions after upsampling
    first_shape: Literal["vector", "map", "none"] = "vector"  # in stage 1; none is ACME's way
    w_class: float = 0.02  # the weight of eq. 1; at 0, a loss is not computed
    w_alignment: float = 0.01  # of eq. 2
    w_triplet: float = 1.0  # of eq. 3
    w_generation: float = 0.02  # of eq. 4
    w_disentangle: float = 0.005  # of eq. 5
    w_reconstruction: float = 0.5  # of eq. 6
    margin: float = 0.3  # α in eq. 3
    distance: Literal["cosine", "euclidean"] = "cosine"  # d in eq. 3
    epochs: int = 50  # of stage 1, Encode Vector
    map_epochs: int = 50  # of stage 2, Encode Map
    batch: int = 64  # pairs in a step of stage 1, in each process
    drawn: int = 64  # how many of them get generated images; also the batch of stage 2
    lr: float = 1e-4  # of the meaning encoders and the shared layer
    gan_lr: float = 1e-4  # of all other networks
    beta2: float = 0.999  # Adam's memory of gradient sizes
    slow_after: float = 0.4  # after this share of a stage, learning rates fall to a tenth


@dataclass(frozen=True)
class Additions:
    """What quick and demo add to the paper. Each is off by default."""

    photo_encoder: str = ""  # a frozen model for photos, in place of the CNN: hub id or folder
    text_encoder: str = ""  # a frozen model for recipes, in place of the LSTMs
    dropout: float = 0.0  # on frozen features and on words, where they are corrected
    drop_fields: float = 0.0  # the chance of hiding each field from a frozen text encoder
    softness: float = 0.0  # eq. 3 takes a soft minimum over the negatives, at this temperature
    hubs: float = 0.0  # in retrieval, mark down what is near to many training pairs by this much
    map_channels: int = 0  # narrow the shape map to this many channels
    shape_noise: float = 0.0  # added to the shape in training, so that G relies on the meaning
    w_pixel: float = 0.0  # the weight of MUNIT's pixel L1
    judge_swaps: bool = False  # D also sees the swap G(V1, S2); a backbone's D always does
    judge_meaning: bool = False  # stage 2's D is told the recipe; a backbone's D always is
    average_generated: bool = False  # eq. 4 averages its generated terms, where the paper adds
    augment: bool = False  # shift and mirror the training photos
    map_lr_factor: float = 1.0  # stage 2 learns at this many times gan_lr
    backbone: str = ""  # a frozen ResNet. With one, stage 2 repaints only the food, with its own D
    neighbours: int = 0  # before drawing, blend a meaning with so many training photos' near it
    least_steps: int = 0  # in an epoch of stage 2, unless --limit is given


@dataclass(frozen=True)
class Run:
    """What to train on, and what to report."""

    preset: Literal["quick", "paper", "demo"] = "paper"  # quick with --data, demo without
    data: str = ""  # recipes as JSON Lines, JSON, CSV or Recipe1M; without it, the demo dishes
    out: str = ""  # the run folder; by default under runs/
    init_from: str = ""  # a finished run whose networks and labels this one starts from
    seed: int = 1  # of the weights and the batches
    limit: int = 0  # read only this many recipes; 0 reads all
    score: Literal["test", "val"] = "test"  # the split to report; use val while tuning
    fid_model: str = evaluate.INCEPTION  # the extractor for FID; "" skips FID
    judge: str = "auto"  # names the dishes in swaps; auto is a SigLIP not trained with, "" skips
    reading: Literal[1, 2] = 2  # leave at 2; 1 is how runs of release 0.2 split and read recipes


@dataclass(frozen=True)
class Config(Run, Paper, Additions, settings.Settings):
    def __post_init__(self) -> None:
        self.require(
            positive="width word_width size channels kernel lr gan_lr map_lr_factor",
            shares="beta2 dropout drop_fields hubs",
        )
        if self.size % 16 or self.channels % 4 or self.width % 4 or self.kernel % 2 == 0:
            raise InputError(
                "--size must be a multiple of 16, --channels and --width of 4, and --kernel odd"
            )
        has_loss = self.generates or self.w_class or self.w_triplet
        if min(self.batch, self.drawn) < 2 or not self.fields or not has_loss:
            raise InputError("training needs batches of two or more, a field to read, and a loss")
        if not (self.epochs or (self.init_from and self.map_epochs and self.generates)):
            raise InputError("--epochs 0 trains stage 2 alone, and needs --init-from")

    @property
    def generates(self) -> bool:
        return any((self.w_generation, self.w_disentangle, self.w_reconstruction, self.w_pixel))

    @property
    def photo_size(self) -> int:
        """The shape map is size / 4 wide. A ResNet shrinks by 8 to get there, a small CNN by 4."""
        return self.size if self.cnn == "small" else 2 * self.size

    @property
    def needs_stand_in(self) -> bool:
        return bool(self.photo_encoder and (self.w_disentangle or self.w_reconstruction))


PAPER = Config()
QUICK = replace(
    PAPER,
    preset="quick",
    cnn="small",
    fields=FIELDS,
    width=768,
    size=64,
    channels=64,
    kernel=3,
    w_alignment=0.001,
    w_disentangle=0.000025,  # at 0.005, its gradient through the backbone drowns the others
    w_reconstruction=0.075,
    distance="euclidean",
    epochs=24,
    map_epochs=5,
    batch=256,
    drawn=8,
    lr=3e-5,
    gan_lr=3e-4,  # any higher, and stage 1's generator collapses to one picture
    beta2=0.99,
    slow_after=0.8,
    photo_encoder=SIGLIP2,
    text_encoder=SIGLIP2,
    dropout=0.5,
    drop_fields=0.15,
    softness=0.01,
    hubs=0.7,
    map_channels=3,
    shape_noise=0.9,
    w_pixel=0.05,
    judge_swaps=True,
    judge_meaning=True,
    average_generated=True,
    augment=True,
    map_lr_factor=1.5,
    backbone="timm/resnet18.a1_in1k",
    neighbours=16,
    least_steps=300,
)
DEMO = replace(
    PAPER,
    preset="demo",
    cnn="small",
    width=64,
    word_width=32,
    size=32,
    channels=48,
    kernel=3,
    w_class=0.3,
    w_generation=0.002,
    w_disentangle=0.006,
    w_reconstruction=0.04,
    distance="euclidean",
    epochs=60,
    map_epochs=70,
    drawn=16,
    lr=3e-3,
    gan_lr=2e-3,
    beta2=0.95,
    slow_after=0.8,
    softness=0.1,
    map_channels=4,
    shape_noise=0.5,
    w_pixel=0.2,
    judge_swaps=True,
    judge_meaning=True,
    average_generated=True,
    fid_model="",
    judge="",
)
Config.presets = {"quick": QUICK, "paper": PAPER, "demo": DEMO}

# ------------------------------------------ 2. Networks ------------------------------------------


def mlp(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise(widths):
        layers += [nn.Linear(before, after), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers[:-1])


def conv_block(before: int, after: int, kernel: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(before, after, kernel, stride, padding=kernel // 2)
    return nn.Sequential(convolution, nn.GroupNorm(1, after), nn.ReLU(inplace=True))


def last_layer(before: int, after: int) -> nn.Sequential:
    """Hardest negatives pull a new encoder's outputs into one point. Batch norm rules that out."""
    standardise = nn.BatchNorm1d(after, momentum=0.5, affine=False)
    return nn.Sequential(nn.Linear(before, after), standardise)


class CNN(nn.Module):
    """An ImageNet ResNet without its classifier. `cut` ends it early, after its second stage."""

    def __init__(self, cfg: Config, cut: bool) -> None:
        super().__init__()
        self.size = cfg.photo_size
        if cfg.cnn == "small":
            self.layers, self.channels = small_cnn(cfg, cut)  # section 6
        else:
            resnet = encoders.resnet(cfg.cnn)
            stages = 2 if cut else 4
            self.layers = nn.Sequential(resnet.embedder, *resnet.encoder.stages[:stages])
            self.channels = resnet.config.hidden_sizes[stages - 1]
        self.mean = nn.Buffer(pixels.imagenet_mean())
        self.std = nn.Buffer(pixels.imagenet_std())

    def train(self, mode: bool = True) -> CNN:
        """Batch norm keeps ImageNet's statistics, or generated images would corrupt them."""
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        images = pixels.resize(images, self.size)  # (batch, 3, side, side), in [-1, 1]
        return self.layers((images - self.mean) / self.std)  # (batch, channels, rows, columns)


def photo_encoder(cfg: Config) -> nn.Sequential:
    """E_V^m, a photo's meaning: a ResNet-50 with a new last layer. Gives (batch, width)."""
    cnn = CNN(cfg, cut=False)
    pooled = [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(cnn, *pooled, *last_layer(cnn.channels, cfg.width))


class Sequences(NamedTuple):
    """A recipe as the LSTMs read it."""

    ingredients: np.ndarray  # ids
    steps: list[np.ndarray]  # word ids, for each step


def last_state(lstm: nn.LSTM, sequences: Sequence[Tensor]) -> Tensor:
    """An LSTM's state after each sequence, (sequences, directions * hidden width)."""
    packed = nn.utils.rnn.pack_sequence(list(sequences), enforce_sorted=False)
    with devices.full_precision():  # half-precision gradients could underflow
        _, (state, _) = lstm(packed.float())  # (directions, sequences, hidden width)
    return torch.cat(list(state), 1)


def look_up(embedding: nn.Embedding, sequences: Sequence[np.ndarray]) -> Sequence[Tensor]:
    """Each sequence of ids as vectors, (its length, word width)."""
    vectors = embedding(devices.joined(sequences))  # all of them end to end, as one tensor
    return vectors.split([len(ids) for ids in sequences])


class RecipeLSTM(nn.Module):
    """E_R, a recipe's meaning: a BiLSTM over ingredients, a hierarchical LSTM over steps."""

    def __init__(self, cfg: Config, labels: Labels) -> None:
        super().__init__()
        self.ingredient = nn.Embedding(len(labels.ingredients) + 1, cfg.word_width)  # 0: unknown
        self.word = nn.Embedding(len(labels.words) + 1, cfg.word_width)
        self.over_ingredients = nn.LSTM(cfg.word_width, cfg.word_width, bidirectional=True)
        self.over_words = nn.LSTM(cfg.word_width, cfg.width)
        self.over_steps = nn.LSTM(cfg.width, cfg.width)
        self.out = last_layer(2 * cfg.word_width + cfg.width, cfg.width)

    def forward(self, recipes: Sequence[Sequences]) -> Tensor:
        names = look_up(self.ingredient, [recipe.ingredients for recipe in recipes])
        ingredients = last_state(self.over_ingredients, names)  # (batch, 2 * word width)

        all_steps = list(itertools.chain.from_iterable(recipe.steps for recipe in recipes))
        step_vectors = last_state(self.over_words, look_up(self.word, all_steps))  # (steps, width)
        by_recipe = step_vectors.split([len(recipe.steps) for recipe in recipes])
        steps = last_state(self.over_steps, by_recipe)  # (batch, width)

        return self.out(torch.cat([ingredients, steps], 1))  # (batch, width)


class ShapeEncoder(nn.Module):
    """E_V^s, a photo's shape: a second ResNet, cut early.

    Its output is stage 2's shape map. A new convolution and a linear layer make stage 1's vector.
    """

    def __init__(self, cfg: Config, kind: str) -> None:
        super().__init__()
        self.cnn = CNN(cfg, cut=True)
        self.channels = cfg.map_channels or self.cnn.channels  # of the map
        self.head = nn.Sequential()
        if kind == "vector":
            channels = cfg.channels // 4
            side = cfg.size // 8
            self.head = nn.Sequential(
                nn.Conv2d(self.cnn.channels, channels, 3, stride=2, padding=1),
                nn.InstanceNorm2d(channels),
                nn.Flatten(),
                nn.Linear(channels * side * side, cfg.width, bias=False),
            )
        elif cfg.map_channels:  # an addition
            self.head.append(nn.Conv2d(self.cnn.channels, cfg.map_channels, 1))

    def forward(self, images: Tensor) -> Tensor:
        S = self.head(self.cnn(images))  # (batch, width), or (batch, channels, size / 4, size / 4)
        return F.group_norm(S, 1)  # normalised, or eq. 6 could be met by shrinking it


class NoShape(nn.Module):
    """ACME's way, for comparison: the generator gets the meaning alone."""

    def forward(self, images: Tensor) -> Tensor:
        return images.new_zeros(len(images), 0)


def upsampler(cfg: Config, doublings: int) -> nn.Sequential:
    """Features to an image in [-1, 1]. The last two doublings halve the channels."""
    widths = [cfg.channels] * (doublings - 1) + [cfg.channels // 2, cfg.channels // 4]
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise(widths):
        layers += [nn.Upsample(scale_factor=2), conv_block(before, after, cfg.kernel)]
    to_rgb = nn.Conv2d(widths[-1], 3, cfg.kernel, padding="same")
    return twins.Upsampling(*layers, to_rgb, nn.Tanh())  # an nn.Sequential, but faster


class VectorGenerator(nn.Module):
    """G of stage 1, Encode Vector: the meaning and shape vectors are joined and upsampled."""

    def __init__(self, cfg: Config, inputs: int) -> None:
        super().__init__()
        self.side = cfg.size // 16
        self.start = nn.Linear(inputs, self.side * self.side * cfg.channels)
        self.up = upsampler(cfg, doublings=4)

    def forward(self, meaning: Tensor, S: Tensor) -> Tensor:
        x = self.start(torch.cat([meaning, S], 1))
        x = x.view(len(x), self.side, self.side, -1).permute(0, 3, 1, 2)  # (batch, channels, ...)
        return self.up(x)  # (batch, 3, size, size)


def adain(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Each channel keeps its layout, but takes its mean and its spread from the meaning."""
    centred = x - x.mean((2, 3), keepdim=True)  # (batch, channels, rows, columns)
    spread = (centred.square().mean((2, 3), keepdim=True) + 1e-5).sqrt()
    return centred * (scale[..., None, None] / spread) + shift[..., None, None]


class ResidualBlock(nn.Module):
    """x + AdaIN(conv(ReLU(AdaIN(conv(x))))), as in MUNIT."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.second = nn.Conv2d(channels, channels, 3, padding=1, bias=False)

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        """style: (batch, 4 * channels). Where it is 0, the block adds nothing."""
        first_scale, first_shift, second_scale, second_shift = style.to(x.dtype).chunk(4, 1)
        h = adain(self.first(x), 1 + first_scale, first_shift).relu()
        return x + adain(self.second(h), second_scale, second_shift)


class MapGenerator(nn.Module):
    """G of stage 2, Encode Map: the shape map passes residual blocks that the meaning styles."""

    def __init__(self, cfg: Config, inputs: int) -> None:
        super().__init__()
        hidden = 4 * cfg.channels
        style_width = 4 * cfg.channels  # of a block: two scales and two shifts for each channel
        self.mlp = mlp(cfg.width, hidden, hidden, 4 * style_width)
        self.blocks = nn.ModuleList(ResidualBlock(cfg.channels) for _ in range(4))
        self.start = nn.Conv2d(inputs, cfg.channels, 3, padding=1)
        self.up = upsampler(cfg, doublings=2)

    def forward(self, meaning: Tensor, S: Tensor) -> Tensor:
        styles = self.mlp(meaning).chunk(len(self.blocks), 1)
        x = self.start(S)  # (batch, channels, size / 4, size / 4)
        for block, style in zip(self.blocks, styles):
            x = block(x, style)
        return self.up(x)  # (batch, 3, size, size)


def projection(features: Tensor, condition: Tensor) -> Tensor:
    """How well each patch fits a condition: their dot product (Miyato and Koyama 2018)."""
    return (features * condition[..., None, None]).sum(1, keepdim=True)  # (batch, 1, rows, columns)


class Discriminator(nn.Module):
    """D scores patches as real or generated, at one or two scales, given a condition or not."""

    def __init__(self, cfg: Config, scales: int, condition_width: int) -> None:
        super().__init__()
        widths = [3, cfg.channels // 2, cfg.channels, 2 * cfg.channels]
        self.scales = nn.ModuleList()
        self.scores = nn.ModuleList()
        for _ in range(scales):
            layers: list[nn.Module] = []
            for before, after in itertools.pairwise(widths):
                layers += [nn.Conv2d(before, after, 4, 2, 1), nn.LeakyReLU(0.2, inplace=True)]
            self.scales.append(nn.Sequential(*layers))
            self.scores.append(nn.Conv2d(widths[-1], 1, 1))
        self.is_conditional = condition_width > 0
        if self.is_conditional:
            self.condition = nn.Linear(condition_width, scales * widths[-1], bias=False)

    def forward(self, images: Tensor, condition: Tensor) -> Tensor:
        all_scores = []
        for scale, (layers, score) in enumerate(zip(self.scales, self.scores)):
            features = layers(F.avg_pool2d(images, 2) if scale else images)
            scores = score(features)  # (batch, 1, rows, columns)
            if self.is_conditional:
                embedded = self.condition(condition).chunk(len(self.scales), 1)[scale]
                scores = scores + projection(features, embedded)
            all_scores.append(scores.flatten(1))
        return torch.cat(all_scores, 1).float()  # (batch, patches)


class Stage(nn.Module):
    """The networks that each stage has of its own: E_V^s, G and D."""

    def __init__(self, cfg: Config, kind: str, classes: int) -> None:
        super().__init__()
        self.kind = kind
        self.shape_encoder: nn.Module
        self.generator: nn.Module
        if kind == "map":
            self.shape_encoder = ShapeEncoder(cfg, kind)
            self.generator = MapGenerator(cfg, self.shape_encoder.channels)
            condition_width = cfg.width if cfg.judge_meaning else 0
            self.discriminator = Discriminator(cfg, scales=2, condition_width=condition_width)
        else:
            has_shape = kind == "vector"
            self.shape_encoder = ShapeEncoder(cfg, kind) if has_shape else NoShape()
            self.generator = VectorGenerator(cfg, 2 * cfg.width if has_shape else cfg.width)
            self.discriminator = Discriminator(cfg, scales=1, condition_width=classes)

    def shape_of(self, shape_photos: Tensor) -> list[Tensor]:
        """What G takes beside the meaning."""
        return [self.shape_encoder(shape_photos)]


class Sizes(NamedTuple):
    """What the additions need to know of the data."""

    photo_features: int = 0  # the width of a frozen encoder's
    text_features: int = 0
    training_pairs: int = 0


class Logits(NamedTuple):
    titles: Tensor  # (batch, title classes)
    ingredients: Tensor  # (batch, ingredient labels)


class Model(nn.Module):
    """Every network of both stages."""

    def __init__(self, cfg: Config, labels: Labels, sizes: Sizes) -> None:
        super().__init__()
        self.cfg = cfg
        self.classes = len(labels.titles) + 1  # class 0 is the background
        width = cfg.width

        # E_V^m and E_R: the paper's, or frozen ones from section 6
        self.photo_encoder = (
            Corrected(cfg, 1, sizes.photo_features) if cfg.photo_encoder else photo_encoder(cfg)
        )
        self.recipe_encoder = (
            FrozenRecipe(cfg, labels, sizes) if cfg.text_encoder else RecipeLSTM(cfg, labels)
        )
        self.shared = nn.Linear(width, width, bias=False)  # FC
        self.classifier = nn.Linear(width, self.classes + len(labels.ingredients))  # C
        self.critic = mlp(width, width // 2, width // 4, 1)  # D_M

        self.stages = nn.ModuleList()
        if cfg.generates:
            self.stages.append(Stage(cfg, cfg.first_shape, self.classes))
        if cfg.generates and cfg.map_epochs:
            self.stages.append(FoodStage(cfg) if cfg.backbone else Stage(cfg, "map", self.classes))

        if cfg.needs_stand_in:  # section 6
            self.stand_in = stand_in(cfg)
        remembered = min(sizes.training_pairs, 8192) if cfg.hubs or cfg.neighbours else 0
        self.known = nn.Buffer(torch.zeros(2, remembered, width))  # training V and R: section 6

        # FC starts as the identity and C at the base rates, to spare a pretrained encoder
        nn.init.eye_(self.shared.weight)
        nn.init.zeros_(self.classifier.weight)
        odds_against = max(2, len(labels.ingredients) / 10)  # most ingredients are absent
        nn.init.constant_(self.classifier.bias, -math.log(odds_against))

    def stage(self, number: int) -> Stage | FoodStage:
        networks = self.stages[number - 1]
        assert isinstance(networks, Stage | FoodStage)
        return networks

    def embed(self, features: Tensor) -> Tensor:
        """V = FC(E_V^m(i)) and R = FC(E_R(t)), by one FC. The fixed length is our choice."""
        return F.normalize(self.shared(features).float()) * self.cfg.width**0.5  # (batch, width)

    def classify(self, embedding: Tensor) -> Logits:
        """C"""
        logits = self.classifier(embedding).float()
        return Logits(titles=logits[:, : self.classes], ingredients=logits[:, self.classes :])


# -------------------------------------- 3. Losses, eqs. 1-7 --------------------------------------


class Targets(NamedTuple):
    title_class: Tensor  # (batch,)
    ingredients: Tensor  # (batch, ingredient labels), 1 where present

    def first(self, count: int) -> Targets:
        return Targets(self.title_class[:count], self.ingredients[:count])


def class_loss(logits: Logits, targets: Targets) -> Tensor:
    """Eq. 1 for one side, L_title + L_ingr: an embedding must tell its class and ingredients."""
    title_sum = F.cross_entropy(logits.titles, targets.title_class, ignore_index=0, reduction="sum")
    with_a_class = (targets.title_class != 0).sum()  # the background has weight 0
    L_title = title_sum / with_a_class.clamp_min(1)

    ingredient_sum = F.binary_cross_entropy_with_logits(
        logits.ingredients, targets.ingredients, reduction="sum"
    )
    present = targets.ingredients.sum().clamp_min(len(targets.ingredients))  # one a pair at least
    L_ingr = ingredient_sum / present  # our choice: a mean over all labels would be next to 0
    return L_title + L_ingr


def alignment_loss(critic: nn.Module, photo_features: Tensor, recipe_features: Tensor) -> Tensor:
    """Eq. 2, as WGAN: the encoders close the gap E[D_M(E_V^m(i))] - E[D_M(E_R(t))]."""
    return critic(photo_features).float().mean() - critic(recipe_features).float().mean()


def gradient_penalty(critic: nn.Module, photo_features: Tensor, recipe_features: Tensor) -> Tensor:
    """The critic widens that gap, but must keep a slope of 1 between the two sides."""
    share = torch.rand(len(photo_features), 1, device=photo_features.device)
    between = share * photo_features + (1 - share) * recipe_features
    between = between.detach().requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


def cosine_distance(V: Tensor, R: Tensor) -> Tensor:
    with devices.full_precision():
        return 1 - F.normalize(V) @ F.normalize(R).T  # (photos, recipes)


def triplet_loss(d: Tensor, margin: float, nearest: Callable[..., Tensor] = torch.amin) -> Tensor:
    """Eq. 3: [d(Va, Rp) - d(Va, Rn) + α]+ + [d(Ra, Vp) - d(Ra, Vn) + α]+

    d is (photos, recipes), with the true pairs on its diagonal. n is the nearest negative.
    """
    positive = d.diagonal()
    negatives = d + 10 * torch.eye(len(d), device=d.device)  # no pair is its own negative
    photo_as_anchor = (positive - nearest(negatives, dim=1) + margin).relu()
    recipe_as_anchor = (positive - nearest(negatives, dim=0) + margin).relu()
    return (photo_as_anchor + recipe_as_anchor).mean()


def lsgan(scores: Tensor, as_real: bool) -> Tensor:
    """Stage 2: E[(D - 1)²] for what should pass as real, and E[D²] for what should not."""
    return (scores - 1).square().mean() if as_real else scores.square().mean()


def cgan(scores: Tensor, as_real: bool) -> Tensor:
    """Stage 1: -E[log σ(D)] for what should pass as real, and -E[log(1 - σ(D))] otherwise."""
    return -F.logsigmoid(scores if as_real else -scores).mean()


Gan = Callable[[Tensor, bool], Tensor]  # one of the two above


def generation_loss(gan: Gan, generated: Sequence[Tensor], share: float = 1) -> Tensor:
    """Eq. 4, L_G: G(V, S) and G(R, S) must pass as photos. Their expectations are added."""
    return share * torch.stack([gan(scores, True) for scores in generated]).sum()


def discriminator_loss(
    gan: Gan, real: Tensor, generated: Sequence[Tensor], share: float = 1
) -> Tensor:
    """Eq. 4, L_D: only the photo may pass."""
    return gan(real, True) + share * torch.stack([gan(scores, False) for scores in generated]).sum()


def disentangle_loss(redrawn: Logits, swapped: Logits, targets: Targets) -> Tensor:
    """Eq. 5: L_class(G(V1, S1), l1) + L_class(G(V1, S2), l1) + L_class(G(V2, S1), l2)

    Each pair of a batch is photo 1 of one swap and photo 2 of another, so over the batch the
    third term equals the second.
    """
    return class_loss(redrawn, targets) + 2 * class_loss(swapped, targets)


def vector_loss(shape_logits: Logits) -> Tensor:
    """L_vector, added to eq. 5 in stage 1: from the shape vector, all N classes must get 1 / N."""
    prediction = shape_logits.titles.softmax(1)
    return (prediction - 1 / prediction.shape[1]).square().mean()


def reconstruction_loss(
    S_found: Tensor, S_other: Tensor, meaning_found: Tensor, meaning: Tensor
) -> Tensor:
    """Eq. 6: |E_V^s(i1) - E_V^s(G(V2, S1))| + |E_V^m(i1) - E_V^m(G(V1, S2))|

    As in eq. 5, over a batch G(V2, S1) and G(V1, S2) are the same images. The targets are held
    constant, or the encoders could meet the loss by moving them.
    """
    has_shape = S_other.numel() > 0
    shape_loss = F.l1_loss(S_found, S_other.detach()) if has_shape else 0
    meaning_loss = F.l1_loss(meaning_found, meaning.detach())
    return shape_loss + meaning_loss


class Term(NamedTuple):
    weight: float
    loss: Tensor


@dataclass
class Losses:
    """To add a loss, put one more Term in `terms`. It is then trained on, logged and plotted."""

    terms: dict[str, Term] = field(default_factory=dict)  # of eq. 7
    adversaries: dict[str, Tensor] = field(default_factory=dict)  # what D_M and D minimise


def total_loss(terms: dict[str, Term]) -> Tensor:
    """Eq. 7: λ1 L_class + λ2 L_MA + λ3 L_Tri + λ4 L_G + λ5 L_Disentangle + λ6 L_Recon"""
    return torch.stack([term.weight * term.loss for term in terms.values()]).sum()


class Batch(NamedTuple):
    photos: Tensor  # what the photo encoder reads: pixels, or frozen features
    recipes: list[Sequences | FrozenText]
    targets: Targets
    pixels: Tensor  # (drawn, 3, side, side): the first photos, which get generated images


class Meanings(NamedTuple):
    """Each (batch, width)."""

    photo_features: Tensor  # E_V^m(i), before FC
    recipe_features: Tensor  # E_R(t), before FC
    V: Tensor
    R: Tensor

    def first(self, count: int) -> Meanings:
        return Meanings(*(side[:count] for side in self))


def all_losses(model: Model, batch: Batch, stage: int) -> Losses:
    """Stage 2 freezes both meaning encoders and FC, so only eqs. 4 to 6 are left to it."""
    with torch.set_grad_enabled(stage == 1):
        photo_features = model.photo_encoder(batch.photos)
        recipe_features = model.recipe_encoder(batch.recipes)
        V = model.embed(photo_features)
        R = model.embed(recipe_features)
    meanings = Meanings(photo_features, recipe_features, V, R)

    losses = Losses()
    if stage == 1:
        add_retrieval_losses(losses, model, meanings, batch.targets)
    if model.cfg.generates:
        networks = model.stage(stage)
        count = len(batch.pixels)
        inputs = (meanings.first(count), batch.targets.first(count), batch.pixels)
        if isinstance(networks, Stage):
            add_generation_losses(losses, model, networks, *inputs)
        else:
            add_food_losses(losses, model, networks, *inputs)  # section 6
    return losses


def add_retrieval_losses(
    losses: Losses, model: Model, meanings: Meanings, targets: Targets
) -> None:
    """Eqs. 1 to 3."""
    cfg = model.cfg
    photo_features, recipe_features, V, R = meanings

    if cfg.w_class:  # eq. 1
        loss = class_loss(model.classify(V), targets) + class_loss(model.classify(R), targets)
        losses.terms["class"] = Term(cfg.w_class, loss)

    if cfg.w_alignment:  # eq. 2
        gap = alignment_loss(model.critic, photo_features, recipe_features)
        penalty = gradient_penalty(model.critic, photo_features, recipe_features)
        losses.terms["alignment"] = Term(cfg.w_alignment, gap)
        losses.adversaries["critic"] = 10 * penalty - gap

    if cfg.w_triplet:  # eq. 3
        d = cosine_distance(V, R) if cfg.distance == "cosine" else euclidean_distance(V, R)
        nearest = soft_minimum(cfg.softness) if cfg.softness else torch.amin
        losses.terms["triplet"] = Term(cfg.w_triplet, triplet_loss(d, cfg.margin, nearest))


def add_generation_losses(
    losses: Losses,
    model: Model,
    networks: Stage,
    meanings: Meanings,
    targets: Targets,
    real: Tensor,
) -> None:
    """Eqs. 4 to 6. Each pair is photo 1, and its neighbour in the batch is photo 2."""
    cfg = model.cfg
    photo_features, _, V, R = meanings

    S = networks.shape_encoder(real)
    S_other = S.roll(1, 0)
    # `noisy` is an addition. In the paper, S goes in as it is.
    from_recipe = networks.generator(R, noisy(S, cfg))  # G(R, S)
    redrawn = networks.generator(V, noisy(S, cfg))  # G(V1, S1)
    swapped = networks.generator(V, noisy(S_other, cfg))  # G(V1, S2): this dish on another plate
    real = pixels.resize(real, cfg.size)

    if cfg.w_generation:  # eq. 4
        if networks.kind == "map":
            gan: Gan = lsgan
            condition = F.normalize(R.detach())  # an addition; the paper's D ignores it
        else:
            gan = cgan
            condition = F.one_hot(targets.title_class, model.classes).float()
        generated = [from_recipe, redrawn]
        if cfg.judge_swaps:  # an addition
            generated.append(swapped)
        real_scores = networks.discriminator(real, condition)
        conditions = condition.repeat(len(generated), 1)
        scores = networks.discriminator(torch.cat(generated), conditions).chunk(len(generated))
        share = 1 / len(generated) if cfg.average_generated else 1  # 1 in the paper
        losses.terms["generation"] = Term(cfg.w_generation, generation_loss(gan, scores, share))
        losses.adversaries["discriminator"] = discriminator_loss(gan, real_scores, scores, share)

    if cfg.w_disentangle or cfg.w_reconstruction:
        # Eqs. 5 and 6 encode generated images again: by E_V^m, or by its stand-in (section 6)
        encoder = model.stand_in if cfg.needs_stand_in else model.photo_encoder
        swapped_features = encode_generated(encoder, swapped)

    if cfg.w_disentangle:  # eq. 5
        redrawn_logits = model.classify(model.embed(encode_generated(encoder, redrawn)))
        swapped_logits = model.classify(model.embed(swapped_features))
        loss = disentangle_loss(redrawn_logits, swapped_logits, targets)
        if networks.kind == "vector":
            loss = loss + vector_loss(model.classify(model.embed(S)))
        losses.terms["disentangle"] = Term(cfg.w_disentangle, loss)

    if cfg.w_reconstruction:  # eq. 6
        S_found = networks.shape_encoder(swapped)
        loss = reconstruction_loss(S_found, S_other, swapped_features, photo_features)
        losses.terms["reconstruction"] = Term(cfg.w_reconstruction, loss)

    # Additions
    if cfg.w_pixel:
        loss = (F.l1_loss(from_recipe, real) + F.l1_loss(redrawn, real)) / 2
        losses.terms["pixel"] = Term(cfg.w_pixel, loss)
    if cfg.needs_stand_in:
        losses.adversaries["stand-in"] = F.mse_loss(model.stand_in(real), photo_features.detach())


def encode_generated(encoder: nn.Module, images: Tensor) -> Tensor:
    """In evaluation mode, so that generated images do not move the encoder's batch statistics."""
    was_training = encoder.training
    features = encoder.eval()(images)
    encoder.train(was_training)
    return features


# ------------------------------------------ 4. Training ------------------------------------------


class Optimisers(NamedTuple):
    adversaries: torch.optim.Adam  # D_M and D, which descend their own losses
    learners: torch.optim.Adam  # the rest, which descend eq. 7


def weights_of(optimiser: torch.optim.Optimizer) -> list[Tensor]:
    return list(itertools.chain.from_iterable(group["params"] for group in optimiser.param_groups))


def training_step(
    model: Model, batch: Batch, stage: int, optimisers: Optimisers
) -> dict[str, Tensor]:
    """One forward pass serves both sides. Each takes its own loss's gradient for its weights."""
    with devices.autocast():
        losses = all_losses(model, batch, stage)
    model.zero_grad()
    if losses.adversaries:
        adversaries_loss = torch.stack(list(losses.adversaries.values())).sum()
        adversaries_loss.backward(inputs=weights_of(optimisers.adversaries), retain_graph=True)
    total_loss(losses.terms).backward(inputs=weights_of(optimisers.learners))
    devices.average_gradients(model.parameters())
    optimisers.adversaries.step()
    optimisers.learners.step()
    values = {name: term.loss for name, term in losses.terms.items()} | losses.adversaries
    return {name: value.detach() for name, value in values.items()}


def trainable(*networks: nn.Module) -> list[nn.Parameter]:
    weights = nn.ModuleList(networks).parameters()
    return [weight for weight in weights if weight.requires_grad]


def make_optimisers(model: Model, stage: int) -> Optimisers:
    """Any network that you add to the Model, or to a Stage, is a learner unless listed here."""
    cfg = model.cfg
    meaning = []  # the learners that have a learning rate of their own
    adversaries = []
    in_this_stage = []
    if stage == 1:
        meaning += trainable(model.photo_encoder, model.recipe_encoder, model.shared)
        adversaries += trainable(model.critic)
        in_this_stage += trainable(*(x for x in model.children() if x is not model.stages))
    if cfg.needs_stand_in:  # an addition
        adversaries += trainable(model.stand_in)
    if cfg.generates:
        adversaries += trainable(model.stage(stage).discriminator)
        in_this_stage += trainable(model.stage(stage))
    listed_above = {*meaning, *adversaries}
    others = [weight for weight in in_this_stage if weight not in listed_above]

    def adam(*groups: tuple[Sequence[nn.Parameter], float]) -> torch.optim.Adam:
        listed = [{"params": weights, "lr": lr, "full_lr": lr} for weights, lr in groups]
        return torch.optim.Adam(listed, betas=(0.5, cfg.beta2), fused=True)

    gan_lr = cfg.gan_lr * cfg.map_lr_factor if stage == 2 else cfg.gan_lr  # an addition
    return Optimisers(
        adversaries=adam((adversaries, gan_lr)),
        learners=adam((meaning, cfg.lr), (others, gan_lr)),
    )


def train_epoch(
    model: Model, training: Pairs, batches: list[Tensor], stage: int, optimisers: Optimisers
) -> dict[str, float]:
    """The mean of each loss."""
    model.train(stage == 1)
    model.stages.train()
    steps = []
    for rows in progress(devices.my_share(batches), "batches"):
        steps.append(training_step(model, training.batch(rows), stage, optimisers))
    means = {}
    for name in steps[0]:
        means[name] = float(torch.stack([step[name] for step in steps]).mean())
    return means


def set_learning_rates(optimisers: Optimisers, is_late: bool) -> None:
    for optimiser in optimisers:
        for group in optimiser.param_groups:
            group["lr"] = group["full_lr"] / 10 if is_late else group["full_lr"]


def fit(model: Model, training: Pairs, validation: Pairs, folder: Path) -> list[Row]:
    """Stage 1, keeping the epoch with the best validation recall. Then stage 2, around it."""
    cfg = model.cfg
    has_stage_2 = len(model.stages) == 2
    first = make_optimisers(model, stage=1)
    named = {"adversaries 1": first.adversaries, "learners 1": first.learners}
    if has_stage_2:
        second = make_optimisers(model, stage=2)
        named |= {"adversaries 2": second.adversaries, "learners 2": second.learners}
    checkpoint = checkpoints.Checkpoint(folder, cfg.seed, model, named)  # resumes, if it can

    for epoch, shuffler in checkpoint.epochs("stage 1", cfg.epochs):
        set_learning_rates(first, is_late=epoch >= cfg.slow_after * cfg.epochs)
        batches = training.shuffled(cfg.batch, shuffler)
        row = train_epoch(model, training, batches, 1, first)
        renew_batch_statistics(model, training, batches)
        to_recipe, to_photo, _ = evaluate.retrieval_scores(*validation.embed(model).cpu())
        row["val R@1"] = (to_recipe["R@1"] + to_photo["R@1"]) / 2
        if all(row["val R@1"] >= past["val R@1"] for past in checkpoint.history):
            checkpoint.extra["best"] = checkpoints.snapshot(model)
        if epoch == cfg.epochs - 1:  # the best weights go into the stage's last checkpoint
            model.load_state_dict(checkpoint.extra.pop("best"))
            remember_training_pairs(model, training)
        save_sample(model, validation, 1, epoch, folder)
        checkpoint.log("stage 1", epoch, row)
    note(render({"Validation": retrieval(model, *validation.embed(model))}))

    if has_stage_2:
        prepare_food_stage(model, training)  # section 6
        for epoch, shuffler in checkpoint.epochs("stage 2", cfg.map_epochs):
            set_learning_rates(second, is_late=epoch >= cfg.slow_after * cfg.map_epochs)
            batches = training.shuffled(cfg.drawn, shuffler)
            while len(batches) < cfg.least_steps and not cfg.limit:
                batches += training.shuffled(cfg.drawn, shuffler)
            row = train_epoch(model, training, batches, 2, second)
            save_sample(model, validation, 2, epoch, folder)
            checkpoint.log("stage 2", epoch, row)
    return checkpoint.history


@torch.no_grad()
def renew_batch_statistics(model: Model, training: Pairs, batches: Sequence[Tensor]) -> None:
    """A trained photo encoder's batch statistics lag behind its weights, which can halve recall."""
    if not model.cfg.photo_encoder:
        for rows in batches[:6]:  # at a momentum of 0.5, this leaves 2% of the old ones
            model.photo_encoder(training.batch(rows).photos)
    devices.share_buffers(model)


@torch.no_grad()
def save_sample(model: Model, validation: Pairs, stage: int, epoch: int, folder: Path) -> None:
    """Under three photos, three other recipes drawn in their shapes."""
    if RANK > 0 or not model.stages:
        return
    shapes = pixels.read(validation.paths[:3], model.cfg.photo_size)
    images = pixels.to_images(pixels.resize(shapes, model.cfg.size))
    networks = model.eval().stage(stage)
    shape = networks.shape_of(shapes)
    for R in embed_recipes(model, validation.texts[-3:]):
        images += pixels.to_images(networks.generator(R.expand(len(shapes), -1), *shape))
    figures.add_sample(figures.side_by_side(images, len(shapes)), stage, epoch, folder)


# ------------------------------------- 5. Labels and batches -------------------------------------

FILLERS = {"a", "and", "au", "de", "for", "in", "la", "of", "on", "or", "s", "the", "with"}


class Reader:
    """Takes a recipe apart into words, ingredient names and title bigrams."""

    def __init__(self, cfg: Config) -> None:
        self.words = words.terms if cfg.reading == 2 else migrations.terms
        self.name = words.ingredient_name if cfg.reading == 2 else migrations.ingredient_name

    def names(self, recipe: data.Recipe) -> list[str]:
        return data.ingredient_names(recipe, self.name)

    def bigrams(self, recipe: data.Recipe) -> set[str]:
        pairs = itertools.pairwise(self.words(recipe.title))
        return {" ".join(pair) for pair in pairs if FILLERS.isdisjoint(pair)}

    def fields(self, recipe: data.Recipe) -> dict[Field, str]:
        names = ", ".join(self.names(recipe))
        return {"title": recipe.title, "ingredients": names, "steps": " ".join(recipe.steps)}

    def all_words(self, recipe: data.Recipe) -> list[str]:
        return self.words(" ".join(self.fields(recipe).values()))


class Labels(NamedTuple):
    """From the training split alone. Each is numbered from 1, the most frequent first."""

    titles: dict[str, int]
    ingredients: dict[str, int]
    words: dict[str, int]
    idf: list[float]  # of each word, for section 6


def derive_labels(reader: Reader, recipes: Sequence[data.Recipe]) -> Labels:
    """As in ACME: title bigrams of over 20 recipes, and ingredients of at least 4."""
    small_set_least = 2 + len(recipes) // 1000

    def frequent(each_recipe: Iterable[Iterable[str]], least: int, most: int) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for items in each_recipe:
            counts.update(sorted(set(items)))
        least = min(least, small_set_least)
        return {item: count for item, count in counts.most_common(most) if count >= least}

    def numbered(items: Iterable[str]) -> dict[str, int]:
        return {item: number for number, item in enumerate(items, 1)}

    titles = frequent(map(reader.bigrams, recipes), least=21, most=1047)
    ingredients = frequent(map(reader.names, recipes), least=4, most=4102)
    vocabulary = frequent(map(reader.all_words, recipes), least=4, most=30_000)
    idf = [math.log(1 + len(recipes) / count) for count in vocabulary.values()]
    return Labels(numbered(titles), numbered(ingredients), numbered(vocabulary), idf)


class Inputs:
    """Turns photos and recipes into what the encoders read."""

    def __init__(self, cfg: Config, labels: Labels, frozen: encoders.Frozen) -> None:
        self.cfg = cfg
        self.labels = labels
        self.frozen = frozen
        self.reader = Reader(cfg)

    def photos(self, sources: Sequence[Photo], cached: bool = True) -> cache.Rows:
        if self.cfg.photo_encoder:
            return self.frozen.get(self.cfg.photo_encoder, "photos").photo_rows(sources, cached)
        return pixels.rows(sources, self.cfg.photo_size, cached)

    def recipes(
        self, recipes: Sequence[data.Recipe], cached: bool = True
    ) -> list[Sequences | FrozenText]:
        if self.cfg.text_encoder:
            return list(frozen_texts(self, recipes, cached))  # section 6
        return [self.sequences(recipe) for recipe in recipes]

    def word_ids(self, text: str) -> np.ndarray:
        return np.array([self.labels.words.get(word, 0) for word in self.reader.words(text)] or [0])

    def ingredient_ids(self, recipe: data.Recipe) -> list[int]:
        return [self.labels.ingredients.get(name, 0) for name in self.reader.names(recipe)]

    def sequences(self, recipe: data.Recipe) -> Sequences:
        """The first 20 ingredients, and each step. A title, if it is read, is the first step."""
        fields = self.cfg.fields
        ingredients = self.ingredient_ids(recipe)[:20] if "ingredients" in fields else []
        steps = [recipe.title] if "title" in fields else []
        if "steps" in fields:
            steps += recipe.steps
        step_ids = [self.word_ids(step) for step in steps or [""]]
        return Sequences(np.array(ingredients or [0]), step_ids)

    def title_class(self, recipe: data.Recipe) -> int:
        """Its most frequent bigram, or else the background."""
        known = self.reader.bigrams(recipe) & self.labels.titles.keys()
        return min((self.labels.titles[bigram] for bigram in known), default=0)


class Pairs:
    """Recipes with their photos. Training picks one of a recipe's photos; scoring, the first."""

    def __init__(self, inputs: Inputs, recipes: Sequence[data.Recipe], training: bool = False):
        self.inputs = inputs
        own_photos = [recipe.photos if training else recipe.photos[:1] for recipe in recipes]
        self.paths = list(itertools.chain.from_iterable(own_photos))
        self.photo_counts = torch.tensor([len(own) for own in own_photos])
        self.first_photos = self.photo_counts.cumsum(0) - self.photo_counts  # rows of `paths`
        self.photos = inputs.photos(self.paths)
        self.texts = inputs.recipes(recipes)
        self.title_class = torch.tensor([inputs.title_class(recipe) for recipe in recipes])
        self.ingredient_ids = [inputs.ingredient_ids(recipe) for recipe in recipes]

    @functools.cached_property
    def pixels(self) -> cache.Rows:
        return pixels.rows(self.paths, self.inputs.cfg.photo_size)

    def shuffled(self, size: int, shuffler: torch.Generator) -> list[Tensor]:
        """The rows of each batch of an epoch. None is dropped, and no batch has only one."""
        rows = torch.randperm(len(self.texts), generator=shuffler)
        count = min(math.ceil(len(rows) / size), len(rows) // 2)
        return list(rows.tensor_split(count))

    def targets(self, rows: Tensor) -> Targets:
        present = np.zeros((len(rows), len(self.inputs.labels.ingredients) + 1), np.float32)
        for marks, row in zip(present, rows.tolist()):
            marks[self.ingredient_ids[row]] = 1
        without_unknown = torch.from_numpy(present[:, 1:].copy())
        return Targets(
            devices.to_device(self.title_class[rows]), devices.to_device(without_unknown)
        )

    def batch(self, rows: Tensor) -> Batch:
        cfg = self.inputs.cfg
        picks = (torch.rand(len(rows)) * self.photo_counts[rows]).long()
        chosen = (self.first_photos[rows] + picks).numpy()
        vary = pixels.shift_and_mirror if cfg.augment else Tensor.float
        if cfg.photo_encoder:
            encoder_input = self.photos[chosen]
            real = vary(self.pixels[chosen[: cfg.drawn]]) if cfg.generates else torch.empty(0)
        else:
            encoder_input = vary(self.photos[chosen])
            real = encoder_input[: cfg.drawn]
        texts = [self.texts[row] for row in rows.tolist()]
        return Batch(encoder_input, texts, self.targets(rows), real)

    def embed(self, model: Model) -> Tensor:
        """V and R, (2, pairs, width)"""
        return torch.stack([embed_photos(model, self.photos), embed_recipes(model, self.texts)])


@torch.no_grad()
def embed_photos(model: Model, inputs: cache.Rows) -> Tensor:
    model.eval()
    starts = progress(range(0, len(inputs), 64), "Embedding")
    parts = (inputs[start : start + 64].float() for start in starts)
    return torch.cat([model.embed(model.photo_encoder(part)) for part in parts])  # V


@torch.no_grad()
def embed_recipes(model: Model, texts: Sequence[Sequences | FrozenText]) -> Tensor:
    model.eval()
    parts = progress(files.batched(texts, 64), "Embedding")
    return torch.cat([model.embed(model.recipe_encoder(part)) for part in parts])  # R


# ----------------------------------- 6. What quick and demo add -----------------------------------
# Nothing here is in the paper, and with `--preset paper` none of it has any effect.

# Small networks and gentler losses, for a CPU


def small_cnn(cfg: Config, cut: bool) -> tuple[nn.Sequential, int]:
    """New layers in place of a ResNet's, and the channels that they give."""
    half = cfg.channels // 2
    double = 2 * cfg.channels
    layers = nn.Sequential(
        conv_block(3, half, 3, stride=2),
        conv_block(half, half, 3),
        conv_block(half, cfg.channels, 3, stride=2),
    )
    if cut:
        return layers, cfg.channels
    layers.append(conv_block(cfg.channels, double, 3, stride=2))
    layers.append(conv_block(double, double, 3))
    return layers, double


def noisy(S: Tensor, cfg: Config) -> Tensor:
    """A narrow, noisy shape cannot carry the food, so G has to take that from the meaning."""
    return S + cfg.shape_noise * torch.randn_like(S) if cfg.shape_noise else S


def euclidean_distance(V: Tensor, R: Tensor) -> Tensor:
    """Between unit vectors."""
    return (2 * cosine_distance(V, R)).clamp_min(1e-6).sqrt()


def soft_minimum(temperature: float) -> Callable[..., Tensor]:
    """Lets every near negative pull, and not only the nearest."""

    def minimum(distances: Tensor, dim: int) -> Tensor:
        return -temperature * (-distances / temperature).logsumexp(dim)

    return minimum


# Frozen meaning encoders, whose features are computed once

BAG_LENGTHS = {"title": 0.0, "ingredients": 1.5, "steps": 4.5}  # the encoder knows titles best


class Corrected(nn.Module):
    """Centred frozen features, plus a linear correction that starts at zero.

    A CLIP-like model's photo and text features share a space already, so a good start is their
    plain sum, scaled to entries of about 1, and padded or cut to our width.
    """

    def __init__(self, cfg: Config, parts: int, feature_width: int) -> None:
        super().__init__()
        self.width = cfg.width
        self.dropout = nn.Dropout(cfg.dropout)
        self.correction = nn.Linear(parts * feature_width, cfg.width)
        self.mean = nn.Buffer(torch.zeros(parts, feature_width))
        nn.init.zeros_(self.correction.weight)
        nn.init.zeros_(self.correction.bias)

    def centre_on(self, features: Tensor) -> None:
        present = features.any(2, keepdim=True)
        self.mean.copy_(features.float().sum(0) / present.sum(0).clamp_min(1))

    def forward(self, features: Tensor) -> Tensor:
        """features: (batch, parts, feature width). A part that is missing is all zero."""
        present = features.any(2, keepdim=True)
        centred = torch.where(present, features - self.mean, 0) * self.width**0.5
        uncorrected = F.pad(centred.sum(1), (0, self.width - centred.shape[2]))
        return uncorrected + self.correction(self.dropout(centred.flatten(1)))  # (batch, width)


class FrozenText(NamedTuple):
    """A recipe as `FrozenRecipe` reads it."""

    features: Tensor  # (2, feature width): of the title, and of the ingredient names
    words: list[np.ndarray]  # the distinct word ids of each field
    weights: np.ndarray  # TF-IDF of those words, end to end


def frozen_texts(
    inputs: Inputs, recipes: Sequence[data.Recipe], cached: bool
) -> Iterator[FrozenText]:
    cfg = inputs.cfg
    idf = np.array([0, *inputs.labels.idf], np.float32)
    all_fields = []
    short_texts = []
    for recipe in recipes:
        fields = inputs.reader.fields(recipe)
        fields = {name: text.lower() if name in cfg.fields else "" for name, text in fields.items()}
        all_fields.append(fields)
        short_texts += [fields["title"], fields["ingredients"]]
    encoder = inputs.frozen.get(cfg.text_encoder, "texts")
    for fields, features in zip(all_fields, encoder.text_rows(short_texts, cached).split(2)):
        field_words = []
        field_weights = []
        for name, text in fields.items():
            ids, counts = np.unique(inputs.word_ids(text), return_counts=True)
            tf_idf = (1 + np.log(counts, dtype=np.float32)) * idf[ids]
            field_words.append(ids)
            field_weights.append(BAG_LENGTHS[name] * tf_idf / (np.linalg.norm(tf_idf) + 1e-6))
        yield FrozenText(features, field_words, np.concatenate(field_weights))


class FrozenRecipe(nn.Module):
    """A frozen encoder reads the title and the ingredient names. A bag of words adds the steps."""

    def __init__(self, cfg: Config, labels: Labels, sizes: Sizes) -> None:
        super().__init__()
        self.cfg = cfg
        self.corrected = Corrected(cfg, 2, sizes.text_features)
        self.bag = nn.EmbeddingBag(len(labels.words) + 1, cfg.width, mode="sum")
        nn.init.zeros_(self.bag.weight)

    def bags(self, recipes: Sequence[FrozenText]) -> Tensor:
        """(batch, fields, width)"""
        fields = list(itertools.chain.from_iterable(recipe.words for recipe in recipes))
        lengths = np.array([len(ids) for ids in fields])
        starts = devices.to_device(torch.from_numpy(lengths.cumsum() - lengths))
        weights = devices.joined([recipe.weights for recipe in recipes])
        weights = F.dropout(weights, self.cfg.dropout, self.training)
        return self.bag(devices.joined(fields), starts, weights).view(len(recipes), len(FIELDS), -1)

    def forward(self, recipes: Sequence[FrozenText]) -> Tensor:
        features = devices.to_device(torch.stack([recipe.features.float() for recipe in recipes]))
        bags = self.bags(recipes)
        hiding = self.cfg.drop_fields if self.training else 0
        shown = torch.rand(len(recipes), len(FIELDS), 1, device=bags.device) >= hiding
        encoded = slice(0, 2)  # the fields that have features
        has_features = (shown[:, encoded] & features.any(2, keepdim=True)).any(1, keepdim=True)
        shown = shown | ~has_features  # never hide all that there is
        from_words = (bags * shown).sum(1) * self.cfg.width**0.5
        return self.corrected(features * shown[:, encoded]) + from_words  # (batch, width)


def centre_frozen_features(model: Model, training: Pairs) -> None:
    if isinstance(model.photo_encoder, Corrected):
        model.photo_encoder.centre_on(training.photos[:20_000])
    if isinstance(model.recipe_encoder, FrozenRecipe):
        texts = [text for text in training.texts[:20_000] if isinstance(text, FrozenText)]
        model.recipe_encoder.corrected.centre_on(torch.stack([text.features for text in texts]))


def stand_in(cfg: Config) -> nn.Module:
    """Generated images are too many for a large frozen encoder, so a small CNN imitates it."""
    *layers, _batch_norm = photo_encoder(cfg)
    return nn.Sequential(*layers)


# Hubs: a vector that is near to everything on the other side steals first places


def remember_training_pairs(model: Model, training: Pairs) -> None:
    if count := model.known.shape[1]:
        first_photos = training.photos[training.first_photos[:count].numpy()]
        model.known[0] = embed_photos(model, first_photos)
        model.known[1] = embed_recipes(model, training.texts[:count])


def mark_down_hubs(x: Tensor, others: Tensor, weight: float, of_photos: bool) -> Tensor:
    """Add four columns to unit vectors, so that 3 cos(V, R) becomes cos(V, R) - hub(V) - hub(R).

    hub is the mean cosine to the 16 nearest training vectors of the other side, times `weight`
    (Chowdhury et al. 2024). With h = hub(V) and k = hub(R), the vectors become
    [V, -h, √(1 - h²), 1, 0] / √3 and [R, 1, 0, -k, √(1 - k²)] / √3.
    """
    others = F.normalize(others)
    neighbours = min(16, len(others))
    nearest = torch.cat([(part @ others.T).topk(neighbours).values for part in x.split(1024)])
    hub = weight * nearest.mean(1)
    own = [-hub, (1 - hub**2).sqrt()]  # the second keeps the length fixed
    for_other_side = [torch.ones_like(hub), torch.zeros_like(hub)]
    columns = own + for_other_side if of_photos else for_other_side + own
    return torch.cat([x, torch.stack(columns, 1)], 1) / 3**0.5


def searchable(model: Model, embeddings: Tensor, of_photos: bool) -> Tensor:
    """Unit vectors, to rank by cosine."""
    x = F.normalize(embeddings)
    if not model.cfg.hubs:
        return x
    known_V, known_R = model.known
    return mark_down_hubs(x, known_R if of_photos else known_V, model.cfg.hubs, of_photos)


# Stage 2 on real photos: repaint the food, and leave the plate and the table as they are.
# One frozen ResNet, the backbone, finds the food, serves D, and stands in for E_V^m.


class Backbone(nn.Module):
    """A frozen ResNet's four feature maps, each channel standardised over the training photos."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.resnet = encoders.FeatureMaps(cfg.backbone)
        self.channels = self.resnet.channels
        self.norms = nn.ModuleList(
            nn.BatchNorm2d(channels, eps=1e-3, momentum=None, affine=False)
            for channels in self.channels
        )

    def train(self, mode: bool = True) -> Backbone:
        return super().train(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        return [norm(features) for norm, features in zip(self.norms, self.resnet(images))]


def stacked(features: Sequence[Tensor]) -> Tensor:
    """Feature maps, at the size of the first, as one."""
    side = features[0].shape[-1]
    return torch.cat([F.interpolate(x.float(), side, mode="bilinear") for x in features], 1)


def food_texture(features: Sequence[Tensor], food: Tensor) -> Tensor:
    """The mean of every channel over the food, (batch, all channels)."""
    means = []
    for x in features:
        weights = F.adaptive_avg_pool2d(food, x.shape[-1]) + 0.01
        means.append((x * weights).sum((2, 3)) / weights.sum((2, 3)))
    return torch.cat(means, 1)


class FoodGenerator(nn.Module):
    """Like MapGenerator, but it starts coarser, and has AdaIN and noise at every size."""

    def __init__(self, cfg: Config, shape_channels: int) -> None:
        super().__init__()
        widths = [2 * cfg.channels, cfg.channels, cfg.channels // 2, cfg.channels // 4]
        hidden = 8 * cfg.channels
        self.mlp = nn.Sequential(nn.Linear(cfg.width, hidden), nn.LeakyReLU(0.2))
        self.start = nn.Conv2d(shape_channels + 4, widths[0], 4, stride=2, padding=1)
        self.blocks = nn.ModuleList(ResidualBlock(widths[0]) for _ in range(2))
        self.block_styles = nn.ModuleList(nn.Linear(hidden, 4 * widths[0]) for _ in self.blocks)
        self.ups = nn.ModuleList()
        self.up_styles = nn.ModuleList()
        for before, after in itertools.pairwise(widths):
            self.ups.append(nn.Conv2d(before, after, 3, padding=1))
            self.up_styles.append(nn.Linear(hidden, 3 * after))
        self.to_rgb = nn.Conv2d(widths[-1], 3, 3, padding=1)

    def noise(self, x: Tensor) -> Tensor:
        """One value for each pixel. Outside training, every image gets the same."""
        if self.training:
            return torch.randn_like(x[:, :1])
        return torch.randn(x.shape[2:], generator=torch.Generator().manual_seed(0)).to(x)

    def forward(self, meaning: Tensor, S: Tensor, photo: Tensor, food: Tensor) -> Tensor:
        """food: (batch, 1, size, size), 1 on the photo's food and 0 on its plate and table."""
        style = self.mlp(12 * F.normalize(meaning))  # any longer, and the colours run away
        surroundings = F.avg_pool2d(torch.cat([food, (1 - food) * photo], 1), 4)
        x = self.start(torch.cat([S, surroundings], 1))  # (batch, 2 * channels, size / 8, size / 8)
        for block, block_style in zip(self.blocks, self.block_styles):
            x = block(x, block_style(style))
        for convolution, up_style in zip(self.ups, self.up_styles):
            scale, shift, roughness = up_style(style).chunk(3, 1)
            x = convolution(F.interpolate(x, scale_factor=2))
            x = x + 0.2 * roughness[..., None, None] * self.noise(x)
            x = F.leaky_relu(adain(x, 1 + scale, shift), 0.2)
        return food * self.to_rgb(x).tanh() + (1 - food) * photo  # (batch, 3, size, size)


class FeatureDiscriminator(nn.Module):
    """D as a small head on each of the backbone's maps (Sauer et al. 2021), and one on pixels."""

    def __init__(self, cfg: Config, map_channels: Sequence[int]) -> None:
        super().__init__()
        channels = [*map_channels, 3 * 4 * 4]  # the pixels come in squares of 4 x 4
        bounded = nn.utils.parametrizations.spectral_norm
        self.heads = nn.ModuleList()
        for inputs in channels:
            self.heads.append(
                nn.Sequential(
                    bounded(nn.Conv2d(inputs, cfg.channels, 1)),
                    nn.LeakyReLU(0.2),
                    bounded(nn.Conv2d(cfg.channels, cfg.channels, 3, stride=2, padding=1)),
                    nn.LeakyReLU(0.2),
                )
            )
        self.scores = nn.ModuleList(nn.Conv2d(cfg.channels, 1, 1) for _ in channels)
        self.conditions = nn.ModuleList(nn.Linear(cfg.width, cfg.channels) for _ in channels)

    def forward(self, images: Tensor, maps: Sequence[Tensor], meaning: Tensor) -> list[Tensor]:
        """Each head's scores of how real the images are and how well they fit the meaning."""
        features = [*maps, F.pixel_unshuffle(2 * images, 4)]
        condition = 5 * F.normalize(meaning)
        all_scores = []
        for x, head, score, embed in zip(features, self.heads, self.scores, self.conditions):
            h = head(x)
            all_scores.append((score(h) + projection(h, embed(condition))).float())
        return all_scores


class FoodStage(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.size = cfg.size
        self.backbone = Backbone(cfg)
        self.shape_encoder = ShapeEncoder(cfg, "map")
        self.generator = FoodGenerator(cfg, self.shape_encoder.channels)
        self.discriminator = FeatureDiscriminator(cfg, self.backbone.channels)
        # Two linear maps from the backbone's features, fitted by `prepare_food_stage`
        channels = sum(self.backbone.channels)
        self.to_food = nn.Linear(channels, 1).requires_grad_(False)
        self.to_meaning = nn.Linear(channels, cfg.width).requires_grad_(False)
        self.is_prepared = nn.Buffer(torch.tensor(False))

    def find_food(self, features: Sequence[Tensor]) -> Tensor:
        """A soft mask, (batch, 1, size, size)."""
        foodness = self.to_food(stacked(features).permute(0, 2, 3, 1)).permute(0, 3, 1, 2).float()
        foodness = F.avg_pool2d(foodness, 3, 1, 1, count_include_pad=False)
        # Food that is missed gives the old dish away, so at least 60% of a photo is repainted
        threshold = foodness.flatten(1).sort().values[:, int(0.4 * foodness[0].numel())]
        threshold = threshold.clamp_max(-0.3)
        foodness = foodness - threshold[:, None, None, None]
        return (0.5 + 4 * F.interpolate(foodness, self.size, mode="bilinear")).clamp(0, 1)

    def shape_of(self, shape_photos: Tensor) -> list[Tensor]:
        photo = pixels.resize(shape_photos, self.size)
        food = self.find_food(self.backbone(photo))
        return [self.shape_encoder(shape_photos), photo, food]


def foodness_of(patches: Tensor) -> Tensor:
    """The direction in which a frozen encoder's patches vary most sets food apart from the rest.

    patches: (photos, patches, width). Gives (photos, 1, side, side): 1 for food, else -1.
    """
    side = math.isqrt(patches.shape[1])
    patches = F.normalize(patches[:, -side * side :].float(), dim=2)  # without class tokens
    centred = (patches - patches.mean((0, 1))).flatten(0, 1)
    direction = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -1]
    along = (centred @ direction).view(-1, 1, side, side)
    food_is_positive = along[..., side // 2, side // 2].mean() > 0  # food is mostly in the middle
    return along.sign() if food_is_positive else -along.sign()


def fit_linear(layer: nn.Linear, inputs: Tensor, outputs: Tensor, ridge: float) -> None:
    """Ridge regression, in closed form."""
    centred = inputs - inputs.mean(0)
    covariance = centred.T @ centred / len(inputs)
    covariance.diagonal().add_(ridge)
    layer.weight.copy_(torch.linalg.solve(covariance, centred.T @ outputs / len(inputs)).T)
    layer.bias.copy_(outputs.mean(0) - layer.weight @ inputs.mean(0))


@torch.no_grad()
def prepare_food_stage(model: Model, training: Pairs) -> None:
    """Standardise the backbone, and teach it where the food is and what it means."""
    stage = model.stages[1]
    if not isinstance(stage, FoodStage) or stage.is_prepared:
        return
    cfg = model.cfg
    model.eval()

    def real(rows: slice) -> Tensor:
        return pixels.resize(training.pixels[rows].float(), cfg.size)

    sample = real(slice(0, 256))
    stage.backbone.norms.train()
    features = stacked(stage.backbone(sample))
    stage.backbone.eval()
    teacher = training.inputs.frozen.get(cfg.photo_encoder, "photos")
    foodness = foodness_of(teacher.square_patches(training.paths[: len(sample)])[:])
    foodness = F.interpolate(foodness, features.shape[-1], mode="bilinear")
    fit_linear(stage.to_food, features.movedim(1, 3).flatten(0, 2), foodness.view(-1, 1), 0.01)

    textures = []
    photo_features = []
    for start in range(0, min(len(training.paths), 8192), 256):
        rows = slice(start, start + 256)
        maps = stage.backbone(real(rows))
        textures.append(food_texture(maps, stage.find_food(maps)))
        photo_features.append(model.photo_encoder(training.photos[rows]))
    fit_linear(stage.to_meaning, torch.cat(textures), torch.cat(photo_features), 0.1)
    stage.is_prepared.fill_(True)


def own_then_other(x: Tensor) -> Tensor:
    """Each pair's own, followed by each pair's neighbour's."""
    return torch.cat([x, x.roll(1, 0)])


def add_food_losses(
    losses: Losses,
    model: Model,
    networks: FoodStage,
    meanings: Meanings,
    targets: Targets,
    real: Tensor,
) -> None:
    """Eqs. 4 to 6 as in `add_generation_losses`, all read from one pass through the backbone."""
    cfg = model.cfg
    photo_features, _, V, R = meanings
    count = len(real)

    S = networks.shape_encoder(real)
    real = pixels.resize(real, cfg.size)
    real_maps = networks.backbone(real)
    food = networks.find_food(real_maps)
    meaning = torch.where(torch.rand_like(V[:, :1]) < 0.5, R, V)  # two images a pair, not three
    shapes = noisy(own_then_other(S), cfg)
    images = networks.generator(
        meaning.repeat(2, 1), shapes, own_then_other(real), own_then_other(food)
    )
    maps = networks.backbone(images)
    redrawn, swapped = images.split(count)  # G(V1 or R, S1) and G(V1 or R, S2)
    textures = food_texture(maps, own_then_other(food))
    redrawn_features, swapped_features = networks.to_meaning(textures).split(count)  # for E_V^m

    if cfg.w_generation:  # eq. 4, as a mean over D's heads
        with nn.utils.parametrize.cached():  # one spectral norm serves the three calls
            real_scores = networks.discriminator(real, real_maps, meaning)
            # A real photo with another pair's meaning must fail too, so D learns what fits
            mismatched_scores = networks.discriminator(real, real_maps, meaning.roll(1, 0))
            scores = networks.discriminator(images, maps, meaning.repeat(2, 1))
        share = 1 / len(scores)
        losses.terms["generation"] = Term(cfg.w_generation, generation_loss(lsgan, scores, share))
        per_head = []
        for passing, generated, mismatched in zip(real_scores, scores, mismatched_scores):
            per_head.append(discriminator_loss(lsgan, passing, [generated, mismatched], share=0.5))
        losses.adversaries["discriminator"] = torch.stack(per_head).mean()

    if cfg.w_disentangle:  # eq. 5
        redrawn_logits = model.classify(model.embed(redrawn_features))
        swapped_logits = model.classify(model.embed(swapped_features))
        loss = disentangle_loss(redrawn_logits, swapped_logits, targets)
        losses.terms["disentangle"] = Term(cfg.w_disentangle, loss)

    if cfg.w_reconstruction:  # eq. 6
        S_found = networks.shape_encoder(swapped)
        loss = reconstruction_loss(S_found, S.roll(1, 0), swapped_features, photo_features)
        losses.terms["reconstruction"] = Term(cfg.w_reconstruction, loss)

    if cfg.w_pixel:
        losses.terms["pixel"] = Term(cfg.w_pixel, F.l1_loss(redrawn, real))


# Drawing what a dish usually looks like


def typical(model: Model, meaning: Tensor) -> Tensor:
    """A meaning, blended with those of the nearest training photos.

    What tells one lasagne from the next serves retrieval, but is noise to a small generator. What
    they share is what lasagne looks like. A small collection has fewer photos of a kind.
    """
    known_V, _ = model.known
    count = min(model.cfg.neighbours, len(known_V) // 400)
    if not count:
        return meaning
    nearest = (meaning @ known_V.T).topk(count).indices  # (batch, count)
    own = 4 * F.normalize(meaning)  # counts as four photos
    blend = own + F.normalize(known_V[nearest], dim=2).sum(1)
    return F.normalize(blend) * model.cfg.width**0.5  # (batch, width)


# ------------------------------------- 7. Using a trained run -------------------------------------

RecipeLike = data.Recipe | Path | str  # a recipe, or a file that holds one
JUDGED = 300  # swaps shown to the judge
GENERATED = 1000  # images for FID


def retrieval(model: Model, V: Tensor, R: Tensor, pool: int = 1000) -> list[Row]:
    photo_vectors = searchable(model, V, of_photos=True)
    recipe_vectors = searchable(model, R, of_photos=False)
    return evaluate.retrieval_scores(photo_vectors.cpu(), recipe_vectors.cpu(), pool)


def judge_of(cfg: Config) -> str:
    """A model that the run never used."""
    used = (cfg.photo_encoder, cfg.text_encoder)
    unused = [name for name in (SIGLIP, SIGLIP2) if name not in used]
    if cfg.judge == "auto" and unused:
        return unused[0]
    if cfg.judge and cfg.judge in ("auto", *used):
        raise InputError('--judge must name a CLIP-like model that is not trained with, or be ""')
    return cfg.judge


class RDEGAN:
    """A model with its labels. `load(run)` gives one."""

    def __init__(self, model: Model, inputs: Inputs, folder: Path) -> None:
        devices.place(model)
        self.model = model
        self.cfg = model.cfg
        self.inputs = inputs
        self.folder = folder
        self.collection = functools.cache(self.read_collection)

    def __repr__(self) -> str:
        return f"<RDEGAN run {self.folder}, preset {self.cfg.preset}>"

    def embed_photos(self, paths: Sequence[Photo], cache: bool = True) -> Tensor:
        """V, (photos, width)"""
        return embed_photos(self.model, self.inputs.photos(paths, cache))

    def embed_recipes(self, recipes: Sequence[data.Recipe], cache: bool = True) -> Tensor:
        """R, (recipes, width)"""
        return embed_recipes(self.model, self.inputs.recipes(recipes, cache))

    def meaning(
        self, photo: Photo | None = None, recipe: RecipeLike | None = None, text: str = ""
    ) -> Tensor:
        """The embedding of a photo, a recipe or free text, (1, width)."""
        if sum(map(bool, (photo, recipe, text.strip()))) != 1:
            raise InputError(
                "give exactly one of --photo, --recipe and --text, and not a blank one"
            )
        if photo:
            return self.embed_photos([photo], cache=False)
        if not isinstance(recipe, data.Recipe):
            recipe = data.read_recipe(recipe) if recipe else data.Recipe(title=text)
        if not recipe.has_text:
            raise InputError("the recipe is empty")
        reader = self.inputs.reader
        if not any(word in self.inputs.labels.words for word in reader.all_words(recipe)):
            note(f"No word of {recipe.title!r} is in this run's vocabulary, so expect little")
        if not any(reader.fields(recipe)[name] for name in self.cfg.fields):
            recipe = self.as_ingredients(" ".join(reader.all_words(recipe)))
        return self.embed_recipes([recipe], cache=False)

    def as_ingredients(self, text: str) -> data.Recipe:
        """For a model that reads no title: the ingredients that a text names, in its order."""
        names = [name for name in self.inputs.labels.ingredients if f" {name} " in f" {text} "]
        names.sort(key=text.index)
        return data.Recipe(title=text, steps=names or [text], names=names)

    # Search

    def save_collection(self, recipes: Sequence[data.Recipe], path: Path) -> None:
        def recipe_vectors() -> Iterator[Tensor]:
            for part in files.batched(recipes, 20_000):
                yield searchable(self.model, self.embed_recipes(part), of_photos=False)

        def photo_vectors() -> Iterator[Tensor]:
            for part in files.batched(paths, 50_000):
                yield searchable(self.model, self.embed_photos(part), of_photos=True)

        def photo_entries() -> Iterator[Row]:
            for recipe in recipes:
                for photo in recipe.photos:
                    yield {"id": recipe.id, "title": recipe.title, "photo": str(photo.resolve())}

        recipe_entries = ({"id": recipe.id, "title": recipe.title} for recipe in recipes)
        shelves = {"recipes": collection.shelf(recipe_vectors(), len(recipes), recipe_entries)}
        if paths := data.photos_of(recipes):
            shelves["photos"] = collection.shelf(photo_vectors(), len(paths), photo_entries())
        collection.save(shelves, path)

    def read_collection(self, path: Path | str | None) -> dict[str, collection.Shelf]:
        """The run's own "recipes" and "photos", or those at `path`, embedded on first use."""
        if not path:
            return collection.load(self.folder / "collection.safetensors")
        recipes = data.with_readable_photos(data.read_recipes(path))
        places = [photo.resolve() for photo in data.photos_of(recipes)]
        weights = encoders.weights_digest(self.model)
        name = files.digest(weights, data.recipes_digest(recipes), places)
        file = files.cache_folder() / f"collections/{name}.safetensors"
        if not file.exists():
            self.save_collection(recipes, file)
        return collection.load(file)

    def nearest(
        self, embeddings: Tensor, of_photos: bool, among: Path | str | None = None, top: int = 5
    ) -> list[list[Row]]:
        """For each V the nearest recipes, or for each R the nearest photos."""
        if top < 1:
            raise InputError("--top must be at least 1")
        shelf = self.collection(among).get("recipes" if of_photos else "photos")
        if shelf is None:
            raise InputError(f"{among}: has no photos to search")
        return shelf.nearest(searchable(self.model, embeddings, of_photos), top)

    def search(
        self,
        among: Path | str | None = None,
        top: int = 5,
        photo: Photo | None = None,
        recipe: RecipeLike | None = None,
        text: str = "",
    ) -> list[Row]:
        """The recipes nearest to a photo, or the photos nearest to a recipe or a text."""
        return self.nearest(self.meaning(photo, recipe, text), bool(photo), among, top)[0]

    # Generation

    def networks(self, stage: int) -> Stage | FoodStage:
        """Stage 0 means the last."""
        if not self.model.stages:
            raise InputError("this run was trained without generation")
        return self.model.eval().stage(stage or len(self.model.stages))

    @torch.no_grad()
    def draw(self, meanings: Tensor, shapes: Sequence[Photo], stage: int = 0) -> list[Image.Image]:
        """G(meaning, the photo's shape) for each pair."""
        networks = self.networks(stage)
        images = []
        for part, shape_photos in zip(meanings.split(32), files.batched(shapes, 32)):
            with devices.autocast():
                shape = networks.shape_of(pixels.read(shape_photos, self.cfg.photo_size))
                images += pixels.to_images(networks.generator(typical(self.model, part), *shape))
        return images

    @torch.no_grad()
    def between_shapes(
        self, meaning: Tensor, first: Photo, second: Photo, steps: int = 5
    ) -> list[Image.Image]:
        """One meaning, in shapes that go evenly from the first photo's to the second's."""
        networks = self.networks(0)
        ends = networks.shape_of(pixels.read([first, second], self.cfg.photo_size))
        meaning = typical(self.model, meaning)
        images = []
        for share in np.linspace(0, 1, steps):
            shape = [torch.lerp(part[:1], part[1:], share) for part in ends]
            images += pixels.to_images(networks.generator(meaning, *shape))
        return images

    def generate(
        self,
        shape: Photo,
        photo: Photo | None = None,
        recipe: RecipeLike | None = None,
        text: str = "",
    ) -> Image.Image:
        """The meaning of a photo, a recipe or a text, in the shape of another photo."""
        return self.draw(self.meaning(photo, recipe, text), [shape])[0]

    # Scores

    def generation_scores(self, V: Tensor, R: Tensor, paths: list[Path]) -> list[Row]:
        """Each meaning is drawn in the next photo's shape, by each stage."""
        paths = paths[:GENERATED]
        shapes = [*paths[1:], paths[0]]
        wants_fid = self.cfg.fid_model and len(paths) > 1
        if wants_fid:
            extractor = encoders.Encoder(self.cfg.fid_model)
            real_images = pixels.to_images(pixels.read(paths, self.cfg.size))
            real = evaluate.fid_features(extractor, real_images)
        rows = []
        for stage in range(1, len(self.model.stages) + 1):
            for source, meanings in {"photo": V, "recipe": R}.items():
                images = self.draw(meanings[: len(paths)], shapes, stage)
                row: Row = {"stage": stage, "meaning from": source, "images": len(images)}
                if wants_fid:
                    generated = evaluate.fid_features(extractor, images)
                    row["FID"] = evaluate.frechet_distance(real, generated)
                    row["by"] = self.cfg.fid_model
                if all(map(dishes.is_dish, paths)):
                    row |= dishes.swap_scores(images, paths, shapes)
                rows.append(row)
        return rows

    def judged_swaps(self, recipes: Sequence[data.Recipe], meanings: dict[str, Tensor]) -> Row:
        """Can a model that the run never used name the dishes that it draws?"""
        rows = [row for row, recipe in enumerate(recipes) if recipe.title][:JUDGED]
        if not judge_of(self.cfg) or len(rows) < 2:
            return {}
        paths = [recipes[row].photos[0] for row in rows]
        shapes = [*paths[1:], paths[0]]
        swaps = {source: self.draw(vectors[rows], shapes) for source, vectors in meanings.items()}
        real = pixels.to_images(pixels.read(paths, self.cfg.size))
        judge = encoders.Encoder(judge_of(self.cfg))
        table = evaluate.naming_scores(judge, [recipes[row].title for row in rows], real, swaps)
        return {"swaps": table, "judge": f"{judge.name}, on {len(rows)} swaps"}

    def save_figures(self, recipes: Sequence[data.Recipe], V: Tensor, R: Tensor, out: Path) -> None:
        photo_vectors = searchable(self.model, V, of_photos=True).cpu().numpy()
        recipe_vectors = searchable(self.model, R, of_photos=False).cpu().numpy()
        for name, vectors in {"photos": photo_vectors, "recipes": recipe_vectors}.items():
            with files.writing(out / f"{name}.npy") as partial:
                np.save(partial, vectors)
        files.write_lines(out / "ids.txt", [recipe.id for recipe in recipes])
        titles = [recipe.title or recipe.id for recipe in recipes]
        paths = [recipe.photos[0] for recipe in recipes]
        cells = list(zip(paths, titles))
        figures.retrieval_sheet(photo_vectors, recipe_vectors, cells, out / "retrieval.png")
        figures.embedding_map(V.cpu().numpy(), R.cpu().numpy(), titles, out / "map.png")
        if self.model.stages:
            count = min(6, len(recipes))
            swaps = self.draw(R[-count:].repeat_interleave(count, 0), paths[:count] * count)
            figures.swap_grid(swaps, cells[-count:], paths[:count], out / "grid.png")

    def score(self, recipes: Sequence[data.Recipe], split: str, out: Path | None) -> Row:
        """Retrieval and generation on these pairs. `out` receives the embeddings and figures."""
        pairs = Pairs(self.inputs, recipes)
        V, R = pairs.embed(self.model)
        seen = runs.read_seen(self.folder)
        results: Row = {"split": split, "pairs": len(recipes)}
        results["also in train"] = runs.overlap(seen, data.example_digests(recipes), split)
        results["retrieval"] = retrieval(self.model, V, R)
        if len(recipes) >= 10_000:
            results["retrieval"] += retrieval(self.model, V, R, pool=10_000)
        if self.cfg.hubs:
            *plain, _chance = evaluate.retrieval_scores(V.cpu(), R.cpu())
            results["retrieval with hubs left as they are"] = plain
        meanings = {"recipe": R}
        if self.cfg.text_encoder and "title" in self.cfg.fields:
            meanings["title"] = self.embed_recipes([data.Recipe(title=x.title) for x in recipes])
            *from_titles, _chance = retrieval(self.model, V, meanings["title"])
            results["retrieval from titles alone"] = from_titles
        if out:
            self.save_figures(recipes, V, R, out)
        if self.model.stages:
            results |= self.judged_swaps(recipes, meanings)
            results["generation"] = self.generation_scores(V, R, pairs.paths)
        return results

    def test(self, path: Path | str, split: str = "test", out: Path | str | None = None) -> Row:
        """Score a split of any collection, or "all" of it."""
        by_id = self.cfg.reading == 1
        recipes = data.read_pairs(path, by_id=by_id)
        if split != "all":
            recipes = data.by_split(recipes, by_id).get(split, [])
        if not recipes:
            raise InputError(f"{path}: has no {split} recipes; --split all scores every recipe")
        return self.score(recipes, split, files.new_path(Path(out)) if out else None)


MODEL_NAMES = ("cnn", "photo_encoder", "text_encoder", "backbone", "fid_model", "judge")
NETWORK_SETTINGS = (
    *("cnn", "photo_encoder", "text_encoder", "fields", "width", "word_width", "reading"),
    *("channels", "kernel", "map_channels"),
)


def load(run: Path | str) -> RDEGAN:
    weights, record = checkpoints.load_tensors(Path(run, "weights.safetensors"), "rdegan")
    values = record["config"] | encoders.still_there(record["folders"])
    cfg = runs.known_settings(Config, values, run)
    labels = Labels(**record["labels"])
    model = Model(cfg, labels, Sizes(*record["sizes"]))
    checkpoints.load_weights(model, weights, run)
    frozen = encoders.Frozen(record["fingerprints"])
    return RDEGAN(model.eval(), Inputs(cfg, labels, frozen), Path(run))


# ------------------------------------------ 8. Commands ------------------------------------------


def start_from(model: Model, parent: Model) -> None:
    """Take each of the parent's networks that fits. Any other starts anew."""
    networks = {name: part for name, part in model.named_children() if name != "stages"}
    networks |= {f"stages.{number}": stage for number, stage in model.stages.named_children()}
    for name, network in networks.items():
        if not checkpoints.copy_if_alike(dict(parent.named_modules()).get(name), network):
            note(f"{name} starts anew: the earlier run has none like it")


def check_scoring_models(cfg: Config) -> None:
    """If one cannot be had, say so now and not after training."""
    if cfg.backbone and cfg.map_epochs and cfg.generates and not cfg.photo_encoder:
        raise InputError('--backbone finds the food with a --photo-encoder; or set --backbone ""')
    if cfg.generates and cfg.fid_model:
        encoders.Encoder(cfg.fid_model).fingerprint("photos")
    if cfg.generates and judge_of(cfg):
        evaluate.clip_model(judge_of(cfg)).fingerprint("texts")


def train(cfg: Config | str | None = None, **changes: object) -> Row:
    """Train, or resume, then score. From Python: `train("quick", data="recipes", epochs=3)`."""
    cfg = Config.of(cfg, **changes)
    out = Path(cfg.out or f"runs/rdegan-{cfg.preset}")
    parent = load(cfg.init_from) if cfg.init_from else None
    if parent:
        cfg = replace(cfg, **{name: getattr(parent.cfg, name) for name in NETWORK_SETTINGS})
    cfg = runs.as_started(cfg, out)

    by_id = cfg.reading == 1
    recipes = data.read_pairs(cfg.data or demos.folder("dishes"), cfg.limit, by_id)
    splits = data.by_split(recipes, by_id)
    counts = ", ".join(f"{len(part)} {name}" for name, part in splits.items())
    if min(len(splits["train"]), len(splits["val"])) < 2:
        raise InputError(f"{cfg.data}: training needs two train and two val recipes, not {counts}")
    note(f"Recipes: {counts}. Device: {devices.DEVICE}")
    settings.note_departures(cfg, Paper, Additions)

    frozen = parent.inputs.frozen if parent else encoders.Frozen({})
    fingerprints = frozen.fingerprints(photos=cfg.photo_encoder, texts=cfg.text_encoder)
    contents = {"recipes": data.recipes_digest(recipes), **fingerprints}
    if parent:
        contents["run to start from"] = encoders.weights_digest(parent.model)
    with runs.claim(out, cfg, contents, __file__):
        needs = [out / "weights.safetensors", out / "collection.safetensors"]
        if results := runs.earlier_results(out, needs):
            return results
        check_scoring_models(cfg)
        labels = parent.inputs.labels if parent else derive_labels(Reader(cfg), splits["train"])
        inputs = Inputs(cfg, labels, frozen)
        training = Pairs(inputs, splits["train"], training=True)
        validation = Pairs(inputs, splits["val"])
        first_text = training.texts[0]
        sizes = Sizes(
            photo_features=training.photos[:1].shape[-1],
            text_features=first_text.features.shape[1] if isinstance(first_text, FrozenText) else 0,
            training_pairs=len(training.texts),
        )
        torch.manual_seed(cfg.seed)
        model = Model(cfg, labels, sizes)
        run = RDEGAN(model, inputs, out)
        if parent:
            start_from(model, parent.model)
            remember_training_pairs(model, training)
        else:
            centre_frozen_features(model, training)
        history = fit(model, training, validation, out)
        if RANK > 0:
            return {}

        examples = data.example_digests(splits["train"])
        runs.save_seen(out, examples, parent.folder if parent else None)
        checkpoints.save_tensors(
            out / "weights.safetensors",
            model.state_dict(),
            "rdegan",
            config=asdict(cfg),
            labels=labels._asdict(),
            sizes=sizes,
            folders=encoders.folders({name: getattr(cfg, name) for name in MODEL_NAMES}),
            fingerprints=fingerprints,
        )
        run.save_collection(recipes, out / "collection.safetensors")
        figures.curves(history, out / "curves.png")
        split = cfg.score if splits[cfg.score] else "val"
        return runs.finish(out, run.score(splits[split], split, out))


def test(run: Path, data_: cli.DataFlag, split: str = "test", out: Path | None = None) -> Row:
    """Score a --split of any recipes: train, val, test or all. --out gets vectors and figures."""
    return load(run).test(data_, split, out)


def search(
    run: Path,
    photo: Path | None = None,
    recipe: Path | None = None,
    text: str = "",
    data_: cli.OptionalDataFlag = None,
    top: int = 5,
    out: Path | None = None,
) -> Row:
    """Find recipes for a photo, or photos for a recipe file or a text.

    It looks through the run's own collection, or through --data. --out saves the hits as a picture.
    """
    picture = files.new_picture(out) if out else None
    trained = load(run)
    hits = trained.search(data_, top, photo, recipe, text)
    if picture:
        query = (photo, text or (recipe.name if recipe else "query"))
        figures.hits_sheet(query, collection.with_photos(hits, trained.collection(data_)), picture)
    return {"nearest": hits}


def generate(
    run: Path,
    shape: Path,
    out: Path,
    photo: Path | None = None,
    recipe: Path | None = None,
    text: str = "",
) -> Row:
    """Draw the meaning of a photo, a recipe file or a text in the shape of another photo."""
    files.new_picture(out)
    photos.save(load(run).generate(shape, photo, recipe, text), out)
    return {"image": str(out)}


def main() -> None:
    cli.run(__doc__, train, test, search, generate)


if __name__ == "__main__":
    main()
