"""Latent diffusion for multimodal translation: redraw each photo so that it shows what its sentence says.

python diffusion_images.py [train] [--data PATH --images DIR] [--out MODEL]    train a small model by eq. 6
python diffusion_images.py generate [--data PATH] [--model ID_OR_FOLDER] --out DIR               from sentences
python diffusion_images.py convert [--data PATH --images DIR] [--model ID_OR_FOLDER] --out DIR   from photos too
"""

import functools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import diffusers
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from PIL import Image, PngImagePlugin
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    import data
    import evaluate
else:
    from . import data, evaluate


@dataclass(frozen=True)
class Training:
    data: str = ""  # a folder of train.en and train.images, or Multi30k; without it, the demo scenes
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
    uncaptioned: float = 0.1  # the share of captions blanked, which teaches the model what guidance steers away from

    def __post_init__(self) -> None:
        data.require(self, "size width vae_epochs epochs batch lr", "uncaptioned")
        if self.size % 8 or self.width % 16:
            raise data.InputError("--size must be a multiple of 8, and --width of 16")


@dataclass(frozen=True)
class Config:
    preset: Literal["paper", "quick", "demo"] = "paper"  # sets the other defaults: paper with --data, demo without
    data: str = ""  # the parallel text, as for mnmt.py; without it, the demo scenes
    images: str = ""  # the folder of photos to convert
    src: str = "en"  # the language of the prompts
    out: str = ""  # the folder to fill with <split>/<line number>.png
    splits: tuple[str, ...] = ()  # only these; by default all
    model: str = "stable-diffusion-v1-5/stable-diffusion-v1-5"  # a hub id or a pipeline folder
    seed: int = 1  # with the split and the line number, gives each image its own seed
    steps: int = 50  # of denoising; conversion runs the last `strength` of them
    guidance: float = 7.5  # classifier-free guidance
    strength: float = 0.8  # how much noise conversion adds to the photo
    solver: Literal["own", "multistep"] = "own"  # the model's own scheduler, or DPM-Solver++
    half: bool = False  # half precision, where the hardware has it
    batch: int = 4  # images drawn at once

    def __post_init__(self) -> None:
        data.require(self, "steps strength batch")
        if self.strength > 1 or self.steps * self.strength < 1:
            raise data.InputError("--strength must be at most 1, and --steps × --strength at least 1, or no step runs")


PAPER = Config()
QUICK = replace(PAPER, preset="quick", steps=20, solver="multistep", half=True, batch=8)
DEMO = replace(QUICK, preset="demo", model=Training.out, batch=64)
PRESETS = {"paper": PAPER, "quick": QUICK, "demo": DEMO}
ATTEMPTS = 4  # seeds tried for an image that comes out black or NaN

# ------------------------------------------------- The model: eq. 6 -------------------------------------------------


