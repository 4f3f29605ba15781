"""Latent diffusion for translation: redraw each photo so that it shows what its sentence says.

python diffusion_images.py [train] [--data PATH --images DIR] [--out MODEL]    a small model, eq. 6
python diffusion_images.py generate [--data PATH] [--model ID_OR_FOLDER] --out DIR
python diffusion_images.py convert [--data PATH --images DIR] [--model ID_OR_FOLDER] --out DIR
python diffusion_images.py convert --photo FILE --text "..." [--strengths 0.4 0.8] --out FILE
python diffusion_images.py generate --text "..." --out FILE
"""

# Yuasa et al. 2023, https://aclanthology.org/2023.acl-srw.12, whose translator is mnmt.py.
#
# The paper's method: encode a photo, add noise to its latent, and denoise that towards the
# caption. What the caption names should survive, and what it leaves out should not. The networks
# and the schedulers come from diffusers; the loss and the sampling loop are written out here.
# The paper uses Stable Diffusion as it comes. `train` makes a small model for the demo instead.
#
#   1. Settings    2. Generating and converting    3. Eq. 6, and training
#   4. Using a model    5. Commands

import signal

if __name__ == "__main__":  # Ctrl-C during the imports ends quietly
    signal.signal(signal.SIGINT, signal.SIG_DFL)

import itertools
import json
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import diffusers
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from PIL import Image, PngImagePlugin
from torch import Tensor, nn
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    import data
    from support import checkpoints, cli, demos, devices, encoders, figures, files, moses
    from support import photos, pixels, runs, scenes, settings
    from support.console import RANK, WORLD, InputError, Row, leave_out, note, progress
    from support.photos import Photo
else:
    from . import data
    from .support import checkpoints, cli, demos, devices, encoders, figures, files, moses
    from .support import photos, pixels, runs, scenes, settings
    from .support.console import RANK, WORLD, InputError, Row, leave_out, note, progress
    from .support.photos import Photo

# ------------------------------------------ 1. Settings ------------------------------------------


@dataclass(frozen=True)
class Paper:
    """The paper's settings."""

    model: str = "stable-diffusion-v1-5/stable-diffusion-v1-5"  # a hub id or a pipeline folder
    steps: int = 50  # of denoising; conversion runs the last `strength` of them
    guidance: float = 7.5  # classifier-free guidance
    strength: float = 0.8  # how much noise conversion adds to the photo


@dataclass(frozen=True)
class Additions:
    """What quick and demo add to the paper. Each is off by default."""

    solver: Literal["own", "multistep"] = "own"  # the model's own scheduler, or DPM-Solver++
    half: bool = False  # half precision, where the hardware has it


@dataclass(frozen=True)
class Run:
    """What to draw: a whole parallel text, or one sentence."""

    preset: Literal["paper", "quick", "demo"] = "paper"  # paper with --data or --text, else demo
    data: str = ""  # the parallel text, as for mnmt.py; without it, the demo scenes
    images: str = ""  # the folder of photos to convert
    src: str = "en"  # the language of the sentences
    splits: tuple[str, ...] = ()  # only these; by default all
    text: str = ""  # one sentence, in place of --data
    photo: str = ""  # the photo to convert towards --text
    strengths: tuple[float, ...] = ()  # with --photo: a sheet of the results at each of these
    out: str = ""  # the folder to fill with <split>/<line number>.png; with --text, a picture
    seed: int = 1  # with the split and the line number, gives each image its own seed
    batch: int = 4  # images drawn at once


@dataclass(frozen=True)
class Config(Run, Paper, Additions, settings.Settings):
    def __post_init__(self) -> None:
        self.require(positive="steps strength batch")
        if self.steps >= 1000:
            raise InputError("--steps must be below 1000, the number of noise levels")
        for strength in (self.strength, *self.strengths):
            if not (strength <= 1 and self.steps * strength >= 1):
                raise InputError(
                    "a strength must be at most 1, and times --steps at least 1, or no step runs"
                )


