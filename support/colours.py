"""The probe of Caglayan et al. 2019: hide the source's colours, and see which come out right."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from .console import InputError, Row
from .scenes import VAGUE

MASK = "■"
WORDS = {  # the same eleven colours in each language, matched at the start of a word
    "en": r"black\b white\b red\b blue\b green\b yellow\b brown\b gr[ae]y\b orange\b pink\b "
    r"(purple|violet)\b",
    "de": r"schwarz weiß rot(e.?|haar.*)?\b blau grün gelb braun grau orange (rosa|pink) "
    r"(lila|violett)",
    "fr": r"noir blanc rouge bleu verte?s?\b jaune (marron|brun) gris orange rose (violet|mauve)",
}


def patterns(language: str) -> list[str]:
    if language not in WORDS:
        raise InputError(f"colour words are known for {', '.join(WORDS)}, not for {language}")
    return [rf"\b(?:hell|dunkel)?{pattern}\w*" for pattern in WORDS[language].split()]


def mask(line: str, language: str) -> str:
    return re.sub("|".join(patterns(language)), MASK, line)


def count(line: str, language: str) -> Counter[int]:
    found = [len(re.findall(pattern, line)) for pattern in patterns(language)]
    return +Counter(dict(enumerate(found)))


def accuracy(
    sources: Sequence[str],
    references: Sequence[str],
    outputs: dict[str, list[str]],
    src: str,
    tgt: str,
) -> Row:
    """How many of the hidden colours does each output get right?

    With two outputs, the last column is the first's gain. Intervals are 95%, over sentences.
    """
    hidden_counts = []
    right_counts: dict[str, list[int]] = {name: [] for name in outputs}
    for line, (source, reference) in enumerate(zip(sources, references)):
        visible = count(source, src)
        hidden = count(reference, tgt) - visible
        if hidden and (MASK in source or VAGUE in source):
            hidden_counts.append(hidden.total())
            for name, lines in outputs.items():
                right_counts[name].append(((count(lines[line], tgt) - visible) & hidden).total())
    row: Row = {"hidden": sum(hidden_counts)}
    if not hidden_counts:
        return row
    columns = {name: np.array(counts) for name, counts in right_counts.items()}
    if len(columns) == 2:
        first, second = columns.values()
        columns["gain"] = first - second
    sentences = len(hidden_counts)
    resamples = np.random.default_rng(0).integers(sentences, size=(1000, sentences))
    for name, right in columns.items():
        shares = 100 * right[resamples].sum(1) / np.array(hidden_counts)[resamples].sum(1)
        low, high = np.percentile(shares, [2.5, 97.5])
        row[name] = float(100 * right.sum() / row["hidden"])
        row[f"{name}, 95%"] = f"{low:.1f} to {high:.1f}"
    return row
