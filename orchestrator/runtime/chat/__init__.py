"""Flows as chat agents."""
