# Chat rooms: `edgectl run chains/chat/front.yaml chains/chat/room.yaml`, and then open
# http://127.0.0.1:8084/?room=lobby. This chain serves the page, and takes each WebSocket under
# /rooms/NAME to that room's own instance.
name: chat
listen: tcp/8084
backends:
  room: chain://chat-room
stages:
  - use: tcp
  - use: http
  - use: route
    with:
      routes:
        - {path: /rooms, backend: room, key: {segment: 2}}
  - use: static
    with:
      root: site
      response_headers: {Content-Security-Policy: "default-src 'self'"}
