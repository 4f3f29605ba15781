"""What a competent user would write from the libraries alone. Nothing of ours is imported, so each can be timed cold.

python bench/plain.py FUNCTION ARGUMENT...
"""

import ast
import csv
import hashlib
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def located(rows: Iterable[dict[str, Any]], folder: Path) -> list[dict[str, Any]]:
    return [row | {"images": [path for name in row["images"] if (path := folder / name).is_file()]} for row in rows]


def read_json(file: Path) -> list[dict[str, Any]]:
    with file.open(encoding="utf-8") as text:
        return located(map(json.loads, text) if file.suffix == ".jsonl" else json.load(text), file.parent)


def read_csv(file: Path) -> list[dict[str, Any]]:
    """Laid out as Kaggle's: ingredients as a Python list, a step on each line, one photo."""
    with file.open(encoding="utf-8") as text:
        rows: list[dict[str, Any]] = list(csv.DictReader(text))
    for row in rows:
        row |= {"ingredients": ast.literal_eval(row["ingredients"]), "instructions": row["instructions"].splitlines()}
        row["images"] = [row.pop("image")]
    return located(rows, file.parent)


def read_recipe1m(folder: Path) -> list[dict[str, Any]]:
    recipes, photos, names = (
        json.loads((folder / f"{x}.json").read_bytes()) for x in ("layer1", "layer2", "det_ingrs")
    )
    photos = {row["id"]: ["/".join([*x["id"][:4], x["id"]]) for x in row["images"]] for row in photos}
    names = {row["id"]: [x["text"] for x, ok in zip(row["ingredients"], row["valid"]) if ok] for row in names}
    kept = (row | {"images": photos[row["id"]], "names": names[row["id"]]} for row in recipes if row["id"] in photos)
    return located(kept, folder)


def read_parallel(folder: Path, raw: bool) -> dict[str, list[str]]:
    sides = {x: next(folder.glob(f"train*.{x}")).read_text(encoding="utf-8").splitlines() for x in ("en", "de")}
    return {language: tokenised(lines, language) if raw else lines for language, lines in sides.items()}


def tokenised(lines: list[str], language: str) -> list[str]:
    from sacremoses import MosesPunctNormalizer, MosesTokenizer

    normaliser, tokeniser = MosesPunctNormalizer(language), MosesTokenizer(language)
    return [tokeniser.tokenize(normaliser.normalize(line.lower()), return_str=True) for line in lines]


def check(file: Path) -> int:
    """Decode every photo, and count the distinct ones."""
    from PIL import Image

    paths = [path for row in read_json(file) for path in row["images"]]
    for path in paths:
        with Image.open(path) as image:
            image.load()
    return len({hashlib.sha256(path.read_bytes()).digest() for path in paths})


def beam_search(marian: Any, sentences: list[list[int]]) -> list[list[int]]:
    """In batches of like length, and in that order."""
    import torch

    ordered, size, outputs = sorted(sentences, key=len), 512 if marian.device.type == "cuda" else 64, []
    for start in range(0, len(ordered), size):
        batch = [torch.tensor(ids) for ids in ordered[start : start + size]]
        ids = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True).to(marian.device)
        options = {"num_beams": 5, "length_penalty": 0.8, "max_new_tokens": 2 * ids.shape[1] + 10}
        outputs += marian.generate(ids, attention_mask=ids != 0, **options).tolist()
    return outputs


def best_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def translate(folder: Path, file: Path) -> list[str]:
    import tokenizers
    import transformers
    from sacremoses import MosesDetokenizer

    subwords, detokeniser = tokenizers.Tokenizer.from_file(str(folder / "subwords.json")), MosesDetokenizer("de")
    marian = transformers.MarianMTModel.from_pretrained(folder).to(best_device())
    lines = subwords.encode_batch(tokenised(file.read_text(encoding="utf-8").splitlines(), "en"))
    outputs = beam_search(marian, [[*line.ids, marian.config.eos_token_id] for line in lines])
    return [detokeniser.detokenize(line.split()) for line in subwords.decode_batch(outputs)]


def encode_query(model: Path) -> Any:
    """Less than a search or a drawing needs: only the query's vector."""
    import transformers

    tokens = transformers.AutoTokenizer.from_pretrained(model)(["soup"], padding="max_length", return_tensors="pt")
    encoder = transformers.AutoModel.from_pretrained(model).to(best_device())
    return encoder.get_text_features(**tokens.to(encoder.device)).pooler_output.shape


def convert(model: Path, text: Path, photos: Path, out: Path) -> None:
    import diffusers
    from PIL import Image

    pipeline = diffusers.StableDiffusionImg2ImgPipeline.from_pretrained(model).to(best_device())
    size = pipeline.unet.config.sample_size * pipeline.vae_scale_factor
    for prompt, name in zip(*((text / f"val.{x}").read_text(encoding="utf-8").splitlines() for x in ("en", "images"))):
        pipeline(prompt, Image.open(photos / name).resize((size, size))).images[0].save(out / name)


def ranks(photos: Any, recipes: Any) -> list[Any]:
    """One matrix product for each direction, in slices that fit in memory, and a count. No sorting."""
    import numpy as np

    a, b = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (photos, recipes))
    found = []
    for queries, candidates in ((a, b), (b, a)):
        slices = ((start, queries[start : start + 2048] @ candidates.T) for start in range(0, len(a), 2048))
        found.append(np.concatenate([(s >= s.diagonal(start)[:, None]).sum(1) for start, s in slices]))
    return found


def median_ranks(photos: Path, recipes: Path) -> list[float]:
    import numpy as np

    return [float(np.median(found)) for found in ranks(np.load(photos), np.load(recipes))]


if __name__ == "__main__":
    print(globals()[sys.argv[1]](*map(Path, sys.argv[2:])))
