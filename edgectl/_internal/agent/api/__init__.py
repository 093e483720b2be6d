"""The host's HTTP API and its health checks.

| Modules, from the top | Job |
| --- | --- |
| application, health | Serve the API and the health checks on their sockets |
| routes, handlers/ | The table of routes, and a handler for each |
| pooled_keys/ | Spreads an action on a chain's keys over their owners |
| changes, views, metrics, forwarding | The logic that the handlers share |
| call_warnings, keyed_chains, transfers | The same, for calls, keys and big bodies |
| call | A request as its handler sees it |
| tokens, grants, tenant_limits | Who is asking, what they may claim, and how much they may ask |
| http_server, listener | HTTP, and the limits on connections |

A module imports none from a higher row. This package may import any of the agent but main.py and
shutdown.py, and only main.py imports it.
"""
