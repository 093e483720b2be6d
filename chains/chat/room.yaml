# One instance for each room, with the room's latest messages in its storage.
name: chat-room
instance: per-key
storage: 128KiB
expire_after: 7d
memory: 32MiB
stages:
  - use: http
  - source: room.c
