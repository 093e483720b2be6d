# Private notes: `edgectl run chains/notes/front.yaml chains/notes/app`, and open
# https://127.0.0.1:8447. This chain gives each browser a session, and each session its own app.
name: notes
listen: tcp/8447
backends:
  app: chain://notes-app
stages:
  - use: tcp
  - use: tls
  - use: http
    with: {h2: true}
  - use: route
    with:
      routes:
        - {path: /, backend: app, key: session}