@dataclass(frozen=True)
class Training(settings.Settings):
    """A small model, for use where Stable Diffusion is too large. The paper trains none."""

    data: str = ""  # a folder of train.en and train.images, or Multi30k; else the demo scenes
    images: str = ""  # the folder of photos
    src: str = "en"  # the captions' language
    out: str = "runs/diffusion"  # becomes an ordinary Stable Diffusion pipeline folder
    seed: int = 1  # of the weights, the batches and the noise
    size: int = 32  # of the images; the latents are a quarter as wide
    width: int = 64  # of the text encoder and of the U-Net's first level
    vae_epochs: int = 12  # first the autoencoder is trained
    epochs: int = 120  # then the U-Net and the text encoder, by eq. 6
    batch: int = 64  # images in an update
    lr: float = 2e-3  # peak learning rate
    uncaptioned: float = 0.1  # the share of captions blanked: what guidance steers away from
    whiten: bool = False  # give colour as much of the latents' variance as brightness has

    def __post_init__(self) -> None:
        self.require(positive="size width vae_epochs epochs batch lr", shares="uncaptioned")
        if self.size % 8 or self.width % 16:
            raise InputError("--size must be a multiple of 8, and --width of 16")


PAPER = Config()
QUICK = replace(PAPER, preset="quick", steps=20, solver="multistep", half=True, batch=8)
DEMO = replace(QUICK, preset="demo", model=Training.out, batch=64)
Config.presets = {"paper": PAPER, "quick": QUICK, "demo": DEMO}

# ---------------------------------- 2. Generating and converting ----------------------------------

# Holds the tokenizer, the text encoder τ_θ, the U-Net ε_θ, the VAE and the scheduler
type Networks = diffusers.StableDiffusionPipeline
Seeds = list[torch.Generator]  # one for each image, so that none depends on its batch


def encode_text(networks: Networks, sentences: Sequence[str]) -> Tensor:
    """τ_θ(y), (batch, tokens, width)"""
    tokens = networks.tokenizer(
        list(sentences), padding="max_length", truncation=True, return_tensors="pt"
    )
    return networks.text_encoder(tokens.input_ids.to(devices.DEVICE)).last_hidden_state


def encode_photos(networks: Networks, images: Tensor, seeds: Seeds) -> Tensor:
    """z_0, (batch, 4, rows, columns), from images in [-1, 1]"""
    vae = networks.vae
    latent = vae.encode(images.to(vae.dtype)).latent_dist
    return vae.config.scaling_factor * (latent.mean + latent.std * noise_for(networks, seeds))


def decode_latents(networks: Networks, z: Tensor) -> Tensor:
    """(batch, 3, size, size), about [-1, 1]"""
    return networks.vae.decode(z / networks.vae.config.scaling_factor).sample


def noise_for(networks: Networks, seeds: Seeds) -> Tensor:
    """ε, in the shape of a batch of latents"""
    unet = networks.unet
    side = unet.config.sample_size
    shape = (unet.config.in_channels, side, side)
    noise = [torch.randn(shape, generator=seed, dtype=unet.dtype) for seed in seeds]
    return torch.stack(noise).to(devices.DEVICE)


def guided_noise(
    networks: Networks, z: Tensor, t: Tensor, blank: Tensor, caption: Tensor, guidance: float
) -> Tensor:
    """Classifier-free guidance: ε_θ(blank) + guidance · (ε_θ(caption) - ε_θ(blank))"""
    z = networks.scheduler.scale_model_input(z, t)
    if guidance <= 1:  # as in diffusers, this means the caption alone
        return networks.unet(z, t, caption).sample
    both = networks.unet(torch.cat([z, z]), t, torch.cat([blank, caption])).sample
    without_caption, with_caption = both.chunk(2)
    return without_caption + guidance * (with_caption - without_caption)


def denoise(
    networks: Networks,
    z: Tensor,
    timesteps: Tensor,
    sentences: Sequence[str],
    guidance: float,
    seeds: Seeds,
) -> Tensor:
    """From z_t down to z_0. Each step finds the noise, and takes a part of it away."""
    caption = encode_text(networks, sentences)
    blank = encode_text(networks, [""]).expand_as(caption)
    options = networks.prepare_extra_step_kwargs(seeds, eta=0.0)  # for schedulers that add noise
    for t in timesteps:
        noise = guided_noise(networks, z, t, blank, caption, guidance)
        z = networks.scheduler.step(noise, t, z, **options).prev_sample
    return z


