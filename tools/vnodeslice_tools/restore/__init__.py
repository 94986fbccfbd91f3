"""Makes an etcd snapshot safe to restore."""
