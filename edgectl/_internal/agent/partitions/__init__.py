"""Gives each key of a per-key chain one owner in a host pool, and moves keys between hosts."""
