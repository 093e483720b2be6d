# Subscribers of ../firewall.yaml. Each has one instance for all of its prefixes.
shop:
  prefixes: [198.18.0.16/28, "2001:db8:0:1::/64"]
  with:
    firewall:
      rules:
        - {action: accept, direction: out}
        - {action: accept, direction: in, proto: tcp, port: [80, 443]}
    ratelimit: {up: 50Mbit, down: 200Mbit}
kiosk:
  prefixes: 198.18.0.32
  with:
    firewall:
      rules:
        - {action: accept, direction: out, port: [53, 443]}
        # Lets it renew its DHCP lease with a server on its own network.
        - {action: accept, direction: out, proto: udp, source_port: 68, port: 67, destination: 198.18.0.0/24}
