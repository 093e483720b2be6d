# A personal firewall for each client, between two links:
#   edgectl run chains/firewall.yaml --interface IF --uplink IF --clients firewall=chains/subscribers/firewall.yaml
name: firewall
match: all
stages:
  - use: firewall
    with:
      rules:
        - {action: drop, direction: out, proto: tcp, port: [23, 25]}
        - {action: accept, direction: out}
        - {action: accept, direction: in, proto: icmp}
      default: drop
  - use: ratelimit
    with: {rate: 1Gbit}
  - use: monitor
