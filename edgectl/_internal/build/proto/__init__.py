"""Compiles a service's .proto into the C that its stage is linked with."""
