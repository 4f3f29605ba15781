"""The installed commands: `crossmodal-rdegan` is `python -m crossmodal.rdegan`, and so on."""

import runpy
import sys
from pathlib import Path


def main() -> None:
    script = Path(sys.argv[0]).stem.removeprefix("crossmodal-").replace("-", "_")
    runpy.run_module(f"crossmodal.{script}", run_name="__main__", alter_sys=True)
