"""Runnable examples, each a folder with a definition and its skills."""
