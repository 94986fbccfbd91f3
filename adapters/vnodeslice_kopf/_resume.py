"""Has a new owner run the resume handlers whose success another replica has stored on the object."""

from collections.abc import Container, Mapping
from typing import Any


class ResumingStorage:
    """Wraps kopf's progress storage, and hides such a success until the handler has succeeded here too.

    `only_resumes` tells, by each handler's id, whether resuming is its only reason to run now.
    """

    def __init__(self, storage: Any, only_resumes: Mapping[str, bool], resumed: Container[str]) -> None:
        self._storage, self._only_resumes, self._resumed = storage, only_resumes, resumed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._storage, name)

    def fetch(self, *, key: str, body: Any) -> Any:
        record = self._storage.fetch(key=key, body=body)
        if record and record.get("success") and key not in self._resumed and self._is_resume(key):
            return None
        return record

    def _is_resume(self, key: str) -> bool:
        """A sub-handler's id is its parent's, a slash and its own name."""
        while key and key not in self._only_resumes:
            key = key.rpartition("/")[0]
        return self._only_resumes.get(key, False)
