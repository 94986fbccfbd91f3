"""Reading and merging kubeconfig files as kubectl does.

The `kubernetes` package's own merger lets the last file's current-context win, where kubectl takes the
first, and fails on empty files and on encodings other than the locale's.
"""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

import yaml
from yarl import URL

from vnodeslice._arguments import check_label
from vnodeslice._kube.errors import ConfigurationError

_SECTIONS = {"clusters": "cluster", "contexts": "context", "users": "user"}
_FILE_FIELDS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


def read_text(path: Path) -> str:
    """Read a file that was saved as UTF-8, with or without a byte order mark, or by PowerShell as UTF-16."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigurationError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigurationError(f"cannot read {path}: it is not text; save it as UTF-8") from None


def merge(paths: list[Path]) -> dict[str, Any]:
    """Merge the files into one kubeconfig with absolute paths. The first file to set a value wins."""
    sections: dict[str, dict[str, Any]] = {section: {} for section in _SECTIONS}
    current = ""
    for path in paths:
        config = _parse(path)
        current = current or str(config.get("current-context") or "")
        for section, field in _SECTIONS.items():
            entries = config.get(section) or []
            if not isinstance(entries, list) or not all(_is_entry(entry, field) for entry in entries):
                raise ConfigurationError(f"{path}: `{section}` must be a list of `name` and `{field}`")
            for entry in entries:
                sections[section].setdefault(str(entry["name"]), _resolve(entry.get(field) or {}, path))
    return {"current-context": current, **sections}


def select(merged: dict[str, Any], context: str | None, where: str) -> dict[str, Any]:
    """Return the `context`, `cluster` and `user` to use."""
    name = context or merged["current-context"]
    known = ", ".join(map(repr, merged["contexts"])) or "none"
    if not name:
        raise ConfigurationError(f"{where} has no current-context. Its contexts: {known}")
    if name not in merged["contexts"]:
        raise ConfigurationError(f"{where} has no context {name!r}. Its contexts: {known}")
    chosen = merged["contexts"][name]
    cluster = merged["clusters"].get(str(chosen.get("cluster")))
    if not cluster or "server" not in cluster:
        raise ConfigurationError(f"{where} gives no server for the cluster {chosen.get('cluster')!r}")
    user = merged["users"].get(str(chosen["user"])) if "user" in chosen else {}
    if user is None:
        raise ConfigurationError(f"{where} has no user {chosen['user']!r}, whom the context {name!r} names")
    try:
        check_label("namespace", str(chosen.get("namespace", "default")))
    except ValueError as error:
        raise ConfigurationError(f"{where}: the context's {error}") from None
    for field in ("server", "proxy-url"):
        if field in cluster and not _is_url(cluster[field]):
            raise ConfigurationError(f"{where}: the cluster's {field} must be like https://host:6443")
    if not isinstance(user.get("as-groups", []), list):
        raise ConfigurationError(f"{where}: the user's as-groups must be a list")
    return {"context": chosen, "cluster": cluster, "user": user}


def _is_url(value: object) -> bool:
    try:
        url = URL(str(value).strip())
        return url.scheme in ("https", "http") and bool(url.host) and bool(url.port)
    except ValueError:
        return False


def _parse(path: Path) -> dict[str, Any]:
    try:
        config = _decode(read_text(path)) or {}
    except (yaml.YAMLError, ValueError) as error:
        # PyYAML's own message quotes the line, which may hold a token.
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        raise ConfigurationError(f"{path}{line}: not valid YAML: {getattr(error, 'problem', '')}") from None
    if not isinstance(config, dict):
        raise ConfigurationError(f"{path} is not a kubeconfig")
    return config


def _decode(text: str) -> object:
    with contextlib.suppress(ValueError):
        return json.loads(text)  # PyYAML refuses JSON that is indented with tabs.
    return yaml.safe_load(text)


def _is_entry(entry: object, field: str) -> bool:
    return isinstance(entry, dict) and "name" in entry and isinstance(entry.get(field) or {}, dict)


def _resolve(fields: dict[str, Any], path: Path) -> dict[str, Any]:
    """Drop empty fields, and anchor relative paths at the file that holds them."""
    folder = path.absolute().parent
    resolved = {name: value for name, value in fields.items() if value not in (None, "")}
    for name in _FILE_FIELDS:
        if name in resolved:
            resolved[name] = str(folder / Path(str(resolved[name])).expanduser())
    plugin = resolved.get("exec")
    if isinstance(plugin, dict) and os.sep in str(plugin.get("command")):
        resolved["exec"] = {**plugin, "command": str(folder / plugin["command"])}
    return resolved
