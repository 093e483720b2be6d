# One client can read what another sent.
name: leaky-shared
listen: tcp/8082
instance: shared
stages:
  - use: tcp
  - use: http
  - source: leaky.c
