# Answers ping. It takes raw packets, so run it with --interface.
name: ping
address: [198.18.0.10, "2001:db8::10"]
listen: icmp
stages:
  - use: ping
