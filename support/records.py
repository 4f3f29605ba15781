"""Records from JSON and CSV files, and the lists that data tools write into their cells."""

import ast
import csv
import html
import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from . import files
from .console import InputError, Row

Located = tuple[str, object]  # where a record stands, for messages, and the record
HeaderTest = Callable[[list[str]], object]  # true of the cells of a header
JSON_ENDINGS = (".jsonl", ".ndjson", ".json", ".jsonld")
ENDINGS = (*JSON_ENDINGS, ".csv", ".tsv")
MAX_VALUE = 128_000_000  # characters in one JSON value. A top-level array may be any length

# Files


class JsonStream:
    """One JSON value at a time, from a window on a file."""

    def __init__(self, file: IO[str]) -> None:
        self.file = file
        self.window = ""
        self.at = 0
        self.decoder = json.JSONDecoder(strict=False)

    def read_more(self) -> bool:
        rest = self.window[self.at :]
        if len(rest) > MAX_VALUE:
            raise ValueError(f"one value of over {MAX_VALUE:,} characters")
        more = self.file.read(max(len(rest), 2**20))
        self.window = rest + more
        self.at = 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while not (found := NOT_SPACE.search(self.window, self.at)):
            self.at = len(self.window)
            if not self.read_more():
                return ""
        self.at = found.start()
        return found[0]

    def take(self, mark: str) -> bool:
        if self.peek() != mark:
            return False
        self.at += 1
        return True

    def value(self) -> object:
        self.peek()
        while True:
            try:
                value, self.at = self.decoder.raw_decode(self.window, self.at)
                return value
            except json.JSONDecodeError as error:
                cut_by_window = "Unterminated" in error.msg or error.pos > len(self.window) - 20
                if not (cut_by_window and self.read_more()):
                    raise ValueError(error.msg) from None

    def __iter__(self) -> Iterator[object]:
        while self.peek():
            if not self.take("["):
                yield self.value()
                continue
            while not self.take("]"):
                yield self.value()
                if not self.take(",") and self.peek() != "]":
                    raise ValueError("expected a comma or the end of the array")


NOT_SPACE = re.compile(r"\S")


def json_rows(path: Path) -> Iterator[Located]:
    """JSON Lines, one array or one object, streamed."""
    number = 0
    try:
        with files.reading(path) as file:
            for number, row in enumerate(JsonStream(file), 1):
                yield f"{path}, record {number}", row
    except (ValueError, RecursionError) as error:
        reason = "nested too deeply" if isinstance(error, RecursionError) else str(error)
        reason = "a number is too long" if "digits" in reason else reason
        raise InputError(f"{path}, record {number + 1}: not valid JSON ({reason})") from None


def csv_rows(path: Path, is_header: HeaderTest, wanted: str) -> Iterator[Located]:
    """The first line that `is_header` settles the separator. Lines above it are passed by."""
    with files.reading(path) as file:
        lines = files.bounded_lines(file, path)
        above, separator, header = find_header(lines, is_header)
        if not header:
            raise InputError(f"{path}: found no header with columns such as {wanted}")
        names = [simplified(name) for name in header]
        if twice := [name for name in set(names) if name and names.count(name) > 1]:
            raise InputError(f"{path}: two columns are named {twice[0]!r}")
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for number, cells in enumerate(rows, above + 1):
                if "".join(cells[len(header) :]).strip():
                    raise csv.Error("more cells than the header; quote cells that hold separators")
                if "".join(cells).strip() and cells != header:
                    row: Row = {}
                    for name, cell in zip(header, cells):
                        row.setdefault(name, cell)  # of unnamed columns, the first counts
                    yield f"{path}, row {number}", row
        except csv.Error as error:
            raise InputError(f"{path}, line {above + rows.line_num}: {error}") from None


def find_header(lines: Iterator[str], is_header: HeaderTest) -> tuple[int, str, list[str]]:
    csv.field_size_limit(files.MAX_LINE)
    for number, line in zip(range(1, 101), lines):
        for separator in ",;\t|":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if len(cells) <= 1000 and is_header(cells):
                return number, separator, cells
    return 0, "", []


def is_json(path: Path) -> bool:
    return files.plain_name(path).suffix in JSON_ENDINGS


def rows(path: Path, is_header: HeaderTest, wanted: str) -> Iterator[Located]:
    return json_rows(path) if is_json(path) else csv_rows(path, is_header, wanted)


def simplified(name: str) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


# Cells

