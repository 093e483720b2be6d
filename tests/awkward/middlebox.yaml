# The same as chain.yaml, for prefixes, ports and rates.
name: awkward-box
match:
  - {client: ["2001:DB8::/32", "::198.18.0.0/112", "64:ff9b::1.2.3.0/120"], port: "053, 80-90"}
  - {remote: 198.18.0.0/255.255.0.0, proto: [udp, icmp, tcp], vlan: 0}
stages:
  - use: firewall
    with:
      rules:
        - {action: Accept, source: ["::/0", 0.0.0.0/0], proto: tcp, port: [443, 1-10]}
  - use: ratelimit
    with: {rate: 0.1 Gbit/s}
