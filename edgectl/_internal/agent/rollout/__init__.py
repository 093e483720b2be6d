"""Decides which host serves which revision of a chain, and makes this host do its part.

| Modules | Job |
| --- | --- |
| planner, leader | On the leader: write each chain's placements to the store |
| reconciler, versions | On every host: make the daemon serve this host's placements |
| subscriber_sync, saved_steering | Give the daemon its subscribers, its plugin and its maps |
| acme_secrets | Gives a chain with `acme` its certificate, or a stand-in |
| bundles, registry, retagging | Keep bundles on disk, and in an OCI registry |

Of the agent, this package imports only store/ and the lowest layer of modules.
"""
