"""`WriteCall`: one connection to a shard, and the Write call on it.

The link's thread sends, and the call's own thread takes the acknowledgements. The writer's lock
guards the fields.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable

import grpc

from ps_client.connection import Endpoint
from ps_client.writer.state import unforeseen
from ps_core import limits
from ps_core.errors import PSError, UnavailableError
from ps_core.v1 import service_pb2 as rpc

_CONNECT_SECONDS = 10.0

OnAck = Callable[[rpc.Ack], None]


class WriteCall:
    def __init__(self, shard: Endpoint, lock: threading.Condition) -> None:
        self.endpoint = shard.reconnected()
        self._lock = lock
        self._requests: queue.SimpleQueue[rpc.WriteRequest | bytes | None] = queue.SimpleQueue()
        self._unanswered: deque[OnAck] = deque()  # the link's window bounds it
        self.heard_at = self.sent_at = time.monotonic()
        self.waiting = ""
        """Why the shard holds our requests back, if it does."""
        self.error: PSError | None = None
        self._listener = threading.Thread(target=self._listen, name="ps-acks", daemon=True)
        self._listener.start()

    @property
    def expects_answer(self) -> bool:
        return bool(self._unanswered)

    def send(self, request: rpc.WriteRequest | bytes, on_ack: OnAck) -> None:
        """`on_ack` runs with the lock held."""
        size = len(request) if isinstance(request, bytes) else request.ByteSize()
        with self._lock:
            self.sent_at = time.monotonic()
            if not self._unanswered:
                self.heard_at = self.sent_at
            self._unanswered.append(on_ack)
        if size > limits.UNANNOUNCED_BYTES:
            self._requests.put(rpc.WriteRequest(next_bytes=size))
        self._requests.put(request)

    def close(self) -> None:
        self._requests.put(None)
        self.endpoint.close()
        self._listener.join()

    def _listen(self) -> None:
        endpoint = self.endpoint
        error: PSError = UnavailableError(f"{endpoint.name} ended the stream")
        try:
            # In a fleet that is half upgraded, an older shard would ignore much of the Hello.
            endpoint.describe_fleet(_CONNECT_SECONDS)
            for ack in endpoint.write(iter(self._requests.get, None)):
                with self._lock:
                    self.heard_at, self.waiting = time.monotonic(), ack.waiting
                    if not ack.waiting:
                        self._unanswered.popleft()(ack)
                        self._lock.notify_all()
        except grpc.RpcError as failure:
            error = endpoint.translate(failure)
        except PSError as failure:
            error = failure
        except Exception as failure:
            error = unforeseen(failure)
        finally:
            with self._lock:
                self.error = error
                self._lock.notify_all()
