"""An in-memory model of etcd: revisions, guarded writes, and the log that watches replay."""

from vnodeslice_server.storage.records import Deleted, Record


class ModelEtcd:
    def __init__(self):
        self.keys = {}
        self.log = []
        """One record for each revision. The first is revision 2, as in etcd."""

    @property
    def revision(self):
        return len(self.log) + 1

    def after(self, revision):
        return self.log[revision - 1 :]

    def commit(self, write):
        """Return the new revision, or None if a condition does not hold."""
        if not all(map(self._holds, write.conditions)):
            return None
        old, value, revision = self.keys.get(write.key), write.encoded(), self.revision + 1
        if value is None:
            return self.delete(write.key)
        created, lease = (old.create_revision, old.lease) if old else (revision, write.lease)
        self.keys[write.key] = Record(write.key, value, revision, created, lease)
        self.log.append(self.keys[write.key])
        return revision

    def delete(self, key):
        """Delete a key unconditionally, as the expiry of its lease does."""
        del self.keys[key]
        self.log.append(Record(key, None, self.revision + 1))
        return self.revision

    def _holds(self, guard):
        record = self.keys.get(guard.key)
        if isinstance(guard, Deleted):
            return record is None or record.create_revision != guard.create_revision
        return (record.revision if record else 0) == guard.revision
