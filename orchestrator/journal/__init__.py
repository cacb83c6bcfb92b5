"""Durable storage of commits, and the read models kept beside them."""
