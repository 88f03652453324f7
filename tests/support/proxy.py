"""A TCP proxy on loopback that can cut, stall or silently drop what passes through it."""

import contextlib
import socket
import threading

from tests.support.servers import free_port

_BATCH_BYTES = 256
"""Pings and heartbeats are smaller than this, and a batch of a few rows is larger."""


class Proxy:
    def __init__(self, target_port, port=None, host="127.0.0.1"):
        self._target = ("127.0.0.1", target_port)
        self._listener = socket.create_server((host, port or free_port()))
        self.address = f"{host}:{self._listener.getsockname()[1]}"
        self._lock = threading.Lock()
        self._sockets = set()
        self._deaf = set()
        self._flowing = threading.Event()
        self._flowing.set()
        self._upstream = set()
        self._stranding = set()
        self._stranded = []
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    server = socket.create_connection(self._target)
                except OSError:
                    client.close()
                    continue
                with self._lock:
                    self._sockets |= {client, server}
                    self._upstream.add(server)
                for end in (client, server):  # before a pump can close either
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for source, sink in ((client, server), (server, client)):
                    threading.Thread(target=self._pump, args=(source, sink), daemon=True).start()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self._flowing.wait()
                if source in self._stranding and len(data) >= _BATCH_BYTES:
                    self._stranding.discard(source)
                    self._strand(source, sink, data)
                elif source not in self._deaf:
                    sink.sendall(data)
        if source not in self._deaf:
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)
        with self._lock:
            for group in (self._sockets, self._upstream, self._deaf):
                group.discard(source)
        source.close()

    def _strand(self, client, server, data):
        client.settimeout(0.05)
        with contextlib.suppress(OSError):
            while len(data) < 1 << 20 and (more := client.recv(1 << 16)):
                data += more
        with self._lock:
            self._deaf |= {client, server}
            self._stranded.append((server, data))
        client.shutdown(socket.SHUT_RDWR)

    def strand(self):
        """Cut each client off at its next batch, which the server gets on `deliver_stranded`."""
        with self._lock:
            self._stranding = self._sockets - self._upstream

    def deliver_stranded(self):
        """Returns a function that says whether the server has closed all those connections."""
        with self._lock:
            stranded, self._stranded, self._stranding = self._stranded, [], set()
        for server, data in stranded:
            with contextlib.suppress(OSError):
                server.sendall(data)
        return lambda: not any(server in self._sockets for server, _ in stranded)

    def cut(self):
        """Close every open connection."""
        with self._lock:
            for each in self._sockets:
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)

    def stall(self):
        """Hold all data back until `resume`."""
        self._flowing.clear()

    def resume(self):
        self._flowing.set()

    def drop_replies(self):
        """On the open connections, the server still hears but is never heard again."""
        with self._lock:
            self._deaf |= self._upstream

    def drop_all(self):
        """The open connections go silent both ways, and neither end is told."""
        with self._lock:
            self._deaf |= self._sockets

    def close(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.resume()
        self.cut()
