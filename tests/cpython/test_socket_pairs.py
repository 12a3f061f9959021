import socket
import sys

from agentwatch._util.cpython.socket_pairs import is_socket_pair_frame


def test_emulated_socket_pair_connects_from_recognized_frame(monkeypatch):
    results = []
    original_connect = socket.socket.connect

    def record_caller(self, address):
        results.append(is_socket_pair_frame(sys._getframe(1)))
        original_connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", record_caller)
    for endpoint in socket._fallback_socketpair():
        endpoint.close()
    assert results == [True]
    assert not is_socket_pair_frame(sys._getframe())
