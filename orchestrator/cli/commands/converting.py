"""`phaseline import` and `phaseline export`."""

from collections.abc import Callable

COMMANDS: list[Callable[..., None]] = []
