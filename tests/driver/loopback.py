"""A tiny mirror of conda-forge and a proxy, both on loopback."""

import base64
import hashlib
import io
import json
import select
import socket
import ssl
import subprocess
import tarfile
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from rattler import Platform

HOST = "127.0.0.1"
PACKAGE = "only-on-this-mirror"


def write_channel(
    folder: Path,
    package: str = PACKAGE,
    version: str = "1.0",
    payload: str = f"share/{PACKAGE}.txt",
    content: str = "mirrored\n",
) -> None:
    """A channel with one package, which installs one file."""
    record = {"name": package, "version": version, "build": "0", "build_number": 0, "depends": []}
    record |= {"subdir": "noarch", "noarch": "generic"}
    files = {"info/index.json": json.dumps(record), "info/files": payload, payload: content}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:bz2") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(text), 0o755
            archive.addfile(member, io.BytesIO(text.encode()))
    data, name = buffer.getvalue(), f"{package}-{version}-0.tar.bz2"
    record |= {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    record |= {"md5": hashlib.md5(data).hexdigest()}
    for subdir, packages in {"noarch": {name: record}, str(Platform.current()): {}}.items():
        (folder / subdir).mkdir(parents=True)
        index = {"info": {"subdir": subdir}, "packages": packages, "packages.conda": {}}
        (folder / subdir / "repodata.json").write_text(json.dumps(index))
    (folder / "noarch" / name).write_bytes(data)


def write_certificates(folder: Path) -> Path:
    """Writes an authority and a server's certificate. Returns the authority's."""
    new = ["openssl", "req", "-x509", "-days", "2", "-nodes", "-newkey", "rsa:2048"]
    authority = ["-subj", "/CN=Test authority", "-keyout", "ca.key", "-out", "ca.pem"]
    authority += ["-addext", "keyUsage=critical,keyCertSign"]
    server = ["-subj", f"/CN={HOST}", "-keyout", "server.key", "-out", "server.pem"]
    server += ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", f"subjectAltName=IP:{HOST}"]
    server += ["-addext", "basicConstraints=CA:FALSE"]
    for options in (authority, server):
        subprocess.run([*new, *options], cwd=folder, check=True, capture_output=True)
    return folder / "ca.pem"


class Server(ThreadingHTTPServer):
    def __init__(self, handler, login):
        super().__init__((HOST, 0), handler)
        self.address = f"{HOST}:{self.server_port}"
        self.requests = []
        self.authorization = login and "Basic " + base64.b64encode(login.encode()).decode()

    def handle_error(self, request, client_address):
        """A client that distrusts the certificate hangs up."""

    @contextmanager
    def running(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        with self:
            try:
                yield self
            finally:
                self.shutdown()


class Guarded(BaseHTTPRequestHandler):
    def admits(self, header, challenge, status):
        self.server.requests.append(self.path)
        if self.server.authorization in (None, self.headers[header]):
            return True
        self.send_response(status)
        self.send_header(challenge, 'Basic realm="test"')
        self.send_header("Content-Length", "0")
        self.end_headers()
        return False

    def log_message(self, *_):
        pass


def serve_folder(
    folder: Path,
    certificates: Path | None = None,
    login: str | None = None,
    token: str | None = None,
):
    class Files(Guarded, SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=folder)

        def send_head(self):
            self.path = urlsplit(self.path).path  # A proxy passes on the whole URL.
            if token and not self.path.startswith(f"/t/{token}/"):
                return self.send_error(401)
            if self.admits("Authorization", "WWW-Authenticate", 401):
                return super().send_head()

    server = Server(Files, login)
    if certificates:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificates / "server.pem", certificates / "server.key")
        server.socket = context.wrap_socket(
            server.socket, server_side=True, do_handshake_on_connect=False
        )
    return server.running()


@contextmanager
def serve_proxy(target: Server, login: str | None = None):
    """A proxy that passes on to `target`, and nowhere else, what is sent to its `hidden` address.

    That address refuses connections, so a client that gets an answer has used the proxy.
    """

    class Relay(Guarded):
        def do_CONNECT(self):
            if self.admits("Proxy-Authorization", "Proxy-Authenticate", 407):
                self.relay(self.path, b"HTTP/1.0 200 OK\r\n\r\n", b"")

        def do_GET(self):
            if self.admits("Proxy-Authorization", "Proxy-Authenticate", 407):
                request = f"{self.requestline}\r\n{self.headers}".encode()
                self.relay(urlsplit(self.path).netloc, b"", request)

        do_HEAD = do_GET

        def relay(self, address, to_client, to_target):
            if address != self.server.hidden:
                return self.send_error(403)
            with socket.create_connection(target.server_address) as far, suppress(OSError):
                self.connection.sendall(to_client)
                far.sendall(to_target)
                other = {far: self.connection, self.connection: far}
                while True:
                    for end in select.select(list(other), [], [])[0]:
                        if not (data := end.recv(1 << 16)):
                            return
                        other[end].sendall(data)

    with socket.socket() as closed, Server(Relay, login).running() as proxy:
        closed.bind((HOST, 0))
        proxy.hidden = f"{HOST}:{closed.getsockname()[1]}"
        yield proxy
