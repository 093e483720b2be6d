"""The hub, which queues requests for devices that sleep."""
