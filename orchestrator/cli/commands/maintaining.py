"""`phaseline backup`, `verify` and `gc`."""

from collections.abc import Callable

COMMANDS: list[Callable[..., None]] = []
