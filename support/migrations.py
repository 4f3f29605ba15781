"""Runs of format 1 (releases 0.1 and 0.2) in today's terms. Their files are never rewritten."""

import re
from typing import Any

from .console import Row

SIGLIP = "google/siglip-base-patch16-224"
RDEGAN_THEN = {"distance": "euclidean", "average_generated": True, "reading": 1, "judge": ""}
RDEGAN_PRESETS_THEN: dict[str, Row] = {  # the values that have changed since
    "paper": {"augment": True},
    "quick": {
        "photo_encoder": SIGLIP,
        "text_encoder": SIGLIP,
        "w_reconstruction": 0.02,
        "w_pixel": 0.1,
        "epochs": 36,
        "map_epochs": 8,
        "drawn": 16,
        "gan_lr": 0.0006,
        "beta2": 0.999,
        "backbone": "",
        "w_disentangle": 0.005,
        "shape_noise": 0.4,
        "least_steps": 0,
        "map_lr_factor": 1.0,
        "neighbours": 0,
    },
}
MNMT_THEN = {"fast_dropout": True, "copying": False}
CONTENTS = ("recipes", "text", "photos", "contents", "weights", "converting")


def settings_then(config: Row) -> Row:
    """What format 1 always did, as the settings that now ask for it."""
    if "w_triplet" in config:
        return RDEGAN_THEN
    return MNMT_THEN if "merges" in config else {}


def folder_record(record: Row) -> Row:
    if record.get("format", 1) > 1:
        return record
    settings = {name: value for name, value in record.items() if name not in CONTENTS}
    contents = {name: record[name] for name in CONTENTS if name in record}
    if "contents" in contents:
        contents["inputs"] = contents.pop("contents")
    preset_values = settings_then(record)
    if "w_triplet" in record:
        preset_values = preset_values | RDEGAN_PRESETS_THEN.get(record["preset"], {})
    bookkeeping = {"format": 1, "code": "", "contents": contents, "preset values": preset_values}
    return settings_then(record) | settings | bookkeeping


def weight_names(weights: dict[str, Any]) -> dict[str, Any]:
    """RDEGAN's stages and residual blocks got names. Their order, which optimisers go by, holds."""

    def block(match: re.Match[str]) -> str:
        number, place = divmod(int(match[1]), 2)
        return f".blocks.{number}.{('first', 'second')[place]}."

    renamed = {}
    for name, tensor in weights.items():
        if name.startswith("painters."):
            name = re.sub(r"^painters\.(\d)\.encoder", r"painters.\1.shape_encoder", name)
            name = re.sub(r"\.blocks\.(\d)\.", block, name.replace("painters", "stages", 1))
        if not name.endswith(".generator.idle"):  # a constant, now written in the code
            renamed[name] = tensor
    return renamed


def saved_tensors(tensors: dict[str, Any], record: Row) -> tuple[dict[str, Any], Row]:
    if record["format"] > 1 or "config" not in record:
        return tensors, record
    config = settings_then(record["config"]) | record["config"]
    return weight_names(tensors), record | {"config": config, "folders": {}, "fingerprints": {}}


def checkpoint(saved: Row) -> Row:
    if "format" in saved:
        return saved
    saved["model"] = weight_names(saved["model"])
    if "best" in saved["extra"]:
        saved["extra"]["best"] = weight_names(saved["extra"]["best"])
    return {name.replace("judges", "adversaries"): part for name, part in saved.items()}


# A run's vocabulary and labels were made by the rules of its day, so it keeps reading by them.

UNITS = re.compile(
    "(a|about|an|and|bag|bottle|box|bunch|c|can|chopped|clove|coarsely|cold|crushed|cup|dash|diced|"
    "divided|dried|drop|extra|finely|for|fresh|freshly|g|gram|grated|ground|halved|head|inch|jar|"
    "kg|l|large|lb|lightly|liter|litre|medium|minced|ml|more|of|optional|or|ounce|oz|package|"
    "packed|peeled|piece|pinch|pint|plus|pound|qt|quart|shredded|slice|sliced|small|sprig|stalk|"
    "stick|tablespoon|taste|tbsp|teaspoon|thinly|to|tsp|virgin|whole)(e?s)?"
)


def terms(text: str) -> list[str]:
    return re.findall(r"[^\W\d_¼-¾⅐-⅞]+", text.lower())


def ingredient_name(line: str) -> str:
    for clause in re.split(r"[,;:]| or | for | plus ", re.sub(r"\([^()]*\)", " ", line)):
        if kept := [word for word in terms(clause) if not UNITS.fullmatch(word)]:
            return " ".join(kept)
    return ""
