"""A device's procedures, as Protocol Buffers declare them. docs/devices.md has the subset.

schema.py checks a compiled descriptor, and service.py converts calls to and from JSON. The build,
the hub and the commands all use them. build/proto/ compiles a .proto file and generates its C.
"""
