"""A program that was written against a release keeps working. `python -m released.surface` writes the snapshot."""

from pathlib import Path

import pytest
import typer.main
from released.surface.current import command_facts, current_surface
from released.surface.facts import as_text, breaches
from released.surface.python import python_facts
from released.surface.schemas import document_facts

from phaseline import Flow

RELEASED = Path(__file__).with_name("surface") / "released.txt"


def test_the_released_surface_still_holds():
    assert breaches(RELEASED.read_text(), current_surface()) == []


@pytest.mark.parametrize(
    ("released", "current", "found"),
    [
        ("f > a\nf > b", "f > a", ["gone: f > b"]),
        ("f > a", "f > a [required]", ["newly required: f > a [required]"]),
        ("f > a", "f > a\nf > b [required]", ["newly required: f > b [required]"]),
        ("f > a [required]", "f > a\nf > b", []),
        ("f > a", "f > a\ng > a [required]", []),
    ],
)
def test_only_what_is_gone_or_newly_required_is_a_breach(released, current, found):
    assert breaches(released, current) == found


def test_a_parameter_that_moves_or_is_newly_required_is_a_breach(monkeypatch):
    async def read(self, encoding, path: str, *, at=None): ...

    read.__module__ = Flow.__module__
    released = as_text(python_facts())
    monkeypatch.setattr(Flow, "read", read)
    assert breaches(released, as_text(python_facts())) == [
        "gone: python > Flow > read > (path) > at position 0",
        "newly required: python > Flow > read > (encoding) [required]",
    ]


def test_a_flag_that_is_newly_required_is_a_breach():
    def surface(default):
        app = typer.Typer(add_completion=False)

        @app.command()
        def run(out: Path = typer.Option(default)): ...  # noqa: B008

        return as_text(command_facts(("run",), typer.main.get_command(app)))

    assert breaches(surface(None), surface(...)) == ["newly required: run > --out [required]"]


def test_a_field_may_become_optional_in_a_request_and_certain_in_a_response():
    def surface(required, is_sent):
        return as_text(document_facts((), "Body", {"properties": {"id": {}}, "required": required}, is_sent=is_sent))

    assert breaches(surface(["id"], True), surface([], True)) == []
    assert breaches(surface([], True), surface(["id"], True)) == ["newly required: Body > .id [required]"]
    assert breaches(surface([], False), surface(["id"], False)) == []
    assert breaches(surface(["id"], False), surface([], False)) == ["gone: Body > .id > always there"]
