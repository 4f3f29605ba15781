"""What users read: errors, notes, progress bars and tables."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

lazy from tqdm import tqdm

Row = dict[str, Any]  # a result, or one row of a table: names and JSON values

RANK = int(os.environ.get("RANK", 0))  # of this process, under torchrun
WORLD = int(os.environ.get("WORLD_SIZE", 1))  # the number of processes
MAX_LEFT_OUT = 0.25  # the share of records that training may skip
CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class InputError(Exception):
    """Something the user can put right. Commands print it as one line."""


def harmless(text: object) -> str:
    """Text on one line, with nothing that could steer a terminal."""
    return CONTROL.sub(" ", str(text)).replace("\n", " ")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200]


def note(message: str) -> None:
    """Tell the user, on standard error."""
    if RANK == 0:
        tqdm.write(CONTROL.sub(" ", message), file=sys.stderr)


def listed(items: Sequence[object], most: int = 10) -> str:
    shown = ", ".join(harmless(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def leave_out(problems: Sequence[str], lost: int, total: int, source: object) -> None:
    """Name each record that cannot be used, and stop if they are too many."""
    for problem in problems:
        note(f"Left out: {harmless(problem)}")
    if lost > MAX_LEFT_OUT * total:
        raise InputError(
            f"{source}: {lost} of {total} records cannot be used; mend or remove those named above"
        )


def progress[T](items: Iterable[T], label: str) -> Iterable[T]:
    """A bar with an ETA, for loops that turn out to last."""
    interval = 0.2 if sys.stderr.isatty() else 60
    return tqdm(items, label, leave=False, delay=2, mininterval=interval, disable=RANK > 0)


def cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4g}"
    return harmless(value).replace("|", "\\|")


def table(rows: Sequence[Row]) -> str:
    """Rows as a Markdown table."""
    names: list[str] = []
    for row in rows:
        names += [name for name in row if name not in names]
    lines = [[cell(name) for name in names]]
    for row in rows:
        lines.append([cell(row.get(name)) for name in names])
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    padded = [" | ".join(map(str.ljust, line, widths)) for line in lines]
    return "\n".join(f"| {line} |" for line in padded)


def is_table(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def render(result: Row) -> str:
    """A result as text. Lists of rows become tables."""
    parts = []
    for name, value in result.items():
        if is_table(value):
            parts.append(f"{name}:\n{table(value)}\n")
        elif isinstance(value, dict) and any(map(is_table, value.values())):
            parts.append(f"{name}:\n{render(value)}")
        elif isinstance(value, dict):
            parts.append(f"{name}:")
            parts += [f"  {key}: {harmless(item)}" for key, item in value.items()]
        elif isinstance(value, float):
            parts.append(f"{name}: {round(value, 3)}")
        else:
            parts.append(f"{name}: {harmless(value)}")
    return "\n".join(parts)
