"""The agent: the control plane of `edgectl serve`. It drives an `edged`, and never sees a packet.

Its layers, from the top. Each imports only the layers below it.

| Layer | Job |
| --- | --- |
| main, shutdown | Starts and stops the process |
| reload/ | Hands the host over to a new agent |
| api/ | The HTTP API and the health checks |
| host, liveness | Joins the parts below into one serving host |
| partitions/ | The owners of keys across a host pool, and live moves |
| rollout/, acme/, devices/ | Deploys, certificates and devices. None imports another. |
| store/ | The desired state, in SQLite or etcd |
| The other modules here | Settings, errors, logging, clients, and the converter of exports |
"""
