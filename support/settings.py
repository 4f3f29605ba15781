"""What the three models' configs share: presets, checks, and the departures from the paper."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import PurePath
from typing import Any, ClassVar, Self

from .console import InputError, note, table

MAX_SEED = 2**32 - 1


class StartsFromPreset(type):
    """Makes `Config(preset="quick", epochs=3)` the quick preset with one change."""

    presets: Mapping[str, Any]

    def __call__(cls, **given: Any) -> Any:
        preset = given.get("preset")
        if preset and cls.presets:
            if preset not in cls.presets:
                raise InputError(f"no preset {preset!r}; there are {', '.join(cls.presets)}")
            given = vars(cls.presets[preset]) | given
        for name, value in given.items():
            if isinstance(value, list):  # as JSON gives a tuple back
                given[name] = tuple(value)
            elif isinstance(value, PurePath):
                given[name] = str(value)
        return super().__call__(**given)


@dataclass(frozen=True)
class Settings(metaclass=StartsFromPreset):
    presets: ClassVar[Mapping[str, Any]] = {}  # the first is the default with --data

    @classmethod
    def of(cls, cfg: Self | str | None, **changes: Any) -> Self:
        """Settings from a config, a preset's name or nothing, as the command line picks them."""
        if isinstance(cfg, cls):
            return replace(cfg, **changes)
        is_real = bool(changes.get("data") or changes.get("text"))
        return replace(cls.from_preset(changes.get("preset", cfg), is_real), **changes)

    @classmethod
    def from_preset(cls, name: str | None, is_real: bool) -> Self:
        """Unnamed, the preset is the first for real data, and otherwise the demo."""
        if not cls.presets:
            return cls()
        usual = next(iter(cls.presets)) if is_real else "demo"
        named: dict[str, Any] = {"preset": name or usual}
        return cls(**named)

    def require(self, positive: str, shares: str = "") -> None:
        """Refuse what can only be a mistake: no number is negative, and shares are below 1."""
        for name, value in vars(self).items():
            if not isinstance(value, int | float):
                continue
            fits = 0 <= value <= MAX_SEED
            if name in positive.split():
                fits = fits and value > 0
            if name in shares.split():
                fits = fits and value < 1
            if not fits:
                raise InputError(f"{flag(name)} cannot be {value}")


def presets_for[S: Settings](
    kind: type[S], presets: Mapping[str, Settings], without: str
) -> dict[str, S]:
    """Another config's presets, for a class that shares most of its settings."""
    shared = {field.name for field in fields(kind)} - {without}
    converted = {}
    for name, preset in presets.items():
        converted[name] = kind(**{key: x for key, x in vars(preset).items() if key in shared})
    return converted


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def shown(value: object) -> str:
    return " ".join(value) if isinstance(value, tuple) else str(value)


def note_departures(cfg: Settings, paper: type, additions: type) -> None:
    """Print the paper's settings that differ, beside the additions that are switched on."""
    changed = []
    for field in fields(paper):
        value = getattr(cfg, field.name)
        if value != field.default:
            changed.append((field.name, shown(value), shown(field.default)))
    added = []
    for field in fields(additions):
        value = getattr(cfg, field.name)
        if value != field.default:
            added.append(f"{field.name} {shown(value)}")
    rows = []
    for change, addition in itertools.zip_longest(changed, added):
        name, here, in_paper = change or ("", "", "")
        rows.append({"setting": name, "here": here, "paper": in_paper, "added": addition})
    note(
        f"Departures from the paper:\n{table(rows)}" if rows else "Departures from the paper: none"
    )
