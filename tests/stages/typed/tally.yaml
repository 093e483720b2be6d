name: tally
instance: shared
backends: {next: chain://tally}
stages:
  - {source: tally.c, service: tally.proto, calls: {next: tally.proto}}
