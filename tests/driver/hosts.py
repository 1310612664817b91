"""Servers on loopback that take packages as the hosted kinds do, and can be made to misbehave."""

import base64
import email
import hashlib
import http.client
import json
import re
import socket
import struct
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from rattler.package_streaming import extract

from loopback import Server
from publishing import sha

TOKEN = "planted-t0ken/a+b="
CHANNEL = "team"
RESET, LOSE_REPLY = "reset", "lose the reply"


@dataclass
class Request:
    method: str
    url: str
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def path(self):
        return unquote(urlsplit(self.url).path)

    def parts(self):
        head = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
        parts = email.message_from_bytes(head + self.body).get_payload()
        return {part.get_param("name", header="content-disposition"): part for part in parts}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # Or botocore waits for a second before each body.
    disable_nagle_algorithm = True

    def do_GET(self):
        self.close_connection = True
        request = Request(self.command, self.path, self.headers, self.read_body())
        host = self.server.host
        host.requests.append(request)
        fault = host.fault(request)
        answer = host.answer(request) if fault in (None, LOSE_REPLY) else fault
        if fault in (RESET, LOSE_REPLY):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return self.connection.close()
        status, content, headers = (*answer, {})[:3]
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {
            "Content-Length": str(len(data)),
            **headers,
            "Connection": "close",
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_PUT = do_DELETE = do_PATCH = do_HEAD = do_GET

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def log_message(self, *_):
        pass


class Host:
    def __init__(self):
        self.requests, self.files, self.records = [], {}, {}
        self.fault = lambda _: None  # Returns an answer, RESET, LOSE_REPLY or None.

    @contextmanager
    def running(self):
        with Server(Handler, None).running() as server:
            server.host, self.address = self, server.address
            yield self

    def answer(self, request):
        return 404, {}

    def fail(self, when, *faults):
        """The next requests that meet the condition get these."""
        left = list(faults)
        self.fault = lambda request: left.pop(0) if left and when(request) else None

    def writes(self):
        return [request for request in self.requests if request.method not in ("GET", "HEAD")]


class Repository(Host):
    """A private channel. Its index is written only by `reindex`, as if that took a while."""

    base = ""  # Of the target.
    can_overwrite = False

    def __init__(self):
        super().__init__()
        self.listed = {}

    @property
    def target(self):
        return f"{self.kind}+http://{self.address}{self.base}/{CHANNEL}"

    @property
    def hashes(self):
        return {file: sha(data) for file, data in self.files.items()}

    def reindex(self):
        self.listed = dict(self.records)

    def answer(self, request):
        if request.headers[self.header] != self.scheme + TOKEN:
            return 401, {"error": "bad credential"}
        for method, pattern, action in self.routes():
            if request.method == method and (found := re.fullmatch(pattern, request.path)):
                return action(request, *found.groups())
        return 404, {}

    def get(self, _, subdir, name):
        if name == "repodata.json":
            here = (file for file in self.listed if file.startswith(subdir))
            return 200, {"packages.conda": {Path(file).name: self.listed[file] for file in here}}
        data = self.files.get(f"{subdir}/{name}")
        return (200, data) if data else (404, {})

    def store(self, name, data, claimed):
        if claimed not in (None, sha(data)):
            return 406, {"error": "wrong checksum"}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, name).write_bytes(data)
            extract(Path(folder, name), Path(folder, "all"))
            record = json.loads(Path(folder, "all/info/index.json").read_bytes())
        file = f"{record['subdir']}/{name}"
        if file in self.files and not self.can_overwrite:
            return 409, {"error": "duplicate"}
        self.files[file], self.records[file] = data, record | {"sha256": sha(data)}
        return 201, {}


class Prefix(Repository):
    kind, variable, header, scheme = "prefix", "PREFIX_API_KEY", "Authorization", "Bearer "

    def routes(self):
        yield "GET", f"/{CHANNEL}/(.+)/(.+)", self.get
        yield "POST", f"/api/v1/upload/{CHANNEL}", self.take

    def take(self, request):
        part = request.parts()["file"]
        data = part.get_payload(decode=True)
        assert int(part["Content-Length"]) == len(data) and part["X-File-SHA256"]
        return self.store(part["X-File-Name"], data, part["X-File-SHA256"])


class Quetz(Repository):
    kind, variable, header, scheme = "quetz", "QUETZ_API_KEY", "X-API-Key", ""

    def routes(self):
        yield "GET", f"/get/{CHANNEL}/(.+)/(.+)", self.get
        yield "POST", f"/api/channels/{CHANNEL}/upload/(.+)", self.take

    def take(self, request, name):
        query = parse_qs(urlsplit(request.url).query)
        assert query["force"] == ["false"]
        return self.store(name, request.body, query["sha256"][0])


