"""The command line: a function's parameters are its flags, and a mistake ends in one line."""

import argparse
import atexit
import dataclasses
import gc
import io
import json
import os
import signal
import sys
import typing
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import tyro

from .console import RANK, InputError, Row, first_line, harmless, note, render
from .settings import Settings

Command = Callable[..., Row | Iterable[str]]
DataFlag = Annotated[Path, tyro.conf.arg(name="data")]  # a parameter `data` would hide data.py
OptionalDataFlag = Annotated[Path | None, tyro.conf.arg(name="data")]
OPTIONS = (tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone)
OUT_OF_MEMORY = ("out of memory", "allocate memory", "bad_alloc", "can't start new thread")


def run(doc: str | None, *commands: Command) -> None:
    """Run the command named on the command line, or else `train`."""
    gc.set_threshold(200_000)  # importing transformers otherwise spends a second on garbage
    atexit.register(leave_garbage)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    args = [arg for arg in sys.argv[1:] if arg != "--json"]
    try:
        if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:  # as the scripts set it to start
            signal.signal(signal.SIGINT, signal.default_int_handler)
        with process_group():
            result = call(doc or "", {command.__name__: command for command in commands}, args)
            if RANK == 0:
                show(result, as_json="--json" in sys.argv)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (InputError, OSError) as error:
        sys.exit(f"error: {harmless(error)}")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(x in str(error) for x in OUT_OF_MEMORY):
            raise
        sys.exit(f"error: out of memory; try a smaller batch or input ({first_line(error)})")
    except KeyboardInterrupt:
        note("Interrupted. The same command resumes.")
        sys.exit(130)


def leave_garbage() -> None:
    """Saves half a second at exit. Triton would print two dozen lines about what was left."""
    if "triton" not in sys.modules:
        gc.freeze()


def process_group() -> typing.ContextManager[None]:
    if "RANK" not in os.environ:
        return nullcontext()
    from . import devices

    return devices.process_group()


def call(doc: str, commands: Mapping[str, Command], args: list[str]) -> Row | Iterable[str]:
    if args and args[0] in commands:
        verb = args.pop(0)
    elif "train" in commands and (not args or args[0].startswith("-")):
        verb = "train"
    else:
        asked = "-h" in args or "--help" in args
        print(doc, file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
    command = commands[verb]
    about = doc if verb == "train" else command.__doc__
    about = f"{about}\n\nAdd --json to get the result as JSON.".replace("\npython", "\n\npython")
    if "cfg" not in command.__annotations__:
        return tyro.cli(command, args=args, description=about, config=OPTIONS)
    kind, *_ = typing.get_args(command.__annotations__["cfg"])  # `Config | str | None`
    return command(parse_settings(kind, args, about))


def parse_settings(kind: type[Settings], args: list[str], about: str) -> Settings:
    """Flags change a preset's values. Each class that a config is made of is a group in --help."""
    peek = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    peek.add_argument("--preset", choices=list(kind.presets))
    peek.add_argument("--data", default="")
    peek.add_argument("--text", default="")
    given, _ = peek.parse_known_args(args)
    preset = kind.from_preset(given.preset, is_real=bool(given.data or given.text))
    groups: list[Any] = []
    for group in [base for base in kind.__bases__ if base is not Settings] or [kind]:
        values = {field.name: getattr(preset, field.name) for field in dataclasses.fields(group)}
        groups.append((group.__name__.lower(), group, dataclasses.field(default=group(**values))))
    grouped = dataclasses.make_dataclass("Flags", groups)
    parsed: object = tyro.cli(grouped, args=args, description=about, config=OPTIONS)
    chosen: Row = {}
    for part in vars(parsed).values():
        chosen |= vars(part)
    return kind(**chosen)


def show(result: Row | Iterable[str], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result if isinstance(result, dict) else list(result)), flush=True)
    elif isinstance(result, dict):
        print(render(result), flush=True)
    else:
        for line in result:
            print(line, flush=True)
