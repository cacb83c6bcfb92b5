"""Attempts that run in other processes: sending them out, and taking in what they say."""
