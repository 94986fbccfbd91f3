"""A plain `kubernetes` polling loop, sharded with Member.hold, that copies ConfigMaps into SQLite.

The database checks the fencing token, so even a replica that was paused in the middle of a write cannot
overwrite what its successor wrote.

    python fenced_sqlite.py NAMESPACE DATABASE
"""

import argparse
import asyncio
import json
import logging
import signal
import sqlite3
import sys
from contextlib import closing, suppress

from kubernetes import client, config

from vnodeslice import ConfigurationError, Member, NotOwned

log = logging.getLogger("copier")

SCHEMA = "CREATE TABLE IF NOT EXISTS copies (key TEXT PRIMARY KEY, data TEXT, token INTEGER)"
UPSERT = """
    INSERT INTO copies VALUES (:key, :data, :token)
    ON CONFLICT (key) DO UPDATE SET data = :data, token = :token WHERE token <= :token
"""


def store(database: str, key: str, data: str, token: int) -> bool:
    """Return False if a later owner has already written this key."""
    with closing(sqlite3.connect(database, timeout=1)) as connection, connection:
        connection.execute(SCHEMA)
        return connection.execute(UPSERT, {"key": key, "data": data, "token": token}).rowcount == 1


def copy(api: client.CoreV1Api, database: str, key: str, token: int) -> None:
    namespace, name = key.split("/")
    # Read the object inside the hold, because the list may predate the previous owner's last write.
    config_map = api.read_namespaced_config_map(name, namespace, _request_timeout=1)
    if not store(database, key, json.dumps(config_map.data), token):
        log.warning("The store rejected the token %d for %s", token, key)


async def poll(member: Member, api: client.CoreV1Api, namespace: str, database: str) -> None:
    listed = await asyncio.to_thread(api.list_namespaced_config_map, namespace, _request_timeout=10)
    for key in (f"{namespace}/{item.metadata.name}" for item in listed.items if item.metadata):
        with suppress(NotOwned):
            async with member.hold(key) as held:
                await held.to_thread(copy, api, database, key, held.token)


async def main(namespace: str, database: str) -> None:
    config.load_config()  # type: ignore[no-untyped-call]
    api = client.CoreV1Api()
    member = Member(ring="copies", namespace=namespace, create_ring=True)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, member.leave)
    async with member:
        while not member.leaving:
            try:
                await poll(member, api, namespace, database)
            except Exception:
                log.exception("Polling failed")
            await asyncio.sleep(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run one replica that copies ConfigMaps into SQLite.")
    parser.add_argument("namespace")
    parser.add_argument("database")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO)
    try:
        asyncio.run(main(arguments.namespace, arguments.database))
    except ConfigurationError as error:
        sys.exit(str(error))