class Artifactory(Repository):
    kind, variable, header, scheme = "artifactory", "ARTIFACTORY_TOKEN", "Authorization", "Bearer "
    base = "/artifactory"
    can_overwrite = True

    def routes(self):
        yield "GET", f"/artifactory/{CHANNEL}/(.+)/(.+)", self.get
        yield "PUT", f"/artifactory/{CHANNEL}/.+/(.+)", self.take

    def take(self, request, name):
        return self.store(name, request.body, request.headers["X-Checksum-Sha256"])


class Anaconda(Repository):
    """Files go to and come from a store that takes signed requests, and no token."""

    kind, variable, header, scheme = "anaconda", "ANACONDA_API_KEY", "Authorization", "token "

    def __init__(self):
        super().__init__()
        self.pages, self.staged, self.labels = set(), [], {}
        self.public = {}

    def under(self, label):
        return {file for file, labels in self.labels.items() if label in labels}

    def answer(self, request):
        if request.path != "/store":
            return super().answer(request)
        assert "Authorization" not in request.headers
        parts = {name: part.get_payload(decode=True) for name, part in request.parts().items()}
        assert list(parts)[-1] == "file" and int(parts["Content-Length"]) == len(parts["file"])
        assert base64.b64decode(parts["Content-MD5"]) == hashlib.md5(parts["file"]).digest()
        self.staged[int(parts["key"])]["data"] = parts["file"]
        return 201, b""

    def routes(self):
        file = f"{CHANNEL}/([^/]+/[^/]+)/(.+)"
        yield "GET", f"/api/packages/{CHANNEL}", self.packages
        for method in ("GET", "POST", "PATCH"):
            yield method, f"/api/(?:package|release)/{CHANNEL}/(.+)", self.page
        yield "GET", f"/api/dist/{file}", lambda _, __, file: self.found(file, self.describe)
        yield "GET", f"/api/download/{file}", lambda _, __, file: self.found(file, self.files.get)
        yield "POST", f"/api/stage/{file}", self.stage
        yield "POST", f"/api/commit/{file}", self.commit
        for method in ("POST", "DELETE"):
            yield method, f"/api/channels/{CHANNEL}/(.+)", self.label

    def found(self, file, content):
        return (200, content(file)) if file in self.files else (404, {})

    def describe(self, file):
        record = self.records[file]
        own = {"basename": file, "labels": sorted(self.labels[file]), "sha256": record["sha256"]}
        keys = record.keys() & {"depends", "build_number", "subdir", "timestamp"}
        return own | {"attrs": {key: record[key] for key in keys}}

    def packages(self, _):
        return 200, [{"name": name} for name in sorted(self.pages) if "/" not in name]

    def page(self, request, name):
        if request.method == "POST":
            self.pages.add(name)
            self.public[name] = json.loads(request.body).get("public", True)
        files = [self.describe(file) for file, one in self.records.items() if one["name"] == name]
        page = {"files": files, "public": self.public.get(name)}
        return (200, page) if name in self.pages else (404, {})

    def stage(self, request, release, file):
        if file in self.files or release not in self.pages:
            return 409 if file in self.files else 404, {}
        self.staged.append(content := json.loads(request.body))
        assert content["distribution_type"] == "conda" and "depends" in content["attrs"]
        key = str(len(self.staged) - 1)
        url = f"http://{self.address}/store"
        return 200, {"post_url": url, "form_data": {"key": key}, "dist_id": key}

    def commit(self, request, _, file):
        staged = self.staged[int(json.loads(request.body)["dist_id"])]
        answer = self.store(Path(file).name, staged["data"], staged["sha256"])
        self.labels.setdefault(file, set(staged["channels"]))
        return (200, {}) if answer[0] == 201 else answer

    def label(self, request, label):
        labels = self.labels[json.loads(request.body)["basename"]]
        (labels.add if request.method == "POST" else labels.discard)(label)
        return 201, {}


class Relay(Host):
    """Stands before a real server, so that it too can be made to misbehave."""

    def __init__(self, url):
        super().__init__()
        self.far = urlsplit(url).netloc

    def answer(self, request):
        connection = http.client.HTTPConnection(self.far)
        connection.request(request.method, request.url, request.body, dict(request.headers))
        reply = connection.getresponse()
        headers = {key: one for key, one in reply.getheaders() if key != "Transfer-Encoding"}
        answer = reply.status, reply.read(), headers
        connection.close()
        return answer


KINDS = [Anaconda, Prefix, Quetz, Artifactory]
