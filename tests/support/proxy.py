"""A loopback proxy in front of the tests' own PostgreSQL, which loses connections when told to."""

import select
import socket
import threading
from contextlib import suppress

# Only a table's commit writes to this SQL table. The mirror's own transactions pass unharmed.
_TABLE_COMMIT = b"INSERT INTO dl_table_versions"


class FlakyProxy:
    """A context manager. Connect to `url`; `lost` counts the commits that it has cut.

    New connections go to `server_port`.
    """

    def __init__(self, server, schema=None):
        self.server_port = server.port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = server.catalog_url(schema, port=self.port)
        self.refusing = False
        self.lost = 0
        self._fault = None
        self._clients = set()
        self._lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exception):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.drop_connections()

    def lose_next_reply(self, *, then_refuse=False):
        """Let the next commit to a table land, and cut its connection before the answer."""
        self._fault = ("reply", then_refuse)

    def lose_next_commit(self, *, then_refuse=False):
        """Cut the connection of the next commit to a table before the server gets its COMMIT."""
        self._fault = ("commit", then_refuse)

    def drop_connections(self):
        for client in list(self._clients):
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        self._clients.add(client)
        with suppress(OSError), client:
            if not self.refusing:
                with socket.create_connection(("127.0.0.1", self.server_port)) as server:
                    self._relay(client, server)
        self._clients.discard(client)

    def _relay(self, client, server):
        request = b""
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while True:
            source = select.select([client, server], [], [])[0][0]
            data = source.recv(1 << 20)
            if not data:
                return
            if source is server:
                request = b""
                client.sendall(data)
                continue
            request += data
            if request.endswith(b"COMMIT\0") and _TABLE_COMMIT in request and self._strike(server, data):
                return
            server.sendall(data)

    def _strike(self, server, data):
        with self._lock:
            fault, self._fault = self._fault, None
        if fault is None:
            return False
        what, then_refuse = fault
        if what == "reply":
            server.sendall(data)
            answer = b""
            while b"COMMIT\0" not in answer and (more := server.recv(1 << 20)):
                answer += more
        self.lost += 1
        if then_refuse:
            self.refusing = True
            self.drop_connections()
        return True
