"""Offers a folder channel over HTTP, and nothing else that the folder holds."""

import io
import os
import re
import shutil
import socket
import sys
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

from apex_channel.channel import page
from apex_channel.channel.backends.folder import Folder
from apex_channel.channel.backends.static import content_type
from apex_channel.channel.catalog import CATALOG
from apex_channel.channel.packages import INDEX, NOARCH, SECTIONS
from apex_channel.channel.wheels import WHEELS, is_wheel_file
from apex_channel.net.credentials import quoted
from apex_channel.util.errors import DriverError, InputError
from apex_channel.util.layout import CHANNEL_NAME

IN_A_SUBDIR = re.compile(r"(noarch|[a-z]+-\w+)/(repodata[\w.]*|\w[\w.+!-]*\.(conda|tar\.bz2))")
INDEX_PAGE = re.compile(rf"{WHEELS}/[a-z][a-z0-9]*/(apex/)?index\.html")


class ChannelServer(ThreadingHTTPServer):
    request_queue_size = 128  # Installers open dozens of connections at once.

    def __init__(self, folder: Path, host: str, port: int) -> None:
        self.channel = Folder(folder)
        if not (folder / NOARCH / INDEX).is_file():
            raise InputError(
                f"{self.channel.name} is not a channel. Run build-all or upload first."
            )
        self.folder = folder.resolve()
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise InputError(
                f"cannot listen on {host}, port {port}: {error.strerror}. Choose another --host "
                "or --port; port 0 takes a free one."
            ) from error
        shown = socket.gethostname() if host in ("", "0.0.0.0", "::") else host
        shown = f"[{shown}]" if ":" in shown else shown
        self.url = f"http://{shown}:{self.server_port}/{CHANNEL_NAME}"

    def open(self, name: str) -> tuple[BinaryIO, str | None]:
        """The contents and their tag. Raises OSError for what is not offered."""
        path = self.folder / name
        if name == page.PAGE and not path.exists():
            channel = self.channel
            catalog = channel.catalog()
            data = page.render(catalog, channel.index(), [self.url], catalog.wheels)
            return io.BytesIO(data), None
        is_for_pip = is_wheel_file(name) or INDEX_PAGE.fullmatch(name)
        if name not in (page.PAGE, CATALOG) and not IN_A_SUBDIR.fullmatch(name) and not is_for_pip:
            raise FileNotFoundError
        # A link may lead out of the folder only from a package to a package.
        real = path.resolve()
        is_package = all(one.name.endswith(tuple(SECTIONS)) for one in (path, real))
        if not real.is_file() or not (is_package or real == path):
            raise FileNotFoundError
        file = real.open("rb")
        found = os.fstat(file.fileno())
        return file, f'"{found.st_ino}-{found.st_mtime_ns}-{found.st_size}"'


class _Handler(BaseHTTPRequestHandler):
    server: ChannelServer
    protocol_version = "HTTP/1.1"
    timeout = 120

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        path = unquote(self.path.partition("?")[0])
        # conda finds a mapped channel by appending its name.
        name = path.removeprefix(f"/{CHANNEL_NAME}/").removeprefix("/")
        name = page.PAGE if name in ("", CHANNEL_NAME) else name
        name += page.PAGE if name.endswith("/") else ""
        try:
            file, tag = self.server.open(name)
        except OSError:
            return self.send_error(HTTPStatus.NOT_FOUND)
        except DriverError as error:
            return self.send_error(HTTPStatus.INTERNAL_SERVER_ERROR, explain=str(error))
        with file:
            # A date would not do: an index can change twice in one second.
            is_cached = tag is not None and self.headers["If-None-Match"] == tag
            self.send_response(HTTPStatus.NOT_MODIFIED if is_cached else HTTPStatus.OK)
            self.send_header("Content-Type", content_type(name))
            self.send_header("Content-Length", str(file.seek(0, os.SEEK_END)))
            self.send_header("Cache-Control", "no-cache")
            if tag:
                self.send_header("ETag", tag)
            self.end_headers()
            if self.command == "GET" and not is_cached:
                file.seek(0)
                shutil.copyfileobj(file, self.wfile)

    do_HEAD = do_GET

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        request = re.sub(r"\?\S*", "", self.requestline)
        print(quoted([self.client_address[0], request, int(code)]), file=sys.stderr)

    def log_error(self, format: str, *args: Any) -> None:
        """`log_request` has said it."""
