"""The engine's log, on stderr."""

import logging
import sys

from phaseline.orchestrator.cli.text import printable


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            # Looked up each time, since live progress stands in for stderr while it is on the screen.
            print(printable(self.format(record)), file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)


def log_to_stderr(line_format: str) -> logging.Handler:
    handler = _Handler(logging.WARNING)
    handler.setFormatter(logging.Formatter(line_format, "%Y-%m-%dT%H:%M:%S%z"))
    logger = logging.getLogger("phaseline")
    logger.addHandler(handler)
    logger.propagate = False  # A skills file may set up logging of its own.
    return handler