def generate_images(
    networks: Networks, cfg: Config, sentences: Sequence[str], seeds: Seeds
) -> Tensor:
    """The paper's baseline: start from pure noise."""
    scheduler = networks.scheduler
    scheduler.set_timesteps(cfg.steps, device=devices.DEVICE)
    z = noise_for(networks, seeds) * scheduler.init_noise_sigma
    z = denoise(networks, z, scheduler.timesteps, sentences, cfg.guidance, seeds)
    return decode_latents(networks, z)


def convert_images(
    networks: Networks, cfg: Config, images: Tensor, sentences: Sequence[str], seeds: Seeds
) -> Tensor:
    """The paper's method: start from the photo, with noise up to `strength`."""
    timesteps = last_timesteps(networks.scheduler, cfg.steps, cfg.strength)
    z_0 = encode_photos(networks, images, seeds)
    t = timesteps[:1].repeat(len(z_0))  # the strongest noise level that is left
    noise = noise_for(networks, seeds)
    z_t = networks.scheduler.add_noise(z_0, noise, t)  # √ᾱ_t z_0 + √(1 - ᾱ_t) ε
    z = denoise(networks, z_t, timesteps, sentences, cfg.guidance, seeds)
    return decode_latents(networks, z)


def last_timesteps(scheduler: diffusers.SchedulerMixin, steps: int, strength: float) -> Tensor:
    """Of 50 steps at strength 0.8, the 10 noisiest are skipped."""
    scheduler.set_timesteps(steps, device=devices.DEVICE)
    skipped = (steps - int(steps * strength)) * scheduler.order  # some list a step twice
    if hasattr(scheduler, "set_begin_index"):  # one that counts its steps must know the start
        scheduler.set_begin_index(skipped)
    return scheduler.timesteps[skipped:]


# ------------------------------------- 3. Eq. 6, and training -------------------------------------


