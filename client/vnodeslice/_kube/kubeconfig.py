"""Merges kubeconfig files as kubectl does, and selects one context's cluster and user.

The `kubernetes` package's own merger lets the last file's current-context win, where kubectl takes the
first, and fails on empty files and on encodings other than the locale's.
"""

import os
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct, field

from vnodeslice._arguments import check_label
from vnodeslice._kube import documents
from vnodeslice._kube.errors import ConfigurationError, printable

S = TypeVar("S", bound=Struct)

_SECTIONS = {"clusters": "cluster", "contexts": "context", "users": "user"}
_FILE_FIELDS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
_TYPED_FIELDS = ("insecure-skip-tls-verify", "disable-compression", "provideClusterInfo", "extension")
_EXEC_EXTENSION = "client.authentication.k8s.io/exec"


class Extension(Struct):
    name: str = ""
    extension: Any = None


class Cluster(Struct, rename="kebab"):
    server: str = ""
    tls_server_name: str = ""
    insecure_skip_tls_verify: bool = False
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    proxy_url: str = ""
    disable_compression: bool = False
    extensions: tuple[Extension, ...] = ()

    @property
    def exec_config(self) -> Any:
        found = (each.extension for each in self.extensions if each.name == _EXEC_EXTENSION)
        return next(found, None)


class Variable(Struct):
    name: str
    value: str | None = None


class Exec(Struct, rename="camel"):
    command: str
    api_version: str
    args: tuple[str | None, ...] = ()
    env: tuple[Variable, ...] = ()
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: Literal["Never", "IfAvailable", "Always"] = "IfAvailable"


class AuthProvider(Struct):
    name: str
    config: dict[str, str | None] = field(default_factory=dict)


class User(Struct, rename="kebab"):
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    token: str = ""
    token_file: str = field(default="", name="tokenFile")
    username: str = ""
    password: str = ""
    exec: Exec | None = None
    auth_provider: AuthProvider | None = None
    as_user: str = field(default="", name="as")
    as_uid: str = ""
    as_groups: tuple[str, ...] = ()
    as_user_extra: dict[str, tuple[str, ...] | None] = field(default_factory=dict)
    extensions: Any = None


class _Context(Struct):
    cluster: str = ""
    user: str = ""
    namespace: str = "default"
    extensions: Any = None


class Selection(Struct):
    """One context. Its paths are absolute, and `warnings` names what the files hold to no effect."""

    context: str
    namespace: str
    cluster: Cluster
    user: User
    warnings: tuple[str, ...] = ()


def select(paths: list[Path], name: str | None) -> Selection:
    """Return the named context, or else the current one. The first file to set a value wins."""
    where = os.pathsep.join(map(str, paths))
    merged: dict[str, dict[str, dict[str, Any]]] = {kind: {} for kind in _SECTIONS.values()}
    repeated: set[tuple[str, str]] = set()
    for path in paths:
        config = documents.parse(documents.read_text(path), path, _TYPED_FIELDS) or {}
        if not isinstance(config, dict):
            raise ConfigurationError(f"{path} is not a kubeconfig")
        name = name or str(config.get("current-context") or "")
        for section, kind in _SECTIONS.items():
            entries = config.get(section) or []
            if not isinstance(entries, list) or not all(_is_entry(entry, kind) for entry in entries):
                raise ConfigurationError(f"{path}: `{section}` must be a list of `name` and `{kind}`")
            seen = set()
            for entry in entries:
                if (key := str(entry.get("name") or "")) in seen:
                    repeated.add((kind, key))
                seen.add(key)
                merged[kind].setdefault(key, _resolve(entry.get(kind) or {}, path.parent))

    known = ", ".join(map(repr, merged["context"])) or "none"
    if not name:
        raise ConfigurationError(f"{where} has no current-context. Its contexts: {known}")
    if name not in merged["context"]:
        raise ConfigurationError(f"{where} has no context {name!r}. Its contexts: {known}")
    warnings: list[str] = []

    def convert(kind: str, key: str, struct: type[S]) -> S:
        fields = merged[kind].get(key, {})
        if (kind, key) in repeated:
            warnings.append(f"the {kind} {key!r} is defined twice in one file, and only the first is used")
        warnings.extend(
            f"the {kind}'s unknown field {each!r} is ignored" for each in _unknown(fields, struct)
        )
        try:
            return msgspec.convert(fields, struct)
        except msgspec.ValidationError as error:
            raise ConfigurationError(printable(f"{where}: the {kind} {key!r} is invalid: {error}")) from None

    context = convert("context", name, _Context)
    cluster, user = convert("cluster", context.cluster, Cluster), convert("user", context.user, User)
    if not cluster.server:
        raise ConfigurationError(f"{where} gives no server for the cluster {context.cluster!r}")
    if context.user and context.user not in merged["user"] and cluster.server.lower().startswith("https:"):
        raise ConfigurationError(f"{where} has no user {context.user!r}, whom the context {name!r} names")
    try:
        check_label("namespace", context.namespace)
    except ValueError as error:
        raise ConfigurationError(f"{where}: the context's {error}") from None
    return Selection(name, context.namespace, cluster, user, tuple(warnings))


def _is_entry(entry: object, kind: str) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get(kind) or {}, dict)


def _unknown(fields: dict[str, Any], struct: type[Struct]) -> list[str]:
    known = {each.encode_name for each in msgspec.structs.fields(struct)}
    unknown = [name for name in fields if name not in known]
    if isinstance(plugin := fields.get("exec"), dict):
        unknown += [f"exec.{name}" for name in _unknown(plugin, Exec)]
    return unknown


def _resolve(fields: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Drop empty fields, and anchor relative paths at the file that holds them."""
    resolved = {name: value for name, value in fields.items() if value not in (None, "")}
    for name, value in resolved.items():
        if name in ("exec", "auth-provider") and isinstance(value, dict):
            resolved[name] = _resolve(value, folder)
        elif isinstance(value, str) and (name in _FILE_FIELDS or (name == "command" and os.sep in value)):
            path = os.path.expanduser(value)  # noqa: PTH111 - Path's raises for an unknown user.
            # Go removes `..` from a relative path before any symbolic link is followed.
            resolved[name] = path if Path(path).is_absolute() else os.path.normpath(folder / path)
    return resolved
