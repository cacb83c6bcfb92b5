"""The Python face of the engine, in-process or over HTTP."""
