"""Names and numbers pass through the translator as placeholders, which it learns to copy.

"Łukasz is 47." goes in as "ⓐ is ⓦ.", and "ⓐ ist ⓦ." comes out as "Łukasz ist 47."
"""

import random
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import regex

NAMES = "ⓐⓑⓒⓓⓔⓕ"
NUMBERS = "ⓦⓧⓨⓩ"
ANY = regex.compile(f"[{NAMES}{NUMBERS}]", regex.IGNORECASE)  # Ⓐ opens a sentence
NUMBER = regex.compile(r"(?<![\w#])\d+(?:[.,:/]\d+)*")
ORDINAL_ENDING = regex.compile(r"(?<=\b\d+)(?:st|nd|rd|th)\b")
WORD = regex.compile(r"\p{L}+")
CAPITALISED = regex.compile(  # also d'Arc, O'Neil and Jean-Luc, but without a final 's
    r"(?<!\w)(?:\p{Ll}{1,2}['’-])?\p{Lu}\w*(?:['’](?!s\b)\w+|-\p{Lu}\w*)*"
)
CAPITALISED_RUN = regex.compile(rf"{CAPITALISED.pattern}(?: {CAPITALISED.pattern})*")
COMMON = 5  # a word that training holds this often is translated; a rarer one may be a name
FEWEST_LESSONS = 200  # half-learnt placeholders would lose more names than they save
SUBJECTS = 0.1  # the share of the commonest opening, such as "a man", that becomes a name


class Lesson(NamedTuple):
    line: int  # of the pair that it was made from
    source: str
    target: str


def common_words(source: Sequence[str]) -> set[str]:
    counts = Counter(WORD.findall(" ".join(source)))
    return {word for word, count in counts.items() if count >= COMMON}


def usual_opening(source: Sequence[str], target: Sequence[str]) -> tuple[str, ...]:
    """("a man", "ein mann"): the commonest first two words, if they have a usual translation."""
    openings = [tuple(" ".join(side.split()[:2]) for side in pair) for pair in zip(source, target)]
    ((usual, count),) = Counter(openings).most_common(1)
    is_usual = 2 * count > sum(opening[0] == usual[0] for opening in openings)
    return usual if is_usual else ()


def lessons(source: Sequence[str], target: Sequence[str]) -> Iterator[Lesson]:
    """Tokenised pairs again, with a placeholder for each rare word or number on both sides."""
    rng = random.Random(0)
    common = common_words(source)
    opening = usual_opening(source, target)
    for line, pair in enumerate(zip(source, target)):
        for _ in range(3 if NUMBER.search(pair[0]) else 1):  # captions seldom hold a number
            subject, *names = rng.sample(NAMES, len(NAMES))
            sides = swapped(pair, WORD, names, unless_in=common)
            sides = swapped(sides, NUMBER, rng.sample(NUMBERS, len(NUMBERS)))
            has_opening = opening and all(map(str.startswith, sides, [f"{x} " for x in opening]))
            if has_opening and (sides != pair or rng.random() < SUBJECTS):
                sides = tuple(side.replace(x, subject, 1) for side, x in zip(sides, opening))
            if sides != pair:
                yield Lesson(line, *sides)


def swapped(
    sides: Sequence[str],
    pattern: regex.Pattern[str],
    placeholders: Sequence[str],
    unless_in: Container[str] = (),
) -> tuple[str, ...]:
    """Each match that both sides hold once becomes a placeholder."""
    first, second = (pattern.findall(side) for side in sides)
    shared = [x for x in first if x not in unless_in and first.count(x) == second.count(x) == 1]
    standing_for = dict(zip(shared, placeholders))
    return tuple(pattern.sub(lambda x: standing_for.get(x[0], x[0]), side) for side in sides)


def hide(
    sentence: str, common: Container[str], learnt: Container[str], language: str
) -> tuple[str, dict[str, str]]:
    """A typed sentence with the placeholders that a model has learnt, and what each stands for."""
    names = [x for x in NAMES if x in learnt]
    numbers = [x for x in NUMBERS if x in learnt]
    held: dict[str, str] = {}
    has_lowercase_word = any(word[0].islower() for word in sentence.split())

    def hold(text: str, unused: list[str]) -> str:
        if not unused:
            return text
        held[unused[0]] = text
        return unused.pop(0)

    def is_rare(text: str) -> bool:
        return any(word not in common for word in WORD.findall(text.lower()))

    def hold_name(match: regex.Match[str]) -> str:
        """One rare word makes a name of all "Mary Brown", but for a sentence's first word."""
        if not is_rare(match[0]):
            return match[0]
        first, _, rest = match[0].partition(" ")
        opens_sentence = not WORD.search(match.string[: match.start()])
        if opens_sentence and not is_rare(first):
            return f"{first} {hold(rest, names)}"
        return hold(match[0], names)

    if language != "de":  # where every noun has a capital
        pattern = CAPITALISED_RUN if has_lowercase_word else CAPITALISED
        sentence = pattern.sub(hold_name, sentence)
    if language == "en" and numbers:  # the model would garble what is left of "93rd"
        sentence = ORDINAL_ENDING.sub("", sentence)
    sentence = NUMBER.sub(lambda match: hold(match[0], numbers or names), sentence)
    return sentence, held


def restore(translation: str, held: dict[str, str]) -> str:
    return ANY.sub(lambda match: held.get(match[0].lower(), ""), translation)