QUOTED = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|“[^”]*+”|‘[^’]*+’)"""
ITEM = re.compile(QUOTED, re.DOTALL)
ONLY_ITEMS = re.compile(rf"(?:{QUOTED}|[\s,]|NA|nan|None|null|NULL)*+", re.DOTALL)
BRACKETED = re.compile(r"(?:c|list)?[\[({](.*)[\])}]", re.DOTALL)
NUMPY_ARRAY = re.compile(r"array\((\[.*\])(?:,\s{0,80}dtype=[^()]{0,20})?\)", re.DOTALL)
LIST_START = re.compile(r"""\[\s*['"‘“\[{]""")
OBJECT_START = re.compile(rf"\{{\s*{QUOTED}\s*:")
NOTHING = {"nan", "NaN", "NA", "N/A", "None", "null", "NULL", "character(0)"}
SEPARATOR_AND_ASIDES = re.compile(r"\([^()]*\)|\d,\d|([,，、])")
LINE_BREAK = re.compile(r"[\r\n]+")
BREAKING_TAG = re.compile(r"</?(?:br|p|li|ul|ol|div|h\d)\b[^<>]*>", re.IGNORECASE)
INLINE_TAG = re.compile(r"</?(?:a|b|i|u|em|strong|span|sup|sub|img|font)\b[^<>]*>", re.IGNORECASE)
ENTITY = re.compile(r"&#?\w+;")
# The keys of an object that stands for one item, simplified
TEXT_KEYS = ("text", "originaltext", "original", "display", "raw", "contenturl")
NAME_KEYS = ("food", "ingredient", "item", "name")
LAST_KEYS = ("note", "description", "instruction", "step", "url", "path", "src", "value")


def written_list(text: str, may_be_bare: bool) -> object:
    """The list in a cell as JSON, Python, NumPy, R or SQL writes it, or None for plain text."""
    if array := NUMPY_ARRAY.fullmatch(text):
        text = array[1]
    match = BRACKETED.fullmatch(text)
    if not match:
        if LIST_START.match(text):
            raise ValueError("the list does not end")
        return None
    inside = match[1].strip()
    if ONLY_ITEMS.fullmatch(inside):
        return [unquoted(item) for item in ITEM.findall(inside)]
    if LIST_START.match(text) or OBJECT_START.match(text):
        try:
            return json.loads(text)
        except ValueError:
            return ast.literal_eval(text)
    is_bare = text[0] in "[{" and not re.search(r"[\[\]{}]", inside)  # quoted only where needed
    if is_bare and may_be_bare:
        return next(csv.reader([inside.replace("\n", " ")], skipinitialspace=True))
    return None


def unquoted(item: str) -> str:
    if "\\" not in item or item[0] in "“‘":
        return item[1:-1]
    try:
        return str(json.loads(item, strict=False))
    except ValueError:
        return str(ast.literal_eval(item.replace("\n", "\\n")))


def split_line(line: str) -> list[str]:
    """A list typed on one line: by semicolons or bars, or else by commas outside brackets."""
    if re.search("[;|•]", line):
        return re.split("[;|•]", line)
    return SEPARATOR_AND_ASIDES.sub(lambda match: "\n" if match[1] else match[0], line).split("\n")


def split_paths(line: str) -> list[str]:
    return re.split("[;|]", line)


def without_markup(text: str) -> str:
    if "&" in text:
        for _ in range(2):  # sites often escape twice
            text = ENTITY.sub(lambda match: html.unescape(match[0]).replace("\xa0", " "), text)
    if "<" in text:
        text = INLINE_TAG.sub("", BREAKING_TAG.sub("\n", text))
    return text


def items(value: object, split: Callable[[str], list[str]] | None = None) -> list[str]:
    """A field as its texts. `split` takes apart a text of one line."""
    if not isinstance(value, str):
        return leaves(value)
    text = value.strip()
    if text in NOTHING:
        return []
    if (listed := written_list(text, may_be_bare=split is not None)) is not None:
        return leaves(listed)
    lines = LINE_BREAK.split(without_markup(text).strip())
    if split and len(lines) == 1:
        lines = split(lines[0])
    return [unicodedata.normalize("NFC", line.strip()) for line in lines if line.strip()]


def leaves(value: object) -> list[str]:
    """The texts in a nested value, in order."""
    if isinstance(value, str):
        text = unicodedata.normalize("NFC", without_markup(value).strip())
        return [text] if text else []
    if isinstance(value, list | tuple):
        found = []
        for item in value:
            found += leaves(item)
        return found
    if isinstance(value, dict):
        return object_texts(value)
    is_missing = value is None or value != value  # None or NaN
    return [] if is_missing else leaves(str(value))


def object_texts(record: dict[object, object]) -> list[str]:
    """An object is one item if it has a text or a name, and a group if it holds lists."""
    fields = {}
    for key, value in record.items():
        if value not in (None, "", [], {}) and not str(key).startswith("@"):
            fields[simplified(str(key))] = value

    def first_of(keys: tuple[str, ...]) -> list[str]:
        return next((leaves(fields[key]) for key in keys if key in fields), [])

    if text := first_of(TEXT_KEYS):
        return text
    if groups := [value for value in fields.values() if isinstance(value, list)]:
        return leaves(groups)
    if "url" in fields and record.get("@type") == "ImageObject":
        return leaves(fields["url"])
    if name := first_of(NAME_KEYS):
        return [" ".join(first_of(("quantity", "amount")) + first_of(("unit",)) + name)]
    if text := first_of(LAST_KEYS):
        return text
    if all(key.isdigit() for key in fields):  # {"1": "Chop.", "2": "Boil."}
        return leaves(list(fields.values()))
    named = [key for key in record if not str(key).startswith("@")]  # {"leeks": "2"}
    return [" ".join([*leaves(record[key]), str(key)]) for key in named]
