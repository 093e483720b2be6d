"""Reads the files that users type: chain.yaml, quotas and subscribers."""
