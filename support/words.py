"""Words in any script, and the names of ingredients."""

import functools
import itertools

import regex

WORD = regex.compile(r"\p{L}[\p{L}\p{M}\u200c\u200d]*")  # marks and joiners stay inside
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
UNSPACED_RUN = regex.compile(f"({UNSPACED}+)")
COUNTED = regex.compile(rf"\d{UNSPACED}{{1,2}}(?!\p{{L}})")  # 1本: an amount with its counter
ASIDE = regex.compile(r"\([^()]*\)|（[^（）]*）")
CLAUSE_END = regex.compile(r"[,;:、，]| [-–] | or | for | plus ")
NEVER_A_NAME = regex.compile(
    "(a|about|an|and|bag|bottle|box|bunch|c|can|chopped|coarsely|cold|crushed|cup|dash|diced|"
    "divided|dried|drop|extra|finely|for|fresh|freshly|g|gram|grated|ground|halved|head|inch|jar|"
    "kg|l|large|lb|lightly|liter|litre|medium|minced|ml|more|of|optional|or|ounce|oz|package|"
    "packed|peeled|piece|pinch|pint|plus|pound|qt|quart|shredded|slice|sliced|small|sprig|stalk|"
    r"stick|tablespoon|taste|tbsp|teaspoon|thinly|to|tsp|virgin|whole)(e?s)?|\w{3,}less"
)
UNIT_OR_NAME = {"clove", "cloves"}
PARTICLES = regex.compile(r"\b(\w+-(in|on|off|free)|bone in|skin on)\b")  # bone-in, skin-on
ONLY_DESCRIBES = regex.compile(
    "red|green|yellow|white|black|brown|purple|golden|dark|light|hot|warm|cool|mild|ripe|firm|soft|"
    "thin|thick|wide|fine|coarse|raw|dry|lean|big|long|mini|frozen|plain|regular|homemade|very|"
    r"garnish|accompaniments?|\w*sweet|\w{3,}ly(?<!jelly|belly)|\w{2,}[^e]ed"
)


def words(text: str) -> list[str]:
    return WORD.findall(text.lower())


def terms(text: str) -> list[str]:
    """What a vocabulary counts: words or, in scripts without spaces, pairs of characters."""
    if not UNSPACED_RUN.search(text):
        return words(text)
    found: list[str] = []
    for part in UNSPACED_RUN.split(text):
        if UNSPACED_RUN.fullmatch(part):
            characters = regex.findall(r"\X", part)
            found += ["".join(pair) for pair in itertools.pairwise(characters)] or characters
        else:
            found += words(part)
    return found


def lacks_spaces(text: str) -> bool:
    """Is it mostly in a script that puts no spaces between words?"""
    return 2 * sum(map(len, UNSPACED_RUN.findall(text))) > len("".join(words(text)))


@functools.lru_cache(2**16)
def ingredient_name(line: str) -> str:
    """The first clause that names a food, without amounts, units or preparation.

    "3/4 cup dried cranberry beans, rinsed" gives "cranberry beans", and
    "2 red, yellow or green peppers" gives "green peppers".
    """
    line = line.lower()
    for pattern in (ASIDE, COUNTED, PARTICLES):
        line = pattern.sub(" ", line)
    second_best = ""
    for clause in CLAUSE_END.split(line):
        kept = [word for word in words(clause) if not NEVER_A_NAME.fullmatch(word)]
        kept = [word for word in kept if word not in UNIT_OR_NAME] or kept
        if not all(map(ONLY_DESCRIBES.fullmatch, kept)):
            return " ".join(kept)
        second_best = second_best or " ".join(kept)
    return second_best
