"""Let every replica of an unchanged kopf operator work at once."""

from collections.abc import Iterable
from typing import Any

from vnodeslice import Held, Member
from vnodeslice_kopf._operator import ShardedOperator
from vnodeslice_kopf._support import load_kopf
from vnodeslice_kopf._work import current_work

__all__ = ["held", "operator"]


async def operator(member: Member, *, every_replica: Iterable[str] = (), **options: Any) -> None:
    """Run `kopf.operator(**options)` on the objects that `member` owns, until the member has left.

    The `on.event` handlers of the resources in `every_replica` see all objects on each replica.
    Raises ConfigurationError.
    """
    await load_kopf().operator(ShardedOperator(member, every_replica), options)


def held() -> Held:
    """Return the hold of the calling handler, timer or daemon, which has its `token` and `check()`."""
    if (work := current_work.get()) is None:
        raise LookupError("only a handler, timer or daemon of a sharded object has a hold")
    return work.held
