name: memcached
address: [198.18.0.10, "2001:db8::10"]
listen: [tcp/11211, udp/11211]
instance: shared
memory: 64MiB
stages:
  - use: tcp
  - use: udp
  - use: memcached
