"""The demo: a sharded controller on a real control plane, checked against its replicas' own records."""
