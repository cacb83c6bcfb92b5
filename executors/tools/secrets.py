"""Which settings are secrets, and keeping them out of whatever is stored, logged or shown to a model."""

import base64
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import quote, quote_plus

from phaseline.bridge.values import Json

HIDDEN = "[secret]"
SHORT_CHARS = 8
"""A secret of fewer may well occur in other words by chance."""

_SECRET_NAME = re.compile(r"token|secret|passw|pwd|credential|auth(?!or$)|cookie|signature|webhook|dsn|key$", re.I)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/\s]+)@")
_WORD_START = r"(?:(?<![A-Za-z0-9])|(?<=%[0-9A-Fa-f]{2})|(?<=\\[nrt]))"


class Secret(str):
    """A setting that was read from the environment."""

    __slots__ = ()


def sounds_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def secrets_in(value: object, name: str = "") -> Iterator[str]:
    """Those that came from the environment or have a secret's name, and the passwords in URLs."""
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from secrets_in(each, name if sounds_secret(name) else str(key))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from secrets_in(each, name)
    elif isinstance(value, str):
        yield from _URL_PASSWORD.findall(value)
        if isinstance(value, Secret) or sounds_secret(name):
            yield value
            yield re.sub(r"^(bearer|basic|token) +", "", value, flags=re.I)


class Redactor:
    """Also knows the forms in which a server is likely to echo a secret."""

    def __init__(self, secrets: Iterable[str]) -> None:
        patterns = {
            form: re.escape(form) if len(secret) >= SHORT_CHARS else f"{_WORD_START}{re.escape(form)}(?![A-Za-z0-9])"
            for secret in sorted(filter(None, secrets), key=len)
            for form in _forms(secret)
        }
        self._forms = sorted(patterns, key=len, reverse=True)
        self._pattern = re.compile("|".join(patterns[form] for form in self._forms) or "(?!)")

    def finds(self, text: str) -> bool:
        """Within a word too, since here a false alarm spoils no data."""
        return any(form in text for form in self._forms)

    def __call__(self, value: Json) -> Json:
        if isinstance(value, str):
            return self._pattern.sub(HIDDEN, value)
        if isinstance(value, dict):
            return {self(key): self(each) for key, each in value.items()}
        return [self(each) for each in value] if isinstance(value, list) else value


def _forms(secret: str) -> Iterator[str]:
    escaped = json.dumps(secret)[1:-1]
    yield from (secret, quote(secret), quote(secret, safe=""), quote_plus(secret), escaped, escaped.replace("/", "\\/"))
    yield from (repr(secret)[1:-1], base64.b64encode(secret.encode()).decode())
