"""Where each variable of a diagram comes from.

In BPMN any task may set any variable, and few diagrams say which. Here a task has one result. So a variable belongs to
the tasks that declare it, else to the nearest tasks before its use, else to the flow's input.
"""

from collections import defaultdict
from typing import Any
from xml.etree.ElementTree import Element

from phaseline.orchestrator.authoring.bpmn.conditions import Formula, literal, member, merged, variable
from phaseline.orchestrator.authoring.bpmn.document import (
    Refusals,
    attribute,
    children,
    embedded,
    extensions,
    kind,
    name_of,
    text_of,
)
from phaseline.orchestrator.authoring.bpmn.graph import Graph, Node, is_agent, is_human, reached

Fields = dict[str, dict[str, Any]]

_FIELD_TYPES = {"long": "integer", "integer": "integer", "double": "number", "boolean": "boolean"}


def data_name(reference: str, elements: dict[str, Element]) -> str:
    """Of a data object, which modellers write in one of three places."""
    if (element := elements.get(reference)) is None:
        return ""
    places = [element, *children(element, "dataState"), elements.get(element.get("dataObjectRef", ""), element)]
    return next(filter(None, map(name_of, places)), "")


def form_fields(element: Element) -> Fields:
    fields: Fields = {}
    for each in [*extensions(element, "formField"), *extensions(element, "formProperty")]:
        schema: dict[str, Any] = {"type": _FIELD_TYPES.get(each.get("type", ""), "string")}
        if title := each.get("label") or name_of(each):
            schema["title"] = title
        if options := [option.get("id") for option in children(each, "value")]:
            schema["enum"] = options
        fields[each.get("id", "")] = schema
    return fields


class Variables:
    def __init__(self, graph: Graph, elements: dict[str, Element], refusals: Refusals, exported: set[str]) -> None:
        """`exported` are the results of the activities that came from a definition."""
        self._graph, self._refusals = graph, refusals
        self.inputs: Fields = {}
        self.written: defaultdict[Node, Fields] = defaultdict(dict)
        self.writers: defaultdict[str, list[Node]] = defaultdict(list)
        self._needed: set[str] = set()
        self._unreadable: dict[str, Node] = {}
        """The fields of forms whose answers are a list, or lie under a resultVariable."""
        self._results = {attribute(node.element, "resultVariable") for node in graph.nodes if node.role == "work"}
        self._results |= exported
        for node in graph.nodes:
            if kind(node.element) == "startEvent":
                self.inputs |= form_fields(node.element)
            elif _can_declare(node):
                for name, schema in form_fields(node.element).items():
                    self._write(node, name, schema)
                for association in children(node.element, "dataOutputAssociation"):
                    if name := data_name(text_of(association, "targetRef"), elements):
                        self._write(node, name, {})
            elif node.role == "work":
                self._unreadable |= dict.fromkeys(form_fields(node.element), node)
        self._declared = {*self.writers, *self.inputs}

    def need(self, formula: Formula, node: Node, *, from_input: bool = False) -> None:
        """Find a source for what is read on reaching a node. Call this for all before any `read`."""
        for name, schema in formula.needs.items():
            if name in self._results:
                continue
            self._needed.add(name)
            if (form := self._unreadable.get(name)) and form is not node:
                self._refusals.add(
                    form.element, f'"{name}" is read elsewhere, but is only a part of this task\'s result'
                )
            is_settled = name in self._declared or from_input

            def supplies(other: Node, name: str = name, is_settled: bool = is_settled) -> bool:
                return other in self.writers[name] if is_settled else _can_write(other)

            earlier = reached(_sources(node), lambda each: [] if supplies(each) else _sources(each))
            for writer in dict.fromkeys([*self.writers[name], *filter(supplies, earlier)]):
                self._write(writer, name, schema)
            if self._graph.start in earlier or not all(is_human(each.element) for each in self.writers[name]):
                self.inputs[name] = merged(self.inputs.get(name, {}), schema)

    def is_known(self, name: str) -> bool:
        return name in self._declared or name in self._results or bool(self.writers[name])

    def read(self, name: str) -> str:
        if not (writers := self.writers[name]):
            return variable(name)
        result = variable(self.output_key(writers[0]))
        if not is_human(writers[0].element):
            given = f"type({result}) == type({{}}) && {literal(name)} in {result}"
            return f"({given} ? {result}{member(name)} : {variable(name)})"
        answer = f"{result}.value{member(name)}"
        return f"({result} != null ? {answer} : {variable(name)})" if name in self.inputs else answer

    def output_key(self, node: Node) -> str:
        """Tasks that set the same variable share a key, so that the latest result wins."""
        shared = [name for name in self.written[node] if name in self._needed and len(self.writers[name]) > 1]
        if not shared:
            hides_an_input = node.id in self.inputs and node.timer is None
            return attribute(node.element, "resultVariable") or (f"{node.id}_result" if hides_an_input else node.id)
        for other in {other: None for name in shared for other in self.writers[name]}:
            differ = (self.written[other].keys() ^ self.written[node].keys()) & self._needed
            if differ or is_human(other.element) != is_human(node.element) or node.timer is not None:
                reason = f'it and "{other.id}" both set "{shared[0]}", so they must be alike in kind and in variables'
                self._refusals.add(node.element, reason)
        return f"{min(shared)}_result"

    def form(self, node: Node) -> dict[str, Any] | None:
        fields = {name: {"type": "string"} | schema for name, schema in self.written[node].items()}
        fields = fields or form_fields(node.element)
        return _object(fields, [name for name in fields if name in self._needed])

    def input_schema(self) -> dict[str, Any] | None:
        return _object(self.inputs, [name for name in self.inputs if name in self._needed and not self.writers[name]])

    def _write(self, node: Node, name: str, schema: dict[str, Any]) -> None:
        if name not in self.written[node]:
            self.writers[name].append(node)
        self.written[node][name] = merged(self.written[node].get(name, {}), schema)


def _can_write(node: Node) -> bool:
    """An agent gives only what it declares, or it would make up what the flow's input says."""
    return _can_declare(node) and not is_agent(node.element)


def _can_declare(node: Node) -> bool:
    element = node.element
    return (
        node.role == "work"
        and embedded(element, "activity") is None
        and not attribute(element, "resultVariable")
        and not children(element, "multiInstanceLoopCharacteristics", "timerEventDefinition")
        and (kind(element) != "subProcess" or bool(children(element, "sequenceFlow")))
    )


def _sources(node: Node) -> list[Node]:
    return [edge.source for edge in node.incoming]


def _object(fields: Fields, required: list[str]) -> dict[str, Any] | None:
    return {"type": "object", "properties": fields} | ({"required": required} if required else {}) if fields else None
