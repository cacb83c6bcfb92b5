"""`phaseline tools`: the tool sets of a server."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from phaseline.orchestrator.cli.arguments import parse_json
from phaseline.orchestrator.cli.commands.flags import AsJson, Url
from phaseline.orchestrator.cli.exits import Exit, WrongUsage
from phaseline.orchestrator.cli.text import one_line, print_json

if TYPE_CHECKING:
    from phaseline.orchestrator.client.http import Client
    from phaseline.orchestrator.core.resources import ToolSetInfo

app = typer.Typer(no_args_is_help=True, help="List, store and try the tool sets of agents.")


@app.command("list")
def list_(url: Url = None, as_json: AsJson = False) -> None:
    """List the tool sets, with their tools."""
    from phaseline.orchestrator.cli.remote import on_server

    async def collect(client: "Client") -> "list[ToolSetInfo]":
        return [each async for each in client.toolsets()]

    _show(on_server(url, collect), as_json=as_json)


@app.command()
def put(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Declarative tool sets, or folders of them.")],
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Store declarative tool sets. Changed content makes a new version."""
    from phaseline.bridge.limits import Limits
    from phaseline.orchestrator.cli.equipment import tool_sets_in
    from phaseline.orchestrator.cli.remote import on_server

    if not (documents := tool_sets_in(paths, Limits())):
        raise WrongUsage(f"there is no JSON or YAML file in {paths[0]}")

    async def put_each(client: "Client") -> "list[ToolSetInfo]":
        return [await client.put_toolset(each) for each in documents]

    _show(on_server(url, put_each), as_json=as_json)


@app.command()
def test(
    toolset: Annotated[str, Argument(metavar="TOOLSET")],
    tool: Annotated[str, Argument(metavar="TOOL")],
    arguments: Annotated[str, Option("--args", metavar="JSON", help="The arguments: an object, or @file.")] = "{}",
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Really call a declarative tool, and print what a model would be told."""
    from phaseline.orchestrator.cli.remote import on_server, print_resource
    from phaseline.orchestrator.core.errors import Invalid

    given = parse_json(arguments, "--args")
    outcome = on_server(url, lambda client: client.test_tool(toolset, tool, given))
    if as_json:
        print_resource(outcome)
        raise typer.Exit(Exit.FAILED if outcome.error else 0)
    if outcome.error:
        raise Invalid(outcome.error)
    print_json(outcome.result)


def _show(sets: "list[ToolSetInfo]", *, as_json: bool) -> None:
    from phaseline.orchestrator.cli.remote import print_resources
    from phaseline.orchestrator.cli.screen import Screen

    if as_json:
        return print_resources(sets)
    screen = Screen()
    for each in sets:
        screen.line((each.name, "bold"), (f"  {each.kind}" + f", version {each.version}" * bool(each.version), "dim"))
        for tool in each.tools or ():
            signature = f"{tool.name}({', '.join(tool.parameters.get('properties', ()))})"
            once = (" ONCE" * (tool.effect == "ONCE"), "yellow")
            screen.line((signature, "cyan"), once, f"  {one_line(tool.description)}", indent=2)
        for obstacle in each.obstacles:
            screen.line((f"Not usable yet: {obstacle}", "yellow"), indent=2)
    return None
