"""The engine and its faces: the pure core, the journal, the runtime, the HTTP API and the command line."""
