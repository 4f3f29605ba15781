"""The run folder: it serves one job, resumes under the same command, and is never overwritten."""

import ast
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path

import filelock

from . import files, migrations
from .console import RANK, WORLD, InputError, Row, listed, note
from .settings import Settings, shown

FORMAT = 2
PLACES = ("out", "data", "images", "init_from")  # may be spelled another way on another day
BOOKKEEPING = ("format", "code", "preset values", "contents")
START_AGAIN = "choose another --out, or delete the folder to start again"


def check_format(record: Row, folder: Path) -> Row:
    if record.get("format", 0) > FORMAT:
        raise InputError(
            f"{folder} has format version {record['format']}, "
            f"and this release reads up to {FORMAT}; upgrade it"
        )
    return record


def read_record(file: Path) -> Row:
    """A run's config.json, or an image folder's settings.json, in today's format."""
    record = check_format(files.read_json(file, START_AGAIN), file.parent)
    return migrations.folder_record(record)


def known_settings[S: Settings](kind: type[S], values: Row, folder: Path | str) -> S:
    """A stored config. A setting that is newer than the run takes its class's default."""
    defaults = {field.name: field.default for field in fields(kind)}
    if unknown := [name for name in values if name not in defaults]:
        raise InputError(f"{folder} has settings that this code lacks: {listed(unknown)}")
    return kind(**(defaults | values))


def stored_settings[S: Settings](record: Row, cfg: S, folder: Path) -> S:
    values = {name: value for name, value in record.items() if name not in BOOKKEEPING}
    if values.get("preset", "") != getattr(cfg, "preset", ""):
        was = values.get("preset")
        raise InputError(f"{folder} was made with other settings (preset was {was}); {START_AGAIN}")
    return known_settings(type(cfg), values, folder)


def has_progress(folder: Path) -> bool:
    """Is there anything to lose? A start that failed leaves only its settings."""
    if not folder.is_dir():
        return False
    names = [path.name for path in folder.iterdir() if not path.name.startswith(".")]
    if names in (["config.json"], ["settings.json"]):
        return not (folder / ".lock").exists()  # without our lock, the file is someone else's
    return bool(names)


def preset_values(cfg: Settings) -> Row:
    preset = cfg.presets.get(getattr(cfg, "preset", ""), type(cfg)())
    return dict(vars(preset))


def as_started[S: Settings](cfg: S, folder: Path, file: str = "config.json", free: str = "") -> S:
    """The settings to carry on with. Where a preset has changed since, the run keeps its own."""
    if not (has_progress(folder) and (folder / file).exists()):
        return cfg
    record = read_record(folder / file)
    stored = stored_settings(record, cfg, folder)
    today = preset_values(cfg)
    then = record["preset values"]
    if record["format"] == 1:  # its migration lists only the values that have changed
        then = today | then
    kept = {}
    for name, value in vars(stored).items():
        was_given = name in then and json.dumps(value) != json.dumps(then[name])
        is_given = getattr(cfg, name) != today[name]
        if value != getattr(cfg, name) and not (was_given or is_given or name in (*PLACES, free)):
            kept[name] = value
    if kept:
        values = ", ".join(f"{name} {shown(value)}" for name, value in kept.items())
        note(f"{folder} keeps the defaults that it was started with: {values}")
    return replace(cfg, **kept)


def code_digest(script: str) -> str:
    """Changes with a model file's code, but not with its comments or layout."""
    return files.digest(ast.unparse(ast.parse(Path(script).read_text(encoding="utf-8"))))


def differences(record: Row, cfg: Settings, contents: Row, folder: Path, free: str) -> list[str]:
    changes = []
    for name, was in vars(stored_settings(record, cfg, folder)).items():
        now = getattr(cfg, name)
        if was != now and name not in (*PLACES, free):
            changes.append(f"{name} was {was}, now {now}")
    for name, was in record["contents"].items():
        if was != contents.get(name):
            changes.append(f"{name} changed")
    return changes


