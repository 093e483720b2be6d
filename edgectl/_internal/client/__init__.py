"""Talks to a running host, or starts one for a test."""
