"""The desired state, and the SQLite and etcd back ends that hold it."""
