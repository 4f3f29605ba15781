"""Lines as people type them, taken apart for the translator and put together again."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import tokenizers

from . import moses
from .console import listed, note

NUMBER = re.compile(r"\d+")


class Piece(NamedTuple):
    """One sentence of a line."""

    line: int  # from 0
    typed: str
    tokenised: str  # empty if the model cannot read it


def pieces(
    lines: Sequence[str], language: str, subwords: tokenizers.Tokenizer, first_line: int
) -> list[Piece]:
    """A sentence is readable if it has letters, and the vocabulary knows most of them."""
    found = []
    for line, text in enumerate(lines):
        for sentence in filter(None, moses.sentences(text.strip(), language)):
            tokenised = moses.tokenise(sentence, language)
            unknown = {x for x in set(tokenised) - {" "} if subwords.token_to_id(x) is None}
            letters = [x for x in sentence.lower() if x.isalpha()]
            if 2 * sum(letter not in unknown for letter in letters) <= len(letters):
                note(f"line {first_line + line}: cannot be read, so is passed through: {sentence}")
                tokenised = ""
            elif unknown:
                note(f"line {first_line + line}: the model does not know {listed(sorted(unknown))}")
                tokenised = "".join(plain(x, subwords) if x in unknown else x for x in tokenised)
            found.append(Piece(line, sentence, tokenised))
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
        output = translation if piece.tokenised else piece.typed
        lines[piece.line].append(output)
        kept = NUMBER.findall(output)
        if lost := [x for x in NUMBER.findall(piece.typed) if x not in kept]:
            note(f"line {first_line + piece.line}: the translation lacks the number {listed(lost)}")
    return [" ".join(sentences) for sentences in lines]
