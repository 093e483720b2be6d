# Ends TLS for a plain server, such as `python3 -m http.server --bind 127.0.0.1 8080`.
name: tls-proxy
address: [198.18.0.10, "2001:db8::10"]
listen: tcp/8444
backends:
  origin: tcp://127.0.0.1:8080
stages:
  - use: tcp
  - use: tls
  - use: proxy
