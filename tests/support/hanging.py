"""A loopback relay to one of the tests' own servers, which can hang: it takes requests, and answers none."""

import select
import socket
import threading
from contextlib import suppress


class HangingRelay:
    """A context manager. While `open` is cleared, all traffic is held back."""

    def __init__(self, port):
        self._target, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.open = threading.Event()
        self.open.set()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.open.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=(self._listener.accept()[0],), daemon=True).start()

    def _relay(self, client):
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._target)) as server:
            while data := (source := select.select([client, server], [], [])[0][0]).recv(1 << 20):
                self.open.wait()
                (server if source is client else client).sendall(data)
