# The service that front.yaml calls. docs/calls.md walks through both.
name: visits-counter
instance: per-key
storage: 1KiB
stages:
  - source: counter.c
    service: counter.proto
