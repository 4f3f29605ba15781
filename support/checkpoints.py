"""Weights on disk: the checkpoint of a run in progress, and the files of a finished one."""

import json
import math
import pickle
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, SupportsFloat

import safetensors.torch
import torch
from torch import Tensor, nn
from tqdm import tqdm

from . import devices, figures, files, migrations, runs
from .console import RANK, InputError, Row, first_line, note

Weights = dict[str, Tensor]


class Checkpoint:
    """Keeps a model and its optimisers safe between epochs. Made again, it puts them back."""

    def __init__(
        self,
        folder: Path,
        seed: int,
        model: nn.Module,
        optimisers: Mapping[str, torch.optim.Optimizer],
    ) -> None:
        self.folder = folder
        self.seed = seed
        self.model = model
        self.optimisers = optimisers
        self.history: list[Row] = []  # a row for each finished epoch
        self.extra: dict[str, Any] = {}  # other tensors to keep, such as the best weights so far
        self.epochs_left = 0
        self.started = time.perf_counter()
        self.saving = Occasionally()
        self.plotting = Occasionally()
        if (folder / "checkpoint.pt").exists():
            self.restore(folder / "checkpoint.pt")
        devices.barrier()

    def restore(self, path: Path) -> None:
        try:
            saved = torch.load(path, devices.DEVICE, weights_only=True)
        except pickle.UnpicklingError, RuntimeError, EOFError, OSError, ValueError, LookupError:
            raise InputError(f"{path}: damaged; delete it to start this run again") from None
        saved = migrations.checkpoint(runs.check_format(saved, self.folder))
        load_weights(self.model, saved["model"], self.folder)
        for name, optimiser in self.optimisers.items():
            optimiser.load_state_dict(saved[name])
        self.history = saved["history"]
        self.extra = saved["extra"]
        note(f"Resuming {self.folder} after {len(self.history)} epochs")

    def epochs(self, stage: str, count: int) -> Iterator[tuple[int, torch.Generator]]:
        """The epochs still to run, each seeded afresh, with a generator for shuffling.

        All processes share that generator, so they agree on the batches.
        """
        done = sum(row["stage"] == stage for row in self.history)
        for epoch in range(done, count):
            self.started = time.perf_counter()
            self.epochs_left = count - epoch - 1
            torch.manual_seed(seed_from(self.seed, stage, epoch, RANK))
            yield epoch, torch.Generator().manual_seed(seed_from(self.seed, stage, epoch))

    def log(self, stage: str, epoch: int, values: Mapping[str, SupportsFloat]) -> None:
        """End an epoch."""
        row = {name: float(value) for name, value in values.items()}
        sums = torch.stack([weight.detach().sum() for weight in self.model.parameters()])
        if not (all(map(math.isfinite, row.values())) and sums.isfinite().all()):
            raise InputError(
                f"{stage}, epoch {epoch + 1}: the loss is not finite; the last checkpoint is kept"
            )
        row["seconds"] = time.perf_counter() - self.started
        self.history.append({"stage": stage, "epoch": epoch + 1, **row})
        shown = ", ".join(f"{name} {value:.4g}" for name, value in row.items())
        left = tqdm.format_interval(self.epochs_left * row["seconds"])
        note(f"{stage}, epoch {epoch + 1}: {shown} (at most {left} left)")
        if RANK == 0:
            self.saving.do(self.save)
            files.write_lines(self.folder / "metrics.jsonl", map(json.dumps, self.history))
            self.plotting.do(self.plot, not_before=5)

    def plot(self) -> None:
        figures.curves(self.history, self.folder / "curves.png")

    def save(self) -> None:
        state = {name: optimiser.state_dict() for name, optimiser in self.optimisers.items()}
        state |= {"model": self.model.state_dict(), "extra": self.extra}
        with files.writing(self.folder / "checkpoint.pt") as partial:
            try:
                torch.save({"format": runs.FORMAT, "history": self.history, **state}, partial)
            except RuntimeError:
                raise InputError(
                    f"cannot write {partial}; is the disk full? The last checkpoint is kept"
                ) from None


class Occasionally:
    """Does a chore whenever asked, unless that would take over a twentieth of the time."""

    def __init__(self) -> None:
        self.created = time.perf_counter()
        self.due = self.created

    def do(self, chore: Callable[[], None], not_before: float = 0) -> None:
        start = time.perf_counter()
        if start >= max(self.due, self.created + not_before):
            chore()
            self.due = start + 20 * (time.perf_counter() - start)


def seed_from(*parts: object) -> int:
    return int(files.digest(*parts)[:15], 16)


def snapshot(model: nn.Module) -> Weights:
    return {name: value.detach().clone() for name, value in model.state_dict().items()}


def load_weights(model: nn.Module, weights: Weights, folder: Path | str) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        reason = " ".join(str(error).split("\n")[1:2]).strip()[:200]
        raise InputError(f"{folder}: its weights do not fit today's networks ({reason})") from None


def copy_if_alike(source: nn.Module | None, target: nn.Module) -> bool:
    """Copy a network's weights into another, if their names and shapes all match."""

    def shapes(network: nn.Module) -> dict[str, torch.Size]:
        return {name: tensor.shape for name, tensor in network.state_dict().items()}

    if source is None or shapes(source) != shapes(target):
        return False
    target.load_state_dict(source.state_dict())
    return True


def save_tensors(path: Path, tensors: Weights, kind: str, **record: object) -> None:
    """Tensors and all that is needed to use them, in one file."""
    metadata = {"crossmodal": json.dumps({"format": runs.FORMAT, "kind": kind, **record})}
    on_cpu = {name: tensor.contiguous().cpu() for name, tensor in tensors.items()}
    with files.writing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors would leave it readable by its owner alone
        try:
            safetensors.torch.save_file(on_cpu, partial, metadata)
        except safetensors.SafetensorError as error:
            raise InputError(f"cannot write {path} ({first_line(error)})") from None
        partial.chmod(mode)


def load_tensors(path: Path, kind: str) -> tuple[Weights, Row]:
    if not path.exists():
        raise InputError(f"{path.parent} is not a finished run: it has no {path.name}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            record = json.loads((file.metadata() or {})["crossmodal"])
            runs.check_format(record, path.parent)
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"{path}: damaged, or not written by crossmodal ({error})") from None
    if record["kind"] != kind:
        raise InputError(f"{path.parent} is a run of {record['kind']}, not of {kind}")
    return migrations.saved_tensors(tensors, record)
