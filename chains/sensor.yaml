# A device whose procedures need a capability token. docs/devices.md walks through it.
name: sensor
listen: udp/7001
instance: shared # there is one valve, whoever asks
sleep: {hub: 127.0.0.1:7100, every: 5s, awake: 1s} # only on a board
stages:
  - use: udp
  - use: caplets # without a `key`, it gets a local one
    group: guard
  - source: sensor.c
    service: sensor.proto
    group: app
