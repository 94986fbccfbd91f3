"""A loopback TCP proxy that cuts, stalls or silently drops the traffic that passes through it."""

import asyncio
import contextlib

HOST = "127.0.0.1"
UP, DOWN, BOTH = ("up",), ("down",), ("up", "down")


class _Flow:
    """One direction of one connection."""

    def __init__(self):
        self.open = asyncio.Event()
        self.open.set()
        self.dropping = False
        # Once a flow has lost bytes, nothing more passes through it, not even the end of the stream.
        self.dead = False


class _Pipe:
    def __init__(self, client):
        self.flows = {"up": _Flow(), "down": _Flow()}
        self.writers = [client]

    def inject(self, how, directions):
        if how == "cut":
            self.abort()
        for direction in directions:
            if how == "stall":
                self.flows[direction].open.clear()
            elif how == "drop":
                self.flows[direction].dropping = True

    def restore(self):
        for flow in self.flows.values():
            flow.open.set()
            flow.dropping = False

    def abort(self):
        self.restore()
        for writer in self.writers:
            writer.transport.abort()


class Link:
    """Forwards its own `port` to the port `target`.

    A connection that has lost bytes stays silent even after the fault has ended, as when a NAT has forgotten
    it. It is reset after `silence_seconds`, which stands for TCP's retransmission timeout.
    """

    def __init__(self, target, silence_seconds):
        self._target = target
        self._silence_seconds = silence_seconds
        self._pipes = {}  # Each connection maps to its task, in order of arrival.
        self._fault = None

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, HOST, 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        tasks = list(self._pipes.values())
        for pipe in list(self._pipes):
            pipe.abort()
        await asyncio.gather(*tasks)

    @contextlib.contextmanager
    def fault(self, how, directions=BOTH, only=None):
        """Cut, stall or drop the traffic, as `how` says, while the block runs.

        With `only`, the fault hits just those open connections for which `only()` is true, and no new ones.
        """
        self._fault = None if only else (how, directions)
        for pipe in list(self._pipes):
            if only is None or only():
                pipe.inject(how, directions)
        try:
            yield
        finally:
            self._fault = None
            for pipe in self._pipes:
                pipe.restore()

    async def _serve(self, from_client, to_client):
        pipe = _Pipe(to_client)
        self._pipes[pipe] = asyncio.current_task()
        try:
            if self._fault:
                pipe.inject(*self._fault)
            if not to_client.is_closing():
                from_server, to_server = await asyncio.open_connection(HOST, self._target)
                pipe.writers.append(to_server)
                await asyncio.gather(
                    self._pump(pipe, pipe.flows["up"], from_client, to_server),
                    self._pump(pipe, pipe.flows["down"], from_server, to_client),
                )
        except OSError:
            pass
        finally:
            del self._pipes[pipe]
            for writer in pipe.writers:
                writer.close()

    async def _pump(self, pipe, flow, reader, writer):
        data = True
        while data:
            try:
                data = await reader.read(1 << 16)
            except OSError:
                data = b""
            await flow.open.wait()
            if flow.dropping and not flow.dead:
                flow.dead = True
                asyncio.get_running_loop().call_later(self._silence_seconds, pipe.abort)
            if flow.dead or writer.is_closing():
                continue
            if data:
                writer.write(data)
                with contextlib.suppress(OSError):
                    await writer.drain()
            else:
                writer.close()
