"""The demo: a sharded controller on a real control plane, judged by its replicas' own records."""
