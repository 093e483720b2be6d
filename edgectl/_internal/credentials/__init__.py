"""Finds a chain's secrets, and checks its keys and certificates."""
