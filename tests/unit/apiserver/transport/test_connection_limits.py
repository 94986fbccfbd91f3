"""Which connection is dropped at the limit."""

from vnodeslice_server.transport.connection_limits import ConnectionLimits


def test_a_waiting_connection_is_dropped_before_one_whose_handshake_has_started():
    dropped = []
    limits = ConnectionLimits(2, lambda connection, reason: dropped.append(connection))
    limits.add("handshaking")
    limits.add("waiting")
    limits.handshake_started("handshaking")
    limits.add("new")
    assert dropped == ["waiting"]