@contextmanager
def claim(
    folder: Path,
    cfg: Settings,
    contents: Row,
    script: str,
    file: str = "config.json",
    free: str = "",
) -> Iterator[None]:
    """Hold `folder` for one job: it is new, or was started with the same settings and contents.

    `contents` holds digests of the inputs, and `free` names a setting that may change.
    """
    lock = filelock.FileLock(folder / ".lock", timeout=0)
    try:
        if RANK == 0:
            is_new = not has_progress(folder)
            if not (is_new or (folder / file).exists()):
                raise InputError(f"{folder} already holds other files; choose a new or empty --out")
            if not is_new:
                check_same_job(folder, read_record(folder / file), cfg, contents, script, free)
            folder.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise InputError(f"{folder} is in use by another process") from None
            if is_new:
                record = {"format": FORMAT, **vars(cfg), "contents": contents}
                record |= {"code": code_digest(script), "preset values": preset_values(cfg)}
                files.write_json(folder / file, record)
        wait_for_others()
        yield
    finally:
        lock.release()


def check_same_job(
    folder: Path, record: Row, cfg: Settings, contents: Row, script: str, free: str
) -> None:
    if changes := differences(record, cfg, contents, folder, free):
        raise InputError(
            f"{folder} was made with other settings ({'; '.join(changes)}); choose another --out"
        )
    if record["code"] != code_digest(script):
        note(
            f"{Path(script).name} has changed since {folder} was started. "
            f"For a fresh run with today's code, {START_AGAIN}"
        )


def wait_for_others() -> None:
    if WORLD > 1:
        from . import devices

        devices.barrier()


def read_results(folder: Path) -> Row | None:
    path = folder / "results.json"
    return files.read_json(path, "delete it and run the command again") if path.exists() else None


def earlier_results(folder: Path, needs: Iterable[Path]) -> Row | None:
    """A finished run's results, if it still has the files that it `needs`."""
    results = read_results(folder)
    if results is None:
        return None
    if gone := [path for path in needs if not path.exists()]:
        raise InputError(f"{folder} was finished, but {gone[0]} is gone; {START_AGAIN}")
    note(f"Nothing to do: {folder} is finished. Its stored results are printed again")
    return results


def finish(folder: Path, results: Row) -> Row:
    files.write_json(folder / "results.json", results)
    (folder / "checkpoint.pt").unlink(missing_ok=True)
    note(f"Saved in {folder}")
    return results


# What a run was trained on


def save_seen(folder: Path, examples: dict[str, Sequence[str]], parent: Path | None) -> None:
    """Record the examples' digests, with those of the run that this one started from."""
    seen = set(itertools.chain.from_iterable(examples.values()))
    if parent:
        seen |= read_seen(parent) or set()
    files.write_lines(folder / "trained-on.txt", sorted(seen))


def read_seen(folder: Path) -> set[str] | None:
    """Digests of a run's training examples, or None if it did not record them."""
    path = folder / "trained-on.txt"
    return set(files.read_lines(path)) if path.exists() else None


def overlap(seen: set[str] | None, examples: dict[str, Sequence[str]], split: str) -> int | str:
    """Count, and name, the examples with a digest that training has seen."""
    if seen is None:
        return "not recorded"
    names = [name for name, digests in examples.items() if not seen.isdisjoint(digests)]
    if names:
        note(f"{len(names)} of {len(examples)} in {split} were trained on: {listed(names)}")
    return len(names)


def group_by_system(folders: Sequence[Path]) -> dict[str, list[Path]]:
    """Runs are one system if only their seeds differ: not settings, data or code."""
    systems: dict[str, list[Path]] = {}
    seeds: dict[tuple[str, str], set[int]] = {}  # (digest of the job, name of the system)
    for folder in dict.fromkeys(folders):
        if not (folder / "config.json").exists():
            raise InputError(f"{folder} is not a run: it has no config.json")
        record = read_record(folder / "config.json")
        job = {name: record[name] for name in record if name not in (*PLACES, "seed")}
        digest = files.digest(sorted(job.items()))
        seed = record.get("seed", 0)
        fitting = [key for key in seeds if key[0] == digest and seed not in seeds[key]]
        key = fitting[0] if fitting else (digest, str(folder))
        seeds.setdefault(key, set()).add(seed)
        systems.setdefault(key[1], []).append(folder)
    return systems
