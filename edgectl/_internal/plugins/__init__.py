"""Lookup plugins: their compiler, and the text form of their maps."""
