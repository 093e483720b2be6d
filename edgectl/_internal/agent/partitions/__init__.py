"""Gives each key of a per-key chain one owner in a host pool, and moves keys between hosts.

| Modules | Job |
| --- | --- |
| service | Joins the other modules for a host |
| key_spaces, table | A chain's records: its store and session secret, and its partitions' owners |
| rules, candidates | How partitions change owner, and which hosts can have them. They do no I/O. |
| takeover | On the leader: replace owners that are lost |
| mover, drainer | On every host: give its own partitions and clients to others, by live moves |
| daemon_link | Give the daemon its key spaces and its lease |
| logouts, usage | Give the daemon all hosts' logouts, and what they store for each tenant |
| peer_listener, identity, object_store | Let the daemon reach other hosts and the object store |
"""
