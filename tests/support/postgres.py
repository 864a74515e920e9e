"""A real PostgreSQL server from Debian's packages, a pooler in front of it, and a cable that can be cut."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg

PASSWORD = "dummy-hunter2"
# Neither server runs as root. Popen's own `user=` would fork, which a process that uses gRPC may not survive.
_AS = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"] if os.getuid() == 0 else []


def program(name):
    folders = [*map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"))), "/usr/sbin", os.environ["PATH"]]
    return shutil.which(name, path=os.pathsep.join(folders))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def url_at(port, schema=None, host="127.0.0.1"):
    return f"postgresql://flowcage:{PASSWORD}@{host}:{port}/postgres" + (f"?schema={schema}" if schema else "")


class Server:
    def __init__(self, folder, settings):
        self.port, self._folder, self._settings = free_port(), folder, settings

    def new_url(self, host="127.0.0.1"):
        """Of a store that does not exist yet."""
        return url_at(self.port, f"s{secrets.token_hex(6)}", host)

    def sql(self, statement):
        with psycopg.connect(url_at(self.port), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.description and cursor.fetchall()

    def make_replica(self):
        """One that lacks every commit from now on."""
        command = [program("pg_basebackup"), "-D", "replica", "-N", "-c", "fast", "-d", url_at(self.port)]
        subprocess.run([*_AS, *command], cwd=self._folder, check=True, capture_output=True)

    def fail_over(self):
        """The replica takes this server's place, at the same address."""
        self.stop(crash=True)
        shutil.rmtree(self._folder / "data")
        (self._folder / "replica").rename(self._folder / "data")
        self.start()

    def start(self):
        options = [f"--{name}={value}" for name, value in {"port": self.port, **self._settings}.items()]
        self._process = _serve([program("postgres"), "-D", "data", "-k", "", *options], self._folder, self.port)

    def stop(self, *, crash=False):
        """After a `crash` it must recover from its log."""
        self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
        self._process.wait()


@contextmanager
def running_postgres(**settings):
    """It listens on loopback, unless `listen_addresses` says otherwise."""
    with _folder(password=PASSWORD) as folder:
        command = [program("initdb"), "-D", "data", "-U", "flowcage", "--pwfile=password", "-N", "-E", "UTF8"]
        subprocess.run([*_AS, *command, "--no-locale"], cwd=folder, check=True, capture_output=True)
        (folder / "data" / "pg_hba.conf").write_text("host all,replication all all scram-sha-256\n")
        server = Server(folder, {"listen_addresses": "127.0.0.1", **settings})
        server.start()
        try:
            yield server
        finally:
            server.stop(crash=True)


@contextmanager
def running_pooler(server):
    """PgBouncer in transaction mode, which hands its few connections round. Gives its port."""
    port = free_port()
    settings = f"""[databases]\npostgres = host=127.0.0.1 port={server.port}\n[pgbouncer]
listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = scram-sha-256\nauth_file = users
pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"""
    with _folder(settings=settings, users=f'"flowcage" "{PASSWORD}"\n') as folder:
        process = _serve([program("pgbouncer"), "settings"], folder, port)
        try:
            yield port
        finally:
            process.kill()
            process.wait()


@contextmanager
def _folder(**files):
    with tempfile.TemporaryDirectory(prefix="flowcage-postgres-") as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        if _AS:
            shutil.chown(folder, "nobody")
        yield Path(folder)


def _serve(command, folder, port):
    with (folder / "log").open("a") as log:
        process = subprocess.Popen([*_AS, *command], cwd=folder, stdout=log, stderr=log)
    while process.poll() is None:
        with suppress(psycopg.OperationalError):
            psycopg.connect(url_at(port)).close()
            return process
        time.sleep(0.05)
    raise AssertionError((folder / "log").read_text())


class Cable:
    """A relay to the server. `meddle` sees what a client sends.

    It may return "before" or "after" to cut the cable there, or "swallow" to pass that much on to nobody.
    """

    def __init__(self, server):
        self.meddle = lambda data: None
        self._server_port = server.port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def carry(self, url):
        return url.replace(f":{self._server_port}/", f":{self.port}/")

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                server = socket.create_connection(("127.0.0.1", self._server_port))
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._forward, args=(client, server, True), daemon=True).start()
                threading.Thread(target=self._forward, args=(server, client, False), daemon=True).start()

    def _forward(self, source, target, from_client):
        with source, suppress(OSError):
            try:
                while data := source.recv(1 << 16):
                    if (cut := from_client and self.meddle(data)) == "swallow":
                        continue
                    if cut:
                        source.shutdown(socket.SHUT_RDWR)
                    if cut != "before":
                        target.sendall(data)
                    if cut:
                        break
            finally:
                target.shutdown(socket.SHUT_WR)
