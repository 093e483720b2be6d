# Counts the visits to each path, by calling counter.yaml. docs/calls.md walks through both.
name: visits
listen: tcp/8085
backends:
  counter: chain://visits-counter
stages:
  - use: tcp
  - use: http
  - source: front.c
    calls: {counter: counter.proto}
