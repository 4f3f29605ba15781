"""Multi30k's way with text: lowercased, normalised and tokenised by Moses' rules, and back."""

import functools
import re
import unicodedata
from typing import Any

import regex
lazy from sacremoses import MosesDetokenizer, MosesPunctNormalizer, MosesTokenizer

PLAIN_START = re.compile(r"(?:[a-zß-öø-ÿ]+,? (?=[a-zß-öø-ÿ]))*")
BPE_MARK = re.compile(r"(?<=[^\s@])@@(?: |$)")
ESCAPED = re.compile(r"&(?:amp|quot|lt|gt|#91|#93|#124);")
LOOSE_CLITIC = re.compile(r"(?<=\w) (n't|'(?:s|re|ve|ll|d|m))(?= |$)")
KEPT_WHOLE = regex.compile(r"&(?:apos|amp|quot|lt|gt|#91|#93|#124);|[\p{M}\u200c\u200d]")
HIDDEN = re.compile("X([A-P]+)Z")
TO_LETTERS = str.maketrans("0123456789abcdef", "ABCDEFGHIJKLMNOP")
TO_DIGITS = str.maketrans("ABCDEFGHIJKLMNOP", "0123456789abcdef")
SENTENCE_END = regex.compile(r"""(\S*[.!?…]["'”’»)]*)\s+(?=["'“„‘«(¿¡]*\p{Lu})""")


@functools.cache
def tools(language: str) -> tuple[Any, Any, Any]:
    return MosesPunctNormalizer(language), MosesTokenizer(language), MosesDetokenizer(language)


def without_bpe(line: str) -> str:
    """ "schub@@ karre" is "schubkarre"."""
    return BPE_MARK.sub("", line) if "@@" in line else line


def tokenise(line: str, language: str) -> str:
    """As Multi30k's *.lc.norm.tok.* files are. A line that is tokenised already stays as it is."""
    line = unicodedata.normalize("NFC", without_bpe(line).lower())
    plain = PLAIN_START.match(line)
    start = plain[0] if plain else ""  # Moses is slow, and would only split off these commas
    ending = line[len(start) :]
    if language == "en" and LOOSE_CLITIC.search(line):  # "the goat 's bell", by another tokeniser
        return until_stable(LOOSE_CLITIC.sub(r"\1", line), language)
    return start.replace(",", " ,") + until_stable(ending, language)


@functools.lru_cache(2**16)
def until_stable(text: str, language: str) -> str:
    """Moses' own output can hold more for it to split, as in "dog.," or "1,,2"."""
    for _ in range(8):
        tokenised = by_moses(text, language)
        if tokenised == text:
            break
        text = tokenised
    return text


def by_moses(text: str, language: str) -> str:
    """Moses would split its own escapes and combining marks, so they pass as capital letters."""
    normaliser, tokeniser, _ = tools(language)
    text = re.sub(r"(?<=\w)&apos;(?=\w)", "'", text)
    text = ESCAPED.sub(r" \g<0> ", text)
    text = KEPT_WHOLE.sub(lambda match: f"X{match[0].encode().hex().translate(TO_LETTERS)}Z", text)
    text = tokeniser.tokenize(normaliser.normalize(text), return_str=True)
    return HIDDEN.sub(lambda match: bytes.fromhex(match[1].translate(TO_DIGITS)).decode(), text)


def detokenise(line: str, language: str) -> str:
    return str(tools(language)[2].detokenize(line.split()))


def sentences(line: str, language: str) -> list[str]:
    """A line's sentences. A full stop after "Mr" or an initial does not end one."""
    abbreviations = tools(language)[1].NONBREAKING_PREFIXES
    found = []
    start = 0
    for match in SENTENCE_END.finditer(line):
        word = match[1].removesuffix(".")
        is_abbreviation = word in abbreviations or regex.fullmatch(r"(\p{L}\.)+\p{L}", word)
        if not is_abbreviation:
            found.append(line[start : match.end(1)])
            start = match.end()
    return [*found, line[start:]]
