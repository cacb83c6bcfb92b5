"""Definitions: reading their text, checking them whole, and resolving them into plans."""
