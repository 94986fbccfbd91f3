"""Functions on objects and merge patches. None of them changes its arguments."""

from collections.abc import Iterator
from typing import Any

from vnodeslice._controller.backend import ObjectId
from vnodeslice._informer.plain import to_plain
from vnodeslice._informer.resource import Object


def as_object(value: Any) -> Object:
    plain = to_plain(value)
    if not isinstance(plain, dict):
        raise TypeError(f"an object must be a dict or a kubernetes model, not {value!r}")
    return plain


def identify(value: Object, *, named: bool = True) -> ObjectId:
    metadata = value.get("metadata")
    if not value.get("apiVersion") or not value.get("kind") or not isinstance(metadata, dict):
        raise ValueError("an object to write needs apiVersion, kind and metadata")
    if named and not metadata.get("name"):
        raise ValueError(f"the {value['kind']} to write needs metadata.name")
    namespace, name = metadata.get("namespace") or "", metadata.get("name") or ""
    return ObjectId(value["apiVersion"], value["kind"], namespace, name)


def key_of(value: Object) -> str:
    return f"{value['metadata'].get('namespace') or ''}/{value['metadata']['name']}"


def version_of(value: Object) -> str:
    return str(value["metadata"]["resourceVersion"])


def finalizers_of(value: Object) -> list[str]:
    return value["metadata"].get("finalizers") or []


def controller_of(value: Object) -> Object | None:
    references = value["metadata"].get("ownerReferences") or ()
    return next((reference for reference in references if reference.get("controller")), None)


def refers_to(reference: Object, owner: ObjectId) -> bool:
    """The uid is left out, so an object that was made again takes over the children of the earlier one."""
    same_group = reference.get("apiVersion", "").rpartition("/")[0] == owner.api_version.rpartition("/")[0]
    return same_group and (reference.get("kind"), reference.get("name")) == (owner.kind, owner.name)


def conditions_of(value: Object) -> list[Object]:
    return (value.get("status") or {}).get("conditions") or []


def condition_of(value: Object, type: str) -> Object:
    return next((condition for condition in conditions_of(value) if condition.get("type") == type), {})


def with_condition(value: Object, condition: Object, now: str) -> list[Object] | None:
    """Return the object's conditions with this one set, or None if it is already so."""
    old, new = condition_of(value, condition["type"]), dict(condition)
    if generation := value["metadata"].get("generation"):
        new["observedGeneration"] = generation
    if all(old.get(field, "") == wanted for field, wanted in new.items()):
        return None
    since = old.get("lastTransitionTime") if old.get("status") == new["status"] else None
    new["lastTransitionTime"] = since or now
    return [new if each is old else each for each in conditions_of(value)] + ([] if old else [new])


def replaced_by(patch: Any, target: Any) -> Any:
    """Return the values of the target that a merge patch would replace."""
    if not isinstance(patch, dict) or not isinstance(target, dict | None):
        return target
    return {name: replaced_by(value, (target or {}).get(name)) for name, value in patch.items()}


def dropped_fields(sent: Any, stored: Any, path: str, *, omits_empty: bool) -> Iterator[str]:
    """Yield the paths that were sent and not stored. Values are not compared, as a server may reword them."""
    if isinstance(sent, dict) and isinstance(stored, dict | None):
        for name, value in sent.items():
            yield from dropped_fields(
                value, (stored or {}).get(name), f"{path}.{name}", omits_empty=omits_empty
            )
    elif isinstance(sent, list) and isinstance(stored, list) and len(sent) == len(stored):
        for index, pair in enumerate(zip(sent, stored, strict=True)):
            yield from dropped_fields(*pair, f"{path}[{index}]", omits_empty=omits_empty)
    elif stored is None and sent is not None and (sent or not omits_empty):
        yield path


def is_built_in(api_version: str) -> bool:
    """Whether it looks like one of Kubernetes' own, which leave out 0, false and "" when they store."""
    group = api_version.rpartition("/")[0]
    return "." not in group or group.endswith(".k8s.io")
