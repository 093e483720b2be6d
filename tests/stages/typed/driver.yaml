name: driver
listen: tcp/7000
backends: {tally: chain://tally, counter: chain://visits-counter}
stages:
  - use: tcp
  - source: driver.c
    calls: {tally: tally.proto, counter: ../../../chains/visits/counter.proto}
