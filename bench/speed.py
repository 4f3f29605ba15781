"""Time each feature beside its peer, turn by turn in one run.

python -m bench.speed [--only GROUP...] [--text MULTI30K] [--recipes PATH] [--rdegan-run RUN] [--mnmt-run RUN] ...

The groups are the functions of bench/races.py. Each runs in a process of its own; one that lacks an input is named.
"""

import concurrent.futures
import contextlib
import multiprocessing
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import transformers
import tyro
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import data
import evaluate
from bench.races import GROUPS, ON_GPU, Options, Race


def seconds(call: Callable[[], Any]) -> float:
    """The time of a call. A brief one is repeated for half a second."""
    time.sleep(0.2)  # NumPy's and torch's threads spin for a while after a call, and would slow the other side
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() < start + 0.5:
        call()
        calls += 1
        if ON_GPU:
            torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def watched(call: Callable[[], Any], command: bool = False) -> tuple[float, float]:
    """The seconds of a call, and the peak gigabytes of this process or the command it starts, mapped files aside."""
    sizes, done, me = [0], threading.Event(), psutil.Process()

    def watch() -> None:
        while not done.wait(0.05):
            for process in me.children() if command else [me]:
                with contextlib.suppress(psutil.Error):
                    memory = process.memory_info()
                    sizes.append(memory.rss - getattr(memory, "shared", 0))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        return seconds(call), max(sizes) / 1e9
    finally:
        done.set()
        watcher.join()


def matrix_rate(dtype: torch.dtype) -> float:
    """The machine's limit: the best FLOP/s that any of its libraries reaches on a large matrix product."""
    x = torch.randn(2 * [8192 if ON_GPU else 2048], device=data.DEVICE, dtype=dtype)
    y, calls = x.clone(), [lambda: x @ y.T]
    if dtype == torch.float32 and not ON_GPU:
        calls += [lambda: evaluate.dot_products(x, y), lambda: x.numpy() @ y.numpy().T]
    return 2 * len(x) ** 3 / min(seconds(call) for call in calls * 3)


class Flops(TorchDispatchMode):
    """Counts the work in matrix products and convolutions. torch's own counter cannot follow a gradient penalty."""

    total = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if count := flop_registry.get(op.overloadpacket):
            self.total += count(*args, **kwargs or {}, out_val=result)
        return result


def run_race(race: Race, turns: int, limits: dict[torch.dtype, float]) -> data.Row:
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    first, memory = watched(race.ours, race.job.startswith("command"))
    row: data.Row = {"peak GB": memory} | ({"GPU GB": torch.cuda.max_memory_allocated() / 1e9} if ON_GPU else {})
    times = [(first, seconds(race.theirs))]
    if not race.long:
        times = [(seconds(race.ours), seconds(race.theirs)) for _ in range(turns)]
    ours, ratio = statistics.median(t for t, _ in times), float(np.median([theirs / t for t, theirs in times]))
    row = {"job": race.job, "seconds": ours, "a second": race.units / ours, "peer": race.peer, "ratio": ratio} | row
    if race.bound_by:
        with Flops() as counter:
            race.flops or race.ours()
        row["% of limit"] = round(100 * (race.flops or counter.total) / ours / limits[race.bound_by])
    data.note(f"{race.job}: {ratio:.2f} times {race.peer}")
    return row


def run_group(group: Callable[[Options, Path], Iterator[Race]], options: Options, limits: Any) -> list[data.Row]:
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch:
        return [run_race(race, options.turns, limits) for race in group(options, Path(scratch))]


def main() -> None:
    options, groups = tyro.cli(Options, description=__doc__), {group.__name__: group for group in GROUPS}
    if unknown := set(options.only) - set(groups):
        sys.exit(f"error: no group {', '.join(unknown)}; there are {', '.join(groups)}")
    limits = {dtype: matrix_rate(dtype) for dtype in (data.fast_dtype(), torch.float32)}
    machine = torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} CPU threads"
    print(machine, *(f"{rate / 1e9:.0f} GFLOP/s in {dtype}" for dtype, rate in limits.items()), sep=", ")
    for name in options.only or [name for name in groups if name != "compiling"]:
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows = process.submit(run_group, groups[name], options, limits).result()
        print(data.render({name: rows or "its input is not given"}), flush=True)


if __name__ == "__main__":
    main()
