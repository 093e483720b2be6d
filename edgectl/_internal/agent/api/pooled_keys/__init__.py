"""Manages a per-key chain's keys in a host pool, where each partition of them has its own owner.

The host that takes a request splits it into *steps*, and sends each to the owner that it concerns.

| Modules, from the top | Job |
| --- | --- |
| actions | Answers what a standalone host would ask its own daemon |
| chores | Finishes in the background what a failure has left half done |
| backups, kept_data | Backup and restore; the data of a removed chain |
| adoptions | Gives a session's data to an account |
| owners | Sends steps to their owners, and again when an owner changes |
| steps | Carries out a step on its owner |
"""
