# Answers each datagram with the number that this client has sent.
name: counter
address: [198.18.0.10, "2001:db8::10"] # only used with --interface
listen: udp/7000
stages:
  - use: udp
  - source: counter.c
