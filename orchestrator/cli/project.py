"""Definitions, skills and tool sets on disk."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from phaseline.bridge.limits import Limits
from phaseline.bridge.values import Json
from phaseline.executors.agent.kit import Kit
from phaseline.executors.agent.settings import KEYS as AGENT_KEYS
from phaseline.executors.registry import BadSkills, load
from phaseline.executors.skill import Skill
from phaseline.orchestrator.cli.exits import WrongUsage
from phaseline.orchestrator.cli.settings import Settings, is_module_name
from phaseline.orchestrator.client.sources import DefinitionFile, read_definition, tool_set_in
from phaseline.orchestrator.core.definition.compile import Compiled, compile_definition
from phaseline.orchestrator.core.errors import Invalid, Unreadable

_ENDINGS = (".json", ".yaml", ".yml")


def open_definition(path: Path) -> DefinitionFile:
    try:
        return read_definition(path)
    except Unreadable as error:
        raise WrongUsage(str(error)) from None


def compile_file(file: DefinitionFile, limits: Limits) -> Compiled:
    return compile_definition(file.data, name=str(file.path), default_id=file.default_id, limits=limits)


def definitions_in(folder: Path) -> list[DefinitionFile]:
    """The folder's own JSON and YAML files, other than schemas, and each sub-folder's `definition`."""
    if not folder.is_dir():
        raise WrongUsage(f"there is no folder of definitions {folder}")
    visible = (each for each in sorted(folder.iterdir()) if not each.name.startswith("."))
    return [open_definition(each) for each in visible if _holds_definition(each)]


def _holds_definition(path: Path) -> bool:
    if path.is_dir():
        return any(each.stem.lower() == "definition" and each.suffix.lower() in _ENDINGS for each in path.iterdir())
    return path.suffix.lower() in _ENDINGS and not path.stem.lower().endswith(".schema")


def check_together(files: Iterable[DefinitionFile], limits: Limits) -> None:
    """Refuse them all if one has a fault or two share an id, which would make a new version at every start."""
    refusals: list[str] = []
    paths: dict[str, Path] = {}
    for file in files:
        try:
            definition_id = compile_file(file, limits).plan.id
        except Invalid as error:
            refusals.append(str(error))
            continue
        if paths.setdefault(definition_id, file.path) != file.path:
            refusals.append(f'{paths[definition_id]} and {file.path} both define "{definition_id}"')
    if refusals:
        raise Invalid("\n".join(refusals))


@dataclass(frozen=True)
class Equipment:
    """What a process runs flows with."""

    skills: Mapping[str, Skill]
    kit: Kit
    tool_sets: Sequence[Json] = ()
    """Declarative ones, to be stored."""


def equipment_for(files: Sequence[DefinitionFile], settings: Settings) -> Equipment:
    """What the settings name, and the `skills.py` and `toolsets/` beside each definition."""
    for source in settings.skills:
        if not is_module_name(source) and not Path(source).is_file():
            raise WrongUsage(f"there is no skills file {source}")
    beside = [path for file in files if (path := file.path.with_name("skills.py")).is_file()]
    try:
        loaded = load([*beside, *settings.skills])
    except BadSkills as error:
        raise Invalid(str(error).rstrip()) from None
    try:
        kit = Kit(loaded.tool_classes, {key: getattr(settings, key) for key in AGENT_KEYS})
    except ValueError as error:
        raise WrongUsage(str(error)) from None
    folders = [path for file in files if (path := file.path.with_name("toolsets")).is_dir()]
    return Equipment(loaded.skills, kit, tool_sets_in([*folders, *settings.toolset_files], settings.engine_limits))


def tool_sets_in(places: Iterable[Path], limits: Limits) -> list[Json]:
    """From files, and from the JSON and YAML files of folders."""
    paths: dict[Path, Path] = {}
    for place in places:
        if not place.exists():
            raise WrongUsage(f"there is no tool set file or folder {place}")
        inside = (each for each in sorted(place.glob("[!.]*")) if each.suffix.lower() in _ENDINGS)
        paths |= {each.resolve(): each for each in (inside if place.is_dir() else [place])}
    documents, homes = [tool_set_in(path, limits) for path in paths.values()], dict[str, Path]()
    for path, document in zip(paths.values(), documents, strict=True):
        if (other := homes.setdefault(document["toolSetName"], path)) != path:
            raise Invalid(f'{other} and {path} both define the tool set "{document["toolSetName"]}"')
    return documents
