"""A proxy on loopback that can refuse every call, as a mesh does while its routes are changing."""

import contextlib
import socket
import struct
import threading

from tests.support.proxy import Proxy

_PREFACE_BYTES, _HEADERS, _SETTINGS, _PING, _ACK, _END_STREAM_AND_HEADERS = 24, 1, 4, 6, 1, 5


def _frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


class Gateway(Proxy):
    def __init__(self, target_port):
        super().__init__(target_port)
        self.refusals = 0
        self._shard = self._target
        self._refuser = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept_refused, daemon=True).start()

    def refuse(self, headers):
        """Cut the open connections, and answer each call with these HTTP/2 headers alone."""
        texts = [(name.encode(), str(value).encode()) for name, value in headers.items()]
        self._answer = b"".join(b"\0%c%s%c%s" % (len(n), n, len(v), v) for n, v in texts)
        self._target = self._refuser.getsockname()
        self.cut()

    def admit(self):
        self._target = self._shard
        self.cut()

    def _accept_refused(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._refuser.accept()
                threading.Thread(target=self._refuse_calls, args=(client,), daemon=True).start()

    def _refuse_calls(self, client):
        with contextlib.suppress(OSError), client, client.makefile("rb") as incoming:
            incoming.read(_PREFACE_BYTES)
            client.sendall(_frame(_SETTINGS, 0, 0))
            while len(head := incoming.read(9)) == 9:
                kind, flags, stream = struct.unpack(">BBI", head[3:])
                payload = incoming.read(int.from_bytes(head[:3]))
                if kind in (_SETTINGS, _PING) and not flags & _ACK:
                    client.sendall(_frame(kind, _ACK, 0, payload if kind == _PING else b""))
                elif kind == _HEADERS:
                    client.sendall(_frame(_HEADERS, _END_STREAM_AND_HEADERS, stream, self._answer))
                    self.refusals += 1

    def close(self):
        super().close()
        with contextlib.suppress(OSError):
            self._refuser.shutdown(socket.SHUT_RDWR)
        self._refuser.close()
