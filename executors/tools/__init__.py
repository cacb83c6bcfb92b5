"""Tools for agents: Python classes, declarative HTTP calls and MCP servers."""
