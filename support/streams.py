"""Batches of lines as they arrive, so that a pipe or a keyboard gets its answers at once."""

import queue
import threading
from collections.abc import Iterable, Iterator


def ready_batches(lines: Iterable[str], most: int) -> Iterator[list[str]]:
    """Waits for one line, then takes those that follow without delay."""
    waiting: queue.Queue[str | Exception] = queue.Queue(2 * most)

    def read() -> None:
        try:
            for line in lines:
                waiting.put(line)
            waiting.put(EOFError())
        except Exception as error:  # raised again below, in the thread that can report it
            waiting.put(error)

    threading.Thread(target=read, daemon=True).start()
    batch: list[str] = []
    while True:
        try:
            item = waiting.get(timeout=0.02 if batch else None)
        except queue.Empty:
            item = None
        if isinstance(item, str):
            batch.append(item)
        if batch and (len(batch) == most or not isinstance(item, str)):
            yield batch
            batch = []
        if isinstance(item, EOFError):
            return
        if isinstance(item, Exception):
            raise item
