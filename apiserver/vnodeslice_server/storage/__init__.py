"""Keys and revisions: etcd, the watch cache and its snapshots."""