class LatentDiffusion(nn.Module):
    """Stable Diffusion's three networks, small."""

    def __init__(self, cfg: Training, tokenizer: transformers.CLIPTokenizer) -> None:
        super().__init__()
        width = cfg.width
        self.vae = diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 3,
            up_block_types=["UpDecoderBlock2D"] * 3,
            block_out_channels=[width // 4, width // 4, width // 2],
            norm_num_groups=4,
            mid_block_add_attention=False,
            sample_size=cfg.size,
        )
        text_config = transformers.CLIPTextConfig(
            vocab_size=len(tokenizer),
            hidden_size=width,
            intermediate_size=2 * width,
            num_hidden_layers=2,
            num_attention_heads=4,
            max_position_embeddings=tokenizer.model_max_length,
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=tokenizer.eos_token_id,
        )
        self.text_encoder = transformers.CLIPTextModel(text_config)  # τ_θ
        self.unet = diffusers.UNet2DConditionModel(  # ε_θ
            sample_size=cfg.size // 4,
            block_out_channels=[width, width * 3 // 2],
            layers_per_block=1,
            down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
            up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
            norm_num_groups=8,
            cross_attention_dim=width,
            attention_head_dim=4,
        )
        # Written-out attention, which at this size is faster than the fused kind
        self.unet.set_attn_processor(diffusers.models.attention_processor.AttnProcessor())
        self.scheduler = diffusers.PNDMScheduler(  # Stable Diffusion 1.5's noise levels
            beta_start=0.00085,
            beta_end=0.012,
            beta_schedule="scaled_linear",
            skip_prk_steps=True,
            steps_offset=1,
        )
        self.signal = nn.Buffer(self.scheduler.alphas_cumprod.clone())  # ᾱ_t, (1000,)

    def autoencoder_loss(self, images: Tensor) -> Tensor:
        """Images must survive the trip through the latent space. A slight KL term keeps it tame."""
        latent = self.vae.encode(images).latent_dist
        z = latent.sample()
        decoded = self.vae.decode(z).sample  # diffusers calls every output "sample"
        return F.mse_loss(decoded, images) + 1e-6 * latent.kl().mean()

    def add_noise(self, z: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        """z_t = √ᾱ_t z + √(1 - ᾱ_t) ε"""
        alpha_bar = self.signal[t][:, None, None, None]
        return alpha_bar.sqrt() * z + (1 - alpha_bar).sqrt() * noise  # (batch, 4, rows, columns)

    def diffusion_loss(self, z: Tensor, y: Tensor) -> Tensor:
        """Eq. 6: E ‖ε - ε_θ(z_t, t, τ_θ(y))‖². Given the caption, the U-Net finds the noise."""
        noise = torch.randn_like(z)
        t = torch.randint(len(self.signal), (len(z),), device=z.device)
        z_t = self.add_noise(z, noise, t)
        caption = self.text_encoder(y).last_hidden_state  # τ_θ(y), (batch, tokens, width)
        return F.mse_loss(self.unet(z_t, t, caption).sample, noise)


@torch.no_grad()
def whiten_latents(vae: diffusers.AutoencoderKL, latents: Tensor) -> None:
    """Fold z ← W (z - μ) into the encoder's last 1 x 1 convolution, and undo it in the decoder.

    Left alone, a small VAE keeps colour in directions so faint that the first noise erases it.
    """
    samples = latents.movedim(1, 0).flatten(1)  # (4, samples)
    mean = samples.mean(1)
    variances, directions = torch.linalg.eigh(samples.cov())
    W = (directions / (variances + 0.01 * variances.mean()).sqrt()).T  # an unused one stays faint

    to_mean, to_log_variance = vae.quant_conv.weight[:, :, 0, 0].chunk(2)
    mean_bias, log_variance_bias = vae.quant_conv.bias.chunk(2)
    to_mean.copy_(W @ to_mean)
    mean_bias.copy_(W @ (mean_bias - mean))
    to_log_variance.zero_()  # from here on, a photo's latent is its mean
    log_variance_bias.fill_(-20)

    from_latent = vae.post_quant_conv.weight[:, :, 0, 0]
    vae.post_quant_conv.bias += from_latent @ mean
    from_latent.copy_(from_latent @ W.inverse())


def learning_rate(cfg: Training, done: float) -> float:
    """A short warm-up, then a cosine."""
    return cfg.lr * min(done / 0.03, (1 + math.cos(math.pi * done)) / 2)


def update_weights(model: LatentDiffusion, optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
    optimiser.zero_grad()
    loss.backward()
    devices.average_gradients(model.parameters())
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimiser.step()


def fit(
    cfg: Training, model: LatentDiffusion, paths: Sequence[Path], captions: Tensor, blank: Tensor
) -> list[Row]:
    """Train the autoencoder. Then leave it be, and train the rest in its latent space."""
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), fused=True)
    run = checkpoints.Checkpoint(Path(cfg.out), cfg.seed, model, {"optimiser": optimiser})
    images = pixels.rows(paths, cfg.size)

    def descend(stage: str, epochs: int, loss_of: Callable[[Tensor], Tensor]) -> None:
        for epoch, shuffler in run.epochs(stage, epochs):
            shuffled = torch.randperm(len(paths), generator=shuffler)
            batches = devices.my_share(shuffled.split(cfg.batch))
            losses = []
            for step, rows in enumerate(batches):
                done = (epoch + (step + 0.5) / len(batches)) / epochs
                optimiser.param_groups[0]["lr"] = learning_rate(cfg, done)
                with devices.autocast():
                    loss = loss_of(rows)
                update_weights(model, optimiser, loss)
                losses.append(loss.detach())
            run.log(stage, epoch, {"loss": torch.stack(losses).mean()})

    def vae_batch_loss(rows: Tensor) -> Tensor:
        return model.autoencoder_loss(images[rows.numpy()].float())

    descend("autoencoder", cfg.vae_epochs, vae_batch_loss)

    @torch.no_grad()
    def all_latents() -> Tensor:
        parts = (images[start : start + 64].float() for start in range(0, len(paths), 64))
        return torch.cat([model.vae.encode(part).latent_dist.mean for part in parts])

    if cfg.whiten and run.history[-1]["stage"] == "autoencoder":  # a later checkpoint has it
        whiten_latents(model.vae, all_latents())

    # From here on the VAE gets no gradient, so it stays fixed and each photo is encoded once. Its
    # latents hardly vary about their means. They are scaled to unit variance, like the noise.
    latents = all_latents()
    model.vae.register_to_config(scaling_factor=1 / float(latents.std()))
    latents *= model.vae.config.scaling_factor

    def unet_batch_loss(rows: Tensor) -> Tensor:
        rows = devices.to_device(rows)
        blanked = torch.rand(len(rows), 1, device=rows.device) < cfg.uncaptioned
        return model.diffusion_loss(latents[rows], torch.where(blanked, blank, captions[rows]))

    descend("diffusion", cfg.epochs, unet_batch_loss)
    return run.history


def learn_tokenizer(captions: list[str]) -> transformers.CLIPTokenizer:
    """CLIP's kind of byte-pair encoding, learnt from the captions."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    last_letters = [letter + "</w>" for letter in letters]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=4000,
        special_tokens=["<|startoftext|>", "<|endoftext|>", *letters, *last_letters],  # fixes ids
        end_of_word_suffix="</w>",
        show_progress=False,
    )
    learner = transformers.CLIPTokenizer().backend_tokenizer
    learner.train_from_iterator(captions, trainer)
    learnt = json.loads(learner.to_str())["model"]
    merges = [tuple(pair) for pair in learnt["merges"]]
    tokenizer = transformers.CLIPTokenizer(vocab=learnt["vocab"], merges=merges)
    tokenizer.model_max_length = min(77, max(map(len, tokenizer(captions)["input_ids"])))
    return tokenizer


# ---------------------------------------- 4. Using a model ----------------------------------------

ATTEMPTS = 4  # seeds tried for an image that comes out black or NaN


class Job(NamedTuple):
    name: str  # <split>/<line number>
    sentence: str
    photo: Photo | None  # None to generate


def image_seed(cfg: Config, job: Job, attempt: int) -> int:
    """An image's noise depends on nothing else: not its batch, a restart or the processes."""
    return int(files.digest(cfg.seed, job.name, attempt)[:12], 16)


@torch.no_grad()
def draw(
    networks: Networks, cfg: Config, jobs: Sequence[Job], attempt: int
) -> list[Image.Image | None]:
    """An image for each job, or None where the safety checker objects or half precision fails."""
    sentences = [job.sentence for job in jobs]
    seeds = [torch.Generator().manual_seed(image_seed(cfg, job, attempt)) for job in jobs]
    if originals := [job.photo for job in jobs if job.photo]:
        size = networks.unet.config.sample_size * networks.vae_scale_factor
        images = convert_images(networks, cfg, pixels.squashed(originals, size), sentences, seeds)
    else:
        images = generate_images(networks, cfg, sentences, seeds)
    is_finite = images.isfinite().flatten(1).all(1)
    is_black = images.flatten(1).amax(1) <= -0.96  # -1 is black, and 1 white
    is_sound = is_finite & ~is_black
    _, objections = networks.run_safety_checker(images.nan_to_num(), devices.DEVICE, images.dtype)
    results: list[Image.Image | None] = []
    for place, image in enumerate(pixels.to_images(images)):
        is_refused = objections is not None and objections[place]
        results.append(image if is_sound[place] and not is_refused else None)
    return results


def note_cut_sentences(tokenizer: transformers.CLIPTokenizer, jobs: Sequence[Job]) -> None:
    most = tokenizer.model_max_length
    for job, ids in zip(jobs, tokenizer([job.sentence for job in jobs], verbose=False).input_ids):
        if len(ids) > most:
            note(f"{job.name}: the model reads only {most} of its {len(ids)} tokens")


class Diffusion:
    """A loaded model. `load(model)` gives one."""

    def __init__(self, networks: Networks, cfg: Config) -> None:
        self.networks = networks
        self.cfg = cfg

    def __repr__(self) -> str:
        return f"<Diffusion {self.cfg.model}, {self.cfg.steps} steps>"

    def one_image(self, text: str, photo: Photo | None, cfg: Config) -> Image.Image:
        if not text.strip():
            raise InputError("the text is empty")
        job = Job("the text", text, photo)
        note_cut_sentences(self.networks.tokenizer, [job])
        for attempt in range(ATTEMPTS):
            if image := draw(self.networks, cfg, [job], attempt)[0]:
                return image
        raise InputError(f"with {ATTEMPTS} seeds, the image was black, NaN or judged unsafe")

    def generate(self, text: str, **changes: object) -> Image.Image:
        """A sentence drawn from noise. `changes` are settings such as seed or guidance."""
        return self.one_image(text, None, Config.of(self.cfg, **changes))

    def convert(self, photo: Photo, text: str, **changes: object) -> Image.Image:
        """A photo redrawn towards a sentence. `changes` are settings such as strength."""
        return self.one_image(text, photo, Config.of(self.cfg, **changes))


def load(model: Path | str = PAPER.model, preset: str = "paper", **changes: object) -> Diffusion:
    """Stable Diffusion 1.5 and the small model load alike. `changes` are further settings."""
    cfg = Config.of(preset, model=model, **changes)
    return Diffusion(load_networks(cfg), cfg)


def load_networks(cfg: Config) -> Networks:
    if cfg.model == DEMO.model and not Path(cfg.model, "results.json").exists():
        raise InputError(
            f"{cfg.model} is not trained: run this script alone first, or pass --model"
        )
    diffusers.utils.logging.set_verbosity_error()
    diffusers.utils.logging.disable_progress_bar()
    half = torch.float16 if devices.ON_GPU else devices.fast_dtype()
    dtype = half if cfg.half else torch.float32
    kinds = {
        "text_encoder": transformers.CLIPTextModel,
        "unet": diffusers.UNet2DConditionModel,
        "vae": diffusers.AutoencoderKL,
    }
    parts = {}
    for name, kind in kinds.items():  # one by one, so that missing weights are noticed
        parts[name] = encoders.whole_model(kind, cfg.model, subfolder=name, use_safetensors=True)
    pipeline = diffusers.StableDiffusionPipeline
    networks = encoders.pretrained(pipeline, cfg.model, **parts, use_safetensors=True)
    if networks.unet.config.time_cond_proj_dim:
        raise InputError(f"{cfg.model} has its guidance distilled in, which is not supported")
    if cfg.solver == "multistep":
        own = networks.scheduler.config
        networks.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(own)
    return networks.to(devices.DEVICE, dtype)


# ------------------------------------------ 5. Commands ------------------------------------------


def read_jobs(path: str, images: str, src: str, only: Sequence[str]) -> list[Job]:
    """A job for each sentence, so two sentences that share a photo get two images."""
    splits = data.read_parallel(path, src, src)
    if unknown := set(only) - set(splits):
        raise InputError(f"{path}: has no split {', '.join(unknown)}; it has {', '.join(splits)}")
    splits = {split: text for split, text in splits.items() if split in only or not only}
    found = data.find_photos(splits, images) if images else {}
    jobs = []
    for split, text in splits.items():
        for line, sentence in enumerate(text.source):
            photo = found[split][line] if images else None
            if sentence and (photo or not images):
                jobs.append(Job(f"{split}/{line + 1}", moses.detokenise(sentence, src), photo))
    lines = sum(len(text.source) for text in splits.values())
    note(f"{len(jobs)} of {lines} lines have a sentence" + (" and a photo" if images else ""))
    if not jobs:
        raise InputError(f"{path}: there is nothing to draw")
    return jobs


def photo_files(jobs: Sequence[Job]) -> list[Path]:
    return [job.photo for job in jobs if isinstance(job.photo, Path)]


def jobs_digest(jobs: Sequence[Job]) -> str:
    digests = photos.digests(photo_files(jobs))
    pairs = itertools.zip_longest(jobs, digests)
    return files.digest([(job.name, job.sentence, digest) for job, digest in pairs])


def train(cfg: Training | None = None, **changes: object) -> Row:
    """Train on the captioned photos of the training split, or resume."""
    cfg = Training.of(cfg, **changes)
    if not cfg.data:
        folder = demos.folder("scenes-complete")  # partial captions would teach it to add clutter
        cfg = replace(cfg, data=str(folder), images=str(folder / "images"))
    if not cfg.images:
        raise InputError("name the folder of photos with --images")
    out = Path(cfg.out)
    cfg = runs.as_started(cfg, out)
    jobs = read_jobs(cfg.data, cfg.images, cfg.src, ["train"])
    with runs.claim(out, cfg, {"inputs": jobs_digest(jobs)}, __file__):
        needs = [out / f"{name}/diffusion_pytorch_model.safetensors" for name in ("unet", "vae")]
        if results := runs.earlier_results(out, [*needs, out / "text_encoder/model.safetensors"]):
            return results
        sentences = [job.sentence for job in jobs]
        tokenizer = learn_tokenizer(sentences)
        note_cut_sentences(tokenizer, jobs)

        def token_ids(texts: list[str]) -> Tensor:
            tokens = tokenizer(texts, padding="max_length", truncation=True, return_tensors="pt")
            return devices.to_device(tokens.input_ids)

        torch.manual_seed(cfg.seed)
        model = LatentDiffusion(cfg, tokenizer).to(devices.DEVICE)
        history = fit(cfg, model, photo_files(jobs), token_ids(sentences), token_ids([""]))
        if RANK > 0:
            return {}
        networks = diffusers.StableDiffusionPipeline(
            vae=model.vae,
            text_encoder=model.text_encoder,
            tokenizer=tokenizer,
            unet=model.unet,
            scheduler=model.scheduler,
            safety_checker=None,
            feature_extractor=None,
            requires_safety_checker=False,
        )
        networks.save_pretrained(out)
        figures.curves(history, out / "curves.png")
        results = {"model": str(out), "images": len(jobs), "loss": history[-1]["loss"]}
        return runs.finish(out, results)


def path_of(job: Job, out: Path) -> Path:
    return out / f"{job.name}.png"


def draw_into(out: Path, networks: Networks, cfg: Config, jobs: Sequence[Job]) -> None:
    """Save a batch's images, each with its seed. One that fails is tried with another seed."""
    for attempt in range(ATTEMPTS):
        failed = []
        for job, image in zip(jobs, draw(networks, cfg, jobs, attempt)):
            if image is None:
                failed.append(job)
            elif not path_of(job, out).exists():
                record = PngImagePlugin.PngInfo()
                record.add_text("seed", str(image_seed(cfg, job, attempt)))
                with files.writing(path_of(job, out)) as partial:
                    image.save(partial, pnginfo=record)
        jobs = failed
        if not jobs:
            return


def fill(out: Path, networks: Networks, cfg: Config, jobs: Sequence[Job]) -> None:
    """Draw what `out` lacks. A half-saved batch is drawn whole, so not even rounding changes."""
    unfinished = []
    for batch in files.batched(jobs, cfg.batch):
        if not all(path_of(job, out).exists() for job in batch):
            unfinished.append(batch)
    devices.barrier()
    mine = unfinished[RANK::WORLD]
    note(f"{sum(map(len, unfinished))} images to draw, {cfg.batch} at a time")
    started = time.perf_counter()
    for batch in progress(mine, "Drawing batches"):
        draw_into(out, networks, cfg, batch)
        if batch is mine[0] and len(mine) > 1:
            whole = len(mine) * (time.perf_counter() - started)
            note(f"At the first batch's rate, all of them take {tqdm.format_interval(whole)}")
    devices.barrier()


def report(out: Path, jobs: Sequence[Job]) -> Row:
    made = [job for job in jobs if path_of(job, out).exists()]
    failed = [job.name for job in jobs if not path_of(job, out).exists()]
    files.write_lines(out / "failed.txt", failed)
    problems = [f"{name}: black, NaN or judged unsafe with {ATTEMPTS} seeds" for name in failed]
    leave_out(problems, len(failed), len(jobs), out)

    cells: list[figures.Cell] = []
    for job in made[-12:]:
        cells += [(None, job.sentence), (job.photo, "photo"), (path_of(job, out), "result")]
    cells = [cell for cell in cells if cell != (None, "photo")]
    figures.sheet(files.batched(cells, 6), out / "sheet.png")

    results: Row = {"folder": str(out), "images": len(made), "failed": len(failed)}
    if all(scenes.is_scene(job.sentence) for job in jobs):
        results["scored from the pixels"] = []
        for split in ("val", "test"):
            if own := [job for job in made if job.name.startswith(split)]:
                sentences = [job.sentence for job in own]
                scores = scenes.scores(sentences, [path_of(job, out) for job in own])
                results["scored from the pixels"].append({"split": split, **scores})
    return results


def draw_corpus(cfg: Config, converting: bool) -> Row:
    """An image for each sentence of a parallel text. A resumed job may change its --batch."""
    if cfg.photo or cfg.strengths:
        raise InputError("--photo and --strengths need a --text")
    if not cfg.data:
        folder = demos.folder("scenes")
        cfg = replace(cfg, data=str(folder), images=cfg.images or str(folder / "images"))
    if converting and not cfg.images:
        raise InputError("name the folder of photos with --images")
    out = Path(cfg.out or f"runs/{'converted' if converting else 'generated'}-{cfg.preset}")
    if cfg.images and out.resolve().is_relative_to(Path(cfg.images).resolve()):
        raise InputError(f"{out} lies among the original photos; choose another --out")
    cfg = runs.as_started(cfg, out, "settings.json", free="batch")
    settings.note_departures(cfg, Paper, Additions)
    jobs = read_jobs(cfg.data, cfg.images, cfg.src, cfg.splits)
    networks = load_networks(cfg)
    contents = {
        "inputs": jobs_digest(jobs),
        "weights": encoders.weights_digest(networks.unet),
        "converting": converting,
    }
    if not converting:
        jobs = [job._replace(photo=None) for job in jobs]
    with runs.claim(out, cfg, contents, __file__, "settings.json", free="batch"):
        results = runs.read_results(out)
        drawn = sum(path_of(job, out).exists() for job in jobs)
        if results and results.get("images") == drawn:
            return runs.earlier_results(out, needs=[]) or results
        note_cut_sentences(networks.tokenizer, jobs)
        fill(out, networks, cfg, jobs)
        return runs.finish(out, report(out, jobs)) if RANK == 0 else {}


def draw_one(cfg: Config, converting: bool) -> Row:
    """One picture for --text."""
    if cfg.data or cfg.images or not cfg.out:
        raise InputError("--text needs a picture's name as --out, and neither --data nor --images")
    if converting != bool(cfg.photo) or (cfg.strengths and not converting):
        raise InputError("convert needs a --photo; generate takes no --photo and no --strengths")
    out = files.new_picture(Path(cfg.out))
    original = photos.read(cfg.photo, 1024) if converting else None
    model = Diffusion(load_networks(cfg), cfg)
    if not original:
        photos.save(model.generate(cfg.text), out)
    elif not cfg.strengths:
        photos.save(model.convert(original, cfg.text), out)
    else:
        cells: list[figures.Cell] = [(original, cfg.text)]
        for strength in progress(cfg.strengths, "Strengths"):
            image = model.convert(original, cfg.text, strength=strength)
            cells.append((image, f"strength {strength}"))
        figures.sheet(files.batched(cells, 6), out, inches=3)
    return {"image": str(out)}


def generate(cfg: Config | str | None = None, **changes: object) -> Row:
    """Draw each sentence from noise. With --images, only the sentences that have a photo."""
    cfg = Config.of(cfg, **changes)
    return draw_one(cfg, converting=False) if cfg.text else draw_corpus(cfg, converting=False)


def convert(cfg: Config | str | None = None, **changes: object) -> Row:
    """Add noise to each photo, then denoise it towards its sentence."""
    cfg = Config.of(cfg, **changes)
    return draw_one(cfg, converting=True) if cfg.text else draw_corpus(cfg, converting=True)


def main() -> None:
    cli.run(__doc__, train, generate, convert)


if __name__ == "__main__":
    main()
