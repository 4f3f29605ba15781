"""What a competent user would write. Nothing of ours is imported, so each can be timed cold.

python bench/plain.py FUNCTION ARGUMENT...
"""

import hashlib
import json
import sys
from pathlib import Path
from typing import Any

lazy import numpy as np
lazy import torch
lazy from diffusers import StableDiffusionImg2ImgPipeline
lazy from PIL import Image
lazy from sacremoses import MosesDetokenizer, MosesPunctNormalizer, MosesTokenizer
lazy from tokenizers import Tokenizer
lazy from transformers import MarianMTModel


def read_json(file: Path) -> list[dict[str, Any]]:
    with file.open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines]
    for row in rows:
        paths = [file.parent / name for name in row["images"]]
        row["images"] = [path for path in paths if path.is_file()]
    return rows


def check(file: Path) -> int:
    """Decode every photo, and count the distinct ones."""
    digests = set()
    for row in read_json(file):
        for path in row["images"]:
            with Image.open(path) as image:
                image.load()
            digests.add(hashlib.sha256(path.read_bytes()).digest())
    return len(digests)


def tokenised(lines: list[str], language: str) -> list[str]:
    normaliser = MosesPunctNormalizer(language)
    tokeniser = MosesTokenizer(language)
    normalised = [normaliser.normalize(line.lower()) for line in lines]
    return [tokeniser.tokenize(line, return_str=True) for line in normalised]


def ranks(photos: np.ndarray, recipes: np.ndarray) -> list[np.ndarray]:
    """A matrix product for each direction, in slices that fit in memory, and a count."""
    photos = photos / np.linalg.norm(photos, axis=1, keepdims=True)
    recipes = recipes / np.linalg.norm(recipes, axis=1, keepdims=True)
    found = []
    for queries, candidates in [(photos, recipes), (recipes, photos)]:
        counts = []
        for start in range(0, len(queries), 2048):
            cosines = queries[start : start + 2048] @ candidates.T
            counts.append((cosines >= cosines.diagonal(start)[:, None]).sum(1))
        found.append(np.concatenate(counts))
    return found


def median_ranks(photos: Path, recipes: Path) -> list[float]:
    return [float(np.median(found)) for found in ranks(np.load(photos), np.load(recipes))]


def translate(folder: Path, file: Path) -> str:
    """Typed lines through Moses' rules, subwords and transformers' Marian, and back."""
    model: Any = MarianMTModel.from_pretrained(folder)
    subwords = Tokenizer.from_file(str(folder / "subwords.json"))
    lines = tokenised(file.read_text(encoding="utf-8").splitlines(), "en")
    sentences = [torch.tensor([*encoding.ids, 2]) for encoding in subwords.encode_batch(lines)]
    order = sorted(range(len(lines)), key=lambda line: len(sentences[line]))
    detokeniser = MosesDetokenizer("de")
    for start in range(0, len(order), 100):
        batch = order[start : start + 100]
        ids = torch.nn.utils.rnn.pad_sequence([sentences[line] for line in batch], True)
        limits = {"max_new_tokens": 2 * ids.shape[1] + 10, "length_penalty": 0.8}
        outputs = model.generate(ids, attention_mask=ids != 0, num_beams=5, **limits)
        for line, text in zip(batch, subwords.decode_batch(outputs.tolist())):
            lines[line] = detokeniser.detokenize(text.split())
    return "\n".join(lines)


def image_to_image(folder: Path) -> Any:
    pipeline: Any = StableDiffusionImg2ImgPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def convert(folder: Path, photo: Path, out: Path) -> None:
    """diffusers' own pipeline, whose defaults are the paper's settings."""
    image_to_image(folder)("A red circle.", Image.open(photo)).images[0].save(out)


if __name__ == "__main__":
    function, *arguments = sys.argv[1:]
    print(globals()[function](*map(Path, arguments)))
