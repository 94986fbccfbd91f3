"""How kube-apiserver chooses a replica. It goes on choosing one that is lost, as a ready endpoint."""

_MAX_IDLE_CONNECTIONS = 25


class Service:
    """Through a cluster IP, the replica is chosen for each connection, and connections are used again.

    With `per_request`, it is chosen for each request, as under `--enable-aggregator-routing`.
    """

    def __init__(self, sim, replicas):
        self.per_request = False
        self._sim, self._replicas = sim, replicas
        self._idle = []  # This has the replica of each idle connection. The latest is used first.

    def call(self, serve, answer, *, keeps_connection=False):
        """Call `serve(replica, answer)`, unless the replica is lost. A watch keeps its connection."""
        reuse = self._idle and not self.per_request
        replica = self._idle.pop() if reuse else self._sim.rng.choice(self._replicas)

        def answered(*outcome):
            if not replica.lost:
                if not keeps_connection and len(self._idle) < _MAX_IDLE_CONNECTIONS:
                    self._idle.append(replica)
                answer(*outcome)

        if not replica.lost:
            serve(replica, answered)
