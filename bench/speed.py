"""Time each job beside its peer, turn by turn in one run.

python -m bench.speed [--only GROUP...] [--text MULTI30K] [--recipes FILE] [--mnmt-run RUN]
                      [--diffusion FOLDER]

The groups are the functions of bench/races.py. One that lacks its input is named.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
import tyro

from bench.races import GROUPS, Job, Options, Race
from support import devices
from support.console import Row, render


def seconds(job: Job) -> float:
    """The time of one call. A brief one is repeated for half a second."""
    time.sleep(0.2)  # NumPy's and torch's threads spin for a while, and would slow the other side
    start = time.perf_counter()
    calls = 0
    while calls == 0 or time.perf_counter() < start + 0.5:
        job()
        calls += 1
        if devices.ON_GPU:
            torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def run_race(race: Race, turns: int) -> Row:
    race.ours()
    race.theirs()
    times = []
    ratios = []
    for _ in range(turns):
        times.append(seconds(race.ours))
        ratios.append(seconds(race.theirs) / times[-1])
    row: Row = {"job": race.job, "our seconds": statistics.median(times), "peer": race.peer}
    return row | {"the peer's time over ours": statistics.median(ratios)}


def main() -> None:
    options = tyro.cli(Options, description=__doc__)
    if unknown := set(options.only) - set(GROUPS):
        sys.exit(f"error: no group {', '.join(unknown)}; there are {', '.join(GROUPS)}")
    transformers.logging.set_verbosity_error()
    print(f"{devices.DEVICE}, {torch.get_num_threads()} threads, {devices.fast_dtype()}")
    for name in options.only or GROUPS:
        with tempfile.TemporaryDirectory() as scratch:
            rows = [run_race(race, options.turns) for race in GROUPS[name](options, Path(scratch))]
        print(render({name: rows or "its input is not given"}), flush=True)


if __name__ == "__main__":
    main()
