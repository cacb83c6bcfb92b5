"""A real MCP server whose seven tools come in pages of three: on stdio, or with `--port` over streamable HTTP."""

import os
import socket
import sys

import anyio
import mcp_types as types
import uvicorn
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

NUMBER = {"type": "object", "required": ["n"], "properties": {"n": {"type": "integer"}}}
NAMES = [*(f"times_{factor}" for factor in range(1, 5)), "shop.whoami", "refuse", "die"]


async def list_tools(ctx, params):
    start = int(params.cursor or 0) if params else 0
    tools = [
        types.Tool(name=name, input_schema=NUMBER if name.startswith("times") else {"type": "object"})
        for name in NAMES[start : start + 3]
    ]
    return types.ListToolsResult(tools=tools, next_cursor=str(start + 3) if start + 3 < len(NAMES) else None)


async def call_tool(ctx, params):
    if params.name == "die":
        os._exit(1)
    if params.name.startswith("times"):
        product = {"product": params.arguments["n"] * int(params.name[-1])}
        return types.CallToolResult(content=[], structured_content=product)
    shown = ctx.request.headers.get("X-Token") if ctx.request else os.environ.get("SHOP_TOKEN")
    text = f"you are {shown}, {os.environ.get('ONLY_OURS')}" if params.name == "shop.whoami" else "out of stock"
    return types.CallToolResult(content=[types.TextContent(type="text", text=text)], is_error=params.name == "refuse")


server = Server("shop", on_list_tools=list_tools, on_call_tool=call_tool)


async def on_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__" and "--port" in sys.argv:
    listener = socket.create_server(("127.0.0.1", int(sys.argv[-1])))
    print(f"http://127.0.0.1:{sys.argv[-1]}", flush=True)
    uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="warning")).run([listener])
elif __name__ == "__main__":
    anyio.run(on_stdio)
