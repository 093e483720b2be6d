"""`edgectl reload`: replaces a host's agent and daemon while the host serves.

| Module | Runs in | Job |
| --- | --- | --- |
| supervisor | The process that was started | Keeps the pid and the privileges, and starts agents |
| supervision | Every agent | Makes that supervisor, and talks to it |
| protocol | Both agents of a reload | Their messages, and the order of those |
| predecessor | The old agent | Leads the reload, and goes on serving if it fails |
| new_agent, pausing | The old agent | Its handle on the new one; how it comes to rest |
| successor | The new agent | Checks its settings, and starts the new daemon |
"""
