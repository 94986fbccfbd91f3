"""The storage layer: etcd and the watch cache. Other packages use it through `store.Store`."""
