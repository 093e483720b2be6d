"""Finds a chain's secrets, and makes and checks its keys and certificates."""
