"""Decides which host serves which revision of a chain, and makes this host do so."""
