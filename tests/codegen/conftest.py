from pathlib import Path

import pytest

from phaseline.definitions import codegen
from phaseline.definitions.codegen import generate
from phaseline.definitions.codegen.design import design_aggregates
from phaseline.definitions.codegen.entities import name_entities
from phaseline.definitions.codegen.reading import read_schema


@pytest.fixture
def sample():
    return Path(codegen.__file__).with_name("sample.sql").read_text(encoding="utf-8")


@pytest.fixture
def chinook():
    path = Path(__file__).parents[3] / "shared/inputs/schemas/chinook.sql"
    if not path.exists():
        pytest.skip("../shared/inputs/schemas/chinook.sql is absent")
    return path.read_text(encoding="utf-8")


@pytest.fixture
def build():
    """Turn SQL into a blueprint and the project's files, without the engine."""

    def build(sql, feedback=()):
        schema = read_schema({"schema.sql": sql.encode()})
        blueprint = name_entities(schema, design_aggregates(schema, schema.tables, feedback))
        files = {
            "schema.sql": schema.script,
            "entities.py": generate.entities_module(blueprint),
            "repositories.py": generate.repositories_module(blueprint),
            "api.py": generate.api_module(blueprint),
            "README.md": generate.readme(blueprint),
        }
        return blueprint, {name: text.encode() for name, text in files.items()}

    return build
