"""Names that become part of a Kafka topic's."""

import re

_NAME = re.compile(r"[A-Za-z0-9._-]{1,100}")


def name_fault(name: str) -> str | None:
    """Why a name cannot be part of a topic's."""
    return (
        None if _NAME.fullmatch(name) else f'"{name}" may hold only ASCII letters, digits, ".", "_" and "-", up to 100'
    )
