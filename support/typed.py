"""Lines as people type them, taken apart for the translator and put together again."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import tokenizers

from . import moses, placeholders
from .console import listed, note

DIGITS = re.compile(r"\d+")


class Words(NamedTuple):
    """What a run knows of its training text, beside the subwords."""

    casing: dict[str, str]  # lowercase word -> how the translations usually write it
    common: set[str]  # source words that are too frequent to be taken for names


class Piece(NamedTuple):
    """One sentence of a line."""

    line: int  # from 0
    typed: str
    tokenised: str  # empty if the model cannot read it
    held: dict[str, str]  # placeholder -> the name or number that it stands for


def pieces(
    lines: Sequence[str],
    language: str,
    subwords: tokenizers.Tokenizer,
    words: Words,
    first_line: int,
) -> list[Piece]:
    """A sentence is readable if it has letters, and the vocabulary knows most of them."""

    def is_known(character: str) -> bool:
        return subwords.token_to_id(character) is not None

    learnt = set(filter(is_known, placeholders.NAMES + placeholders.NUMBERS))
    found = []
    for line, text in enumerate(lines):
        for sentence in filter(None, moses.sentences(text.strip(), language)):
            composed = unicodedata.normalize("NFC", sentence)
            letters = [x for x in composed.lower() if x.isalpha()]
            if 2 * sum(map(is_known, letters)) <= len(letters):
                note(f"line {first_line + line}: cannot be read, so is passed through: {sentence}")
                found.append(Piece(line, sentence, "", {}))
                continue
            hidden, held = placeholders.hide(composed, words.common, learnt, language)
            tokenised = moses.tokenise(hidden, language)
            if unknown := {x for x in set(tokenised) - {" "} if not is_known(x)}:
                note(f"line {first_line + line}: the model does not know {listed(sorted(unknown))}")
                tokenised = "".join(plain(x, subwords) if x in unknown else x for x in tokenised)
            found.append(Piece(line, sentence, tokenised, held))
    return found


def plain(character: str, subwords: tokenizers.Tokenizer) -> str:
    """An unknown character without its accents, or else nothing."""
    parts = unicodedata.normalize("NFKD", character)
    return "".join(part for part in parts if subwords.token_to_id(part) is not None)


def readable(output: str, language: str, casing: dict[str, str]) -> str:
    """Detokenised, with each word cased as the training text usually has it."""
    text = moses.detokenise(output, language)
    text = re.sub(r"\w+", lambda word: casing.get(word[0], word[0]), text)
    return text[:1].upper() + text[1:]


def as_lines(
    found: Sequence[Piece], translations: Sequence[str], count: int, first_line: int
) -> list[str]:
    """One line for each line. A number that was changed on the way is named."""
    lines: list[list[str]] = [[] for _ in range(count)]
    for piece, translation in zip(found, translations):
        output = placeholders.restore(translation, piece.held) if piece.tokenised else piece.typed
        lines[piece.line].append(output)
        kept = DIGITS.findall(output)
        if lost := [x for x in DIGITS.findall(piece.typed) if x not in kept]:
            note(f"line {first_line + piece.line}: the translation lacks the number {listed(lost)}")
    return [" ".join(sentences) for sentences in lines]