class LatentDiffusion(nn.Module):
    """Stable Diffusion's three networks, small."""

    def __init__(self, cfg: Training, tokenizer: Any) -> None:
        super().__init__()
        width = cfg.width
        self.vae = diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 3, up_block_types=["UpDecoderBlock2D"] * 3,
            block_out_channels=[width // 4, width // 4, width // 2], norm_num_groups=4, mid_block_add_attention=False,
            sample_size=cfg.size,
        )  # fmt: skip
        self.text_encoder = transformers.CLIPTextModel(transformers.CLIPTextConfig(
            vocab_size=len(tokenizer), hidden_size=width, intermediate_size=2 * width, num_hidden_layers=2,
            num_attention_heads=4, max_position_embeddings=tokenizer.model_max_length,
            bos_token_id=tokenizer.bos_token_id, eos_token_id=tokenizer.eos_token_id,
        ))  # fmt: skip
        self.unet = diffusers.UNet2DConditionModel(
            sample_size=cfg.size // 4, block_out_channels=[width, width * 3 // 2], layers_per_block=1,
            down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"], norm_num_groups=8,
            up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"], cross_attention_dim=width, attention_head_dim=4,
        )  # fmt: skip
        self.unet.set_attn_processor(diffusers.models.attention_processor.AttnProcessor())  # faster at this size
        self.scheduler = diffusers.PNDMScheduler(  # Stable Diffusion 1.5's noise levels
            beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", skip_prk_steps=True, steps_offset=1
        )
        self.signal = nn.Buffer(self.scheduler.alphas_cumprod.clone())  # ᾱ_t, (1000,)

    def autoencoder_loss(self, images: Tensor) -> Tensor:
        """Images must survive the trip through the latent space, and a slight KL term keeps that space tame."""
        latent = self.vae.encode(images).latent_dist
        return F.mse_loss(self.vae.decode(latent.sample()).sample, images) + 1e-6 * latent.kl().mean()

    def add_noise(self, z: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        """z_t = √ᾱ_t z + √(1 - ᾱ_t) ε"""
        signal = self.signal[t][:, None, None, None]
        return signal.sqrt() * z + (1 - signal).sqrt() * noise  # (batch, 4, size / 4, size / 4)

    def diffusion_loss(self, z: Tensor, y: Tensor) -> Tensor:
        """Eq. 6: E ‖ε - ε_θ(z_t, t, τ_θ(y))‖². The U-Net, told the caption, finds the noise in a noisy latent."""
        noise, t = torch.randn_like(z), torch.randint(len(self.signal), (len(z),), device=z.device)
        caption = self.text_encoder(y).last_hidden_state  # τ_θ(y): (batch, tokens, width)
        return F.mse_loss(self.unet(self.add_noise(z, noise, t), t, caption).sample, noise)


# ----------------------------------------------------- Training -----------------------------------------------------


def learn_tokenizer(captions: list[str]) -> Any:
    """CLIP's kind of byte-pair encoding, learnt from the captions."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    fixed = ["<|startoftext|>", "<|endoftext|>", *letters, *(letter + "</w>" for letter in letters)]  # so ids repeat
    learner = transformers.CLIPTokenizer().backend_tokenizer
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=4000, special_tokens=fixed, end_of_word_suffix="</w>", show_progress=False
    )
    learner.train_from_iterator(captions, trainer)
    learnt = json.loads(learner.to_str())["model"]
    tokenizer = transformers.CLIPTokenizer(vocab=learnt["vocab"], merges=[tuple(pair) for pair in learnt["merges"]])
    tokenizer.model_max_length = min(77, max(map(len, tokenizer(captions)["input_ids"])))
    return tokenizer


def training_step(model: LatentDiffusion, optimiser: torch.optim.Optimizer, loss_of: Callable[[], Tensor]) -> Tensor:
    with data.autocast():
        loss = loss_of()
    optimiser.zero_grad()
    loss.backward()
    data.average_gradients(model.parameters())
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimiser.step()
    return loss.detach()


def fit(cfg: Training, model: LatentDiffusion, photos: Sequence[Path], tokens: Tensor, blank: Tensor) -> list[data.Row]:
    """Train the autoencoder; then freeze it, and train the rest in its latent space."""
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), fused=True)  # skips what has no gradient
    run = data.Checkpoint(Path(cfg.out), cfg.seed, model=model, optimiser=optimiser)
    images = evaluate.photo_pixels(photos, cfg.size)

    def descend(stage: str, epochs: int, loss_of: Callable[[Tensor], Tensor]) -> None:
        for epoch, order in run.epochs(stage, epochs):
            batches, losses = data.my_share(torch.randperm(len(photos), generator=order).split(cfg.batch)), []
            for step, rows in enumerate(batches):
                done = (epoch + (step + 0.5) / len(batches)) / epochs
                optimiser.param_groups[0]["lr"] = cfg.lr * min(done / 0.03, (1 + math.cos(math.pi * done)) / 2)
                losses.append(training_step(model, optimiser, functools.partial(loss_of, rows)))
            run.log(stage, epoch, {"loss": torch.stack(losses).mean()})

    descend("autoencoder", cfg.vae_epochs, lambda rows: model.autoencoder_loss(images[rows.numpy()].float()))
    with torch.no_grad():
        parts = (images[start : start + 64].float() for start in range(0, len(photos), 64))
        latents = torch.cat([model.vae.encode(part).latent_dist.mean for part in parts])
    model.vae.register_to_config(scaling_factor=1 / float(latents.std()))
    latents *= model.vae.config.scaling_factor

    def captioned_loss(rows: Tensor) -> Tensor:
        rows = data.to_device(rows)
        dropped = torch.rand(len(rows), 1, device=rows.device) < cfg.uncaptioned
        return model.diffusion_loss(latents[rows], torch.where(dropped, blank, tokens[rows]))

    descend("diffusion", cfg.epochs, captioned_loss)
    return run.history


def train(cfg: Training) -> data.Row:
    """Train on the captioned photos of the training split, or resume."""
    if not cfg.data:
        folder = evaluate.demo_set("scenes-complete")  # captions that left objects out would teach it to add clutter
        cfg = replace(cfg, data=str(folder), images=str(folder / "images"))
    jobs, out = read_jobs(cfg.data, cfg.images, cfg.src, ["train"], with_photos=True), Path(cfg.out)
    with data.claim(out, "config.json", asdict(cfg) | {"contents": jobs_digest(jobs)}):
        if results := data.read_results(out):
            return results
        tokenizer = learn_tokenizer([job.prompt for job in jobs])
        note_cut_prompts(tokenizer, jobs)
        prompts = ["", *(job.prompt for job in jobs)]
        tokens = tokenizer(prompts, padding="max_length", truncation=True, return_tensors="pt").input_ids
        tokens = data.to_device(tokens)
        torch.manual_seed(cfg.seed)
        model = LatentDiffusion(cfg, tokenizer).to(data.DEVICE)
        history = fit(cfg, model, [job.photo for job in jobs if job.photo], tokens[1:], tokens[0])

        def save() -> data.Row:
            parts = model.vae, model.text_encoder, tokenizer, model.unet, model.scheduler
            diffusers.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False).save_pretrained(out)
            evaluate.draw_curves(history, out / "curves.png")
            return data.finish(out, {"model": str(out), "images": len(jobs), "loss": history[-1]["loss"]})

        return data.first_only(save)


# ------------------------------------------------ Generate and convert ------------------------------------------------


class Job(NamedTuple):
    name: str  # <split>/<line number>
    prompt: str
    photo: Path | None


def read_jobs(path: str, images: str, src: str, only: Sequence[str], with_photos: bool) -> list[Job]:
    """A job for each sentence, so two sentences that share a photo get two images."""
    splits = data.read_parallel(path, src, src)
    if unknown := set(only) - set(splits):
        raise data.InputError(f"{path}: has no split {', '.join(unknown)}; it has {', '.join(splits)}")
    if with_photos and not images:
        raise data.InputError("name the folder of photos with --images")
    splits = {split: text for split, text in splits.items() if split in only or not only}
    photos = data.find_photos(splits, images) if images else {}
    jobs = [
        Job(f"{split}/{i + 1}", data.detokenise(line, src), photos[split][i] if images else None)
        for split, text in splits.items()
        for i, line in enumerate(text.source)
    ]
    ready = [job for job in jobs if job.prompt and (job.photo or not images)]
    data.note(f"{len(ready)} of {len(jobs)} lines have a sentence{' and a photo' * bool(images)}")
    return ready


def jobs_digest(jobs: Sequence[Job]) -> str:
    return data.digest([(job.name, job.prompt, job.photo and data.file_digest(job.photo)) for job in jobs])


def note_cut_prompts(tokenizer: Any, jobs: Sequence[Job]) -> None:
    for job, ids in zip(jobs, tokenizer([job.prompt for job in jobs], verbose=False)["input_ids"]):
        if len(ids) > tokenizer.model_max_length:
            data.note(f"{job.name}: the model reads only {tokenizer.model_max_length} of its {len(ids)} tokens")


def load(cfg: Config, converting: bool) -> Any:
    """Stable Diffusion 1.5 and the model trained above load by the same code."""
    diffusers.utils.logging.set_verbosity_error()
    diffusers.utils.logging.disable_progress_bar()
    kind = diffusers.StableDiffusionImg2ImgPipeline if converting else diffusers.StableDiffusionPipeline
    half = torch.float16 if data.DEVICE.type == "cuda" else data.fast_dtype()
    pipeline = evaluate.pretrained(kind, cfg.model, dtype=half if cfg.half else torch.float32, use_safetensors=True)
    if cfg.solver == "multistep":
        pipeline.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(pipeline.scheduler.config)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to(data.DEVICE)


def image_seed(cfg: Config, job: Job, attempt: int) -> int:
    """An image's noise depends on nothing else: not the batch, the order, a restart or the number of processes."""
    return int(data.digest(cfg.seed, job.name, attempt)[:12], 16)


def draw(pipeline: Any, cfg: Config, jobs: Sequence[Job], seeds: Sequence[int]) -> list[Image.Image | None]:
    """An image for each job, or None where the safety checker blacked it out or half precision overflowed."""
    options: data.Row = {"num_inference_steps": cfg.steps, "guidance_scale": cfg.guidance, "output_type": "pt"}
    if isinstance(pipeline, diffusers.StableDiffusionImg2ImgPipeline):
        size = pipeline.unet.config.sample_size * pipeline.vae_scale_factor
        photos = [data.read_photo(job.photo, size).resize((size, size)) for job in jobs if job.photo]
        options |= {"image": photos, "strength": cfg.strength}
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    output = pipeline([job.prompt for job in jobs], generator=generators, **options)
    pixels = output.images.float()  # (batch, 3, size, size) in [0, 1]
    sound = pixels.isfinite().flatten(1).all(1) & (pixels.flatten(1).amax(1) > 0.02)
    refused = output.nsfw_content_detected or [False] * len(jobs)
    return [image if ok and not no else None for image, ok, no in zip(data.to_images(2 * pixels - 1), sound, refused)]


def fill(pipeline: Any, cfg: Config, jobs: Sequence[Job], out: Path) -> None:
    """Draw what `out` lacks. A half-saved batch is drawn whole again, so that not even rounding changes."""
    batches = [b for b in data.batched(jobs, cfg.batch) if not all((out / f"{job.name}.png").exists() for job in b)]
    data.barrier()
    for batch in data.progress(batches[data.RANK :: data.WORLD], "Drawing batches"):
        for attempt in range(ATTEMPTS):
            seeds = [image_seed(cfg, job, attempt) for job in batch]
            images = draw(pipeline, cfg, batch, seeds)
            for job, image, seed in zip(batch, images, seeds):
                if image and not (out / f"{job.name}.png").exists():
                    record = PngImagePlugin.PngInfo()
                    record.add_text("seed", str(seed))
                    with data.writing(out / f"{job.name}.png") as partial:
                        image.save(partial, pnginfo=record)
            if not (batch := [job for job, image in zip(batch, images) if image is None]):
                break
    data.barrier()


def report(jobs: Sequence[Job], out: Path) -> data.Row:
    made = {job: path for job in jobs if (path := out / f"{job.name}.png").exists()}
    failed = [job.name for job in jobs if job not in made]
    data.write_lines(out / "failed.txt", failed)
    data.leave_out([f"{name}: black or NaN with {ATTEMPTS} seeds" for name in failed], len(failed), len(jobs), out)
    shown = list(made)[-12:]
    cells = [[(None, j.prompt), *[(j.photo, "photo")] * bool(j.photo), (made[j], "result")] for j in shown]
    evaluate.draw_sheet([sum(row, []) for row in data.batched(cells, 2)], out / "sheet.png")
    results: data.Row = {"folder": str(out), "images": len(made), "failed": len(failed)}
    if all(evaluate.is_scene(job.prompt) for job in jobs):
        splits = {split: [job for job in made if job.name.startswith(split)] for split in ("val", "test")}
        scores = {
            s: evaluate.scene_scores([j.prompt for j in js], [made[j] for j in js]) for s, js in splits.items() if js
        }
        results["scored from the pixels"] = [{"split": split, **score} for split, score in scores.items()]
    return data.finish(out, results)


def make_images(cfg: Config, converting: bool) -> data.Row:
    if not cfg.data:
        folder = evaluate.demo_set("scenes")
        cfg = replace(cfg, data=str(folder), images=cfg.images or str(folder / "images"))
    out = Path(cfg.out or f"runs/{'converted' if converting else 'generated'}-{cfg.preset}")
    if cfg.images and out.resolve().is_relative_to(Path(cfg.images).resolve()):
        raise data.InputError(f"{out} lies among the original photos; choose another --out")
    if cfg.model == DEMO.model and not Path(cfg.model, "results.json").exists():
        raise data.InputError(f"{cfg.model} is not trained yet: run this script alone first, or pass --model")
    jobs, pipeline = read_jobs(cfg.data, cfg.images, cfg.src, cfg.splits, converting), load(cfg, converting)
    settings = asdict(cfg) | {"converting": converting, "contents": jobs_digest(jobs)}
    settings["weights"] = evaluate.weights_digest(pipeline.unet)
    with data.claim(out, "settings.json", {name: value for name, value in settings.items() if name != "batch"}):
        if results := data.read_results(out):
            return results
        note_cut_prompts(pipeline.tokenizer, jobs)
        fill(pipeline, cfg, jobs, out)
        return data.first_only(lambda: report(jobs, out))


def generate(cfg: Config) -> data.Row:
    """Draw each sentence from noise. With --images, only the sentences that have a photo."""
    return make_images(cfg, converting=False)


def convert(cfg: Config) -> data.Row:
    """Add noise to each photo, then denoise it towards its sentence."""
    return make_images(cfg, converting=True)


def main() -> None:
    data.main_of(__doc__, {"train": train, "generate": generate, "convert": convert}, PRESETS)


if __name__ == "__main__":
    main()
