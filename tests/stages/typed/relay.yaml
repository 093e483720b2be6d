name: relay
listen: tcp/7000
backends: {mirror: chain://mirror}
stages:
  - use: tcp
  - {source: relay.c, service: ../mirror.proto, calls: {mirror: ../mirror.proto}}
