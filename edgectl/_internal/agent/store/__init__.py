"""The desired state of a host pool, and the SQLite and etcd stores that hold it.

Start with records.py, for what is stored, and desired_state.py, for the interface. Of the agent,
this package imports only the lowest layer: settings, errors, logging and helpers.
"""
