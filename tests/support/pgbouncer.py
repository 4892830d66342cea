"""A real PgBouncer on loopback, in transaction mode, in front of the tests' own PostgreSQL."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.ports import free_ports, wait_until
from tests.support.postgres import PASSWORD

PROGRAM = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")


def why_unavailable():
    return None if PROGRAM else "PgBouncer is not installed (Debian: apt install pgbouncer)"


class PgBouncer:
    """A context manager. Its clients share `sessions` sessions of the server, and take them in turn."""

    def __init__(self, server, sessions=1):
        self._server, self._sessions = server, sessions
        self._folder = Path(tempfile.mkdtemp(prefix="headrace-pgbouncer-"))
        [self.port] = free_ports(1)

    def __enter__(self):
        (self._folder / "users").write_text(f'"{self._server.user}" "{PASSWORD}"\n')
        settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "scram-sha-256",
            "auth_file": "users",
            "pool_mode": "transaction",
            "default_pool_size": self._sessions,
            "server_round_robin": 1,
            "server_login_retry": 1,
            "query_wait_timeout": 5,
        }
        lines = [
            "[databases]",
            f"{self._server.database} = host=127.0.0.1 port={self._server.port}",
            "[pgbouncer]",
            *(f"{name} = {value}" for name, value in settings.items()),
        ]
        (self._folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        # It refuses to run as root.
        owner = "postgres" if os.geteuid() == 0 else None
        if owner:
            shutil.chown(self._folder, owner)
        log = self._folder / "server.log"
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [PROGRAM, "pgbouncer.ini"], cwd=self._folder, user=owner, stdout=output, stderr=output
            )
        try:
            wait_until(self._is_ready, self._process, log)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder)

    def catalog_url(self, schema=None):
        return self._server.catalog_url(schema, port=self.port)

    def _is_ready(self):
        socket.create_connection(("127.0.0.1", self.port)).close()
        return True
