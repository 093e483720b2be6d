"""The hub, which queues requests for devices that sleep; docs/devices.md describes it.

hub.py has the socket, and a `DeliveryQueue` for each device, whose state is in journal.py's file.
Of the agent, this package imports only store/ and the lowest layer of modules.
"""
