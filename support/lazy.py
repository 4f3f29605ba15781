"""Imports that wait, so that a brief command does not spend its time on what it never uses."""

import importlib
from typing import Any


class Module:
    """Stands for a module, which is imported when one of its names is first asked for."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self.__name, __package__), attribute)
