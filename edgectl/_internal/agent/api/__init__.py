"""The host's HTTP API: its server, its access control and its handlers."""
