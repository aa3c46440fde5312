"""Small servers on loopback that speak enough of each store's protocol for its real client library.

Each keeps its objects in `server.objects`, by name, and logs its replies in `server.log`.
"""

import base64
import contextlib
import hashlib
import json
import re
import socket
import threading
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

DATE = formatdate(1_700_000_000, usegmt=True)
_QUIET_CLIENTS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_DEFAULT_REGION": "us-east-1",
    "DO_NOT_TRACK": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # That client also calls Google through gRPC.
    "GCSFS_NO_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",
    "NO_GCE_CHECK": "true",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


class Reply(NamedTuple):
    method: str
    path: str
    status: int
    size: int


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.parts, self.log = {}, {}, []
        #: Called with each request. It may block, and returns a status to fail with, or None.
        self.fault = lambda request: None
        self.version_header, self.has_ranges, self.may_list = "ETag", True, True

    def handle_error(self, request, client_address):
        """Clients hang up on replies that they do not want."""


@contextlib.contextmanager
def serving(handler):
    """Run a server. Meanwhile this process cannot connect anywhere else, and an attempt fails the test."""
    strays, connect, resolve = [], socket.socket.connect, socket.getaddrinfo

    def allow(host, port):
        if (host, int(port or 0)) != ("127.0.0.1", server.server_port):
            strays.append((host, port))
            raise PermissionError(f"tests may not reach {host}:{port}")

    with Server(handler) as server, pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket.socket, "connect", lambda self, to: allow(*to[:2]) or connect(self, to))
        patch.setattr(
            socket, "getaddrinfo", lambda host, port, *a, **k: allow(host, port) or resolve(host, port, *a, **k)
        )
        for name, value in _QUIET_CLIENTS.items():
            patch.setenv(name, value)
        server.options = handler.prepare_client(server.url, patch)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
    assert not strays


def tag(data):
    return hashlib.sha1(data).hexdigest()


def xml(root, **members):
    return f"<{root}>{''.join(f'<{name}>{value}</{name}>' for name, value in members.items())}</{root}>"


class Web(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    @staticmethod
    def prepare_client(url, patch):
        """Point the client library at `url`, and return the storage options."""
        return {"skip_instance_cache": True}

    def serve(self):
        parts = urlsplit(self.path)
        self.route, self.query = unquote(parts.path), dict(parse_qsl(parts.query, keep_blank_values=True))
        self.body, self.objects = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.server.objects
        if status := self.server.fault(self):
            self.send(status)
        else:
            self.answer()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def answer(self):
        if not self.route.endswith("/"):
            return self.send_object(self.route[1:])
        links = "".join(f'<a href="/{name}">file</a>' for name in self.names(self.route[1:]))
        self.send(200, links, {"Content-Type": "text/html"})

    def names(self, prefix):
        return sorted(name for name in list(self.objects) if name.startswith(prefix))

    def send(self, status, body=b"", headers=()):
        body = json.dumps(body) if isinstance(body, dict | list) else body
        body = body.encode() if isinstance(body, str) else body
        sent = b"" if self.command == "HEAD" else body
        self.server.log.append(Reply(self.command, unquote(self.path), status, len(sent)))
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(sent)

    def send_missing(self, headers=()):
        """Stores do not tell those who may not list whether an object exists."""
        self.send(404 if self.server.may_list else 403, headers=headers if self.server.may_list else ())

    def send_object(self, name, headers=()):
        if (data := self.objects.get(name)) is None:
            return self.send_missing({"x-ms-error-code": "BlobNotFound"})
        versions = {"ETag": {"ETag": f'"{tag(data)}"'}, "weak": {"ETag": 'W/"1"'}, "date": {"Last-Modified": DATE}}
        headers = versions.get(self.server.version_header, {}) | dict(headers)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range") or self.headers.get("x-ms-range", ""))
        if not wanted or not self.server.has_ranges:
            return self.send(200, data, headers)
        start, stop = int(wanted[1]), min(int(wanted[2]) + 1, len(data))
        if start >= len(data):
            return self.send(416)
        self.send(206, data[start:stop], headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"})

    def log_message(self, *_):
        pass


class R2(Web):
    """S3 with Cloudflare R2's rule that all parts of an upload but the last have one size."""

    root = "s3://bucket/"

    @staticmethod
    def prepare_client(url, patch):
        pytest.importorskip("s3fs")
        return {"key": "dummy-key", "secret": "dummy-secret", "endpoint_url": url}

    def answer(self):
        name, parts = self.route.removeprefix("/bucket").lstrip("/"), self.server.parts
        if not name:
            return self.send_listing() if self.server.may_list else self.send(403, xml("Error", Code="AccessDenied"))
        if self.command in ("GET", "HEAD"):
            return self.send_object(name)
        if "uploads" in self.query:
            parts[name] = []
            return self.send(200, xml("InitiateMultipartUploadResult", UploadId="1"))
        if self.command == "DELETE":
            (parts if "uploadId" in self.query else self.objects).pop(name, None)
            return self.send(204)
        if "partNumber" in self.query:
            parts[name].append(self.body)
        elif self.command == "PUT":
            self.objects[name] = self.body
        elif len({len(part) for part in parts[name][:-1]}) > 1 or len(parts[name][-1]) > len(parts[name][0]):
            message = "All non-trailing parts must have the same length."
            return self.send(400, xml("Error", Code="InvalidPart", Message=message))
        else:
            self.objects[name] = b"".join(parts.pop(name))
        self.send(200, xml("CompleteMultipartUploadResult", Key=name), {"ETag": '"1"'})

    def send_listing(self):
        names = self.names(self.query.get("prefix", ""))
        found = [xml("Contents", Key=n, Size=len(self.objects[n]), ETag=f'"{tag(self.objects[n])}"') for n in names]
        self.send(200, f"<ListBucketResult><KeyCount>{len(names)}</KeyCount>{''.join(found)}</ListBucketResult>")


class Google(Web):
    root = "gs://bucket/"

    @staticmethod
    def prepare_client(url, patch):
        client = pytest.importorskip("gcsfs.core").GCSFileSystem
        pytest.importorskip("fsspec").register_implementation("gs", client, clobber=True)
        return {"token": "anon", "project": "dummy", "endpoint_url": url}

    def answer(self):
        name = self.route.partition("/o/")[2]
        if self.route.startswith("/upload/"):
            self.receive(self.query["name"])
        elif self.route.startswith("/download/"):
            self.send_object(name)
        elif not name:
            items = [self.describe(name) for name in self.names(self.query.get("prefix", ""))]
            self.send(200, {"kind": "storage#objects", "items": items}) if self.server.may_list else self.send(403)
        elif name not in self.objects:
            self.send_missing()
        elif self.command == "DELETE":
            del self.objects[name]
            self.send(204)
        else:
            self.send(200, self.describe(name))

    def describe(self, name):
        data = self.objects[name]
        # The ETag differs each time, as if the object's metadata were being edited.
        return {
            "name": name,
            "size": len(data),
            "generation": str(int(tag(data)[:8], 16)),
            "etag": len(self.server.log),
        }

    def receive(self, name):
        parts = self.server.parts
        if "upload_id" not in self.query:
            parts[name] = b""
            return self.send(200, headers={"Location": f"{self.server.url}{self.path}&upload_id=1"})
        if self.command == "DELETE":
            del parts[name]
            return self.send(499)
        parts[name] += self.body
        if self.headers["Content-Range"].endswith("*"):
            return self.send(308, headers={"Range": f"bytes=0-{len(parts[name]) - 1}"})
        self.objects[name] = parts.pop(name)
        self.send(200, self.describe(name))


class Azure(Web):
    root = "abfss://container@account.dfs.core.windows.net/"

    @staticmethod
    def prepare_client(url, patch):
        pytest.importorskip("adlfs")
        key = base64.b64encode(b"dummy key").decode()
        return {"connection_string": f"AccountName=account;AccountKey={key};BlobEndpoint={url}/account;"}

    def answer(self):
        container, _, name = self.route.removeprefix("/account/").partition("/")
        step, about = self.query.get("comp"), {"Last-Modified": DATE, "x-ms-blob-type": "BlockBlob"}
        if container != "container":
            self.send(404, headers={"x-ms-error-code": "ContainerNotFound"})
        elif step == "list":
            self.send_listing() if self.server.may_list else self.send(403)
        elif not name:
            self.send(200, headers=about)
        elif step == "block":
            self.server.parts[self.query["blockid"]] = self.body
            self.send(201)
        elif step == "blocklist":
            blocks = re.findall("<Latest>(.*?)</Latest>", self.body.decode())
            self.objects[name] = b"".join(map(self.server.parts.pop, blocks))
            self.send(201)
        elif self.command == "DELETE":
            del self.objects[name]
            self.send(202)
        else:
            self.send_object(name, about)

    def send_listing(self):
        blobs = ""
        for name in self.names(self.query.get("prefix", "")):
            about = {
                "Etag": tag(self.objects[name]),
                "Content-Length": len(self.objects[name]),
                "BlobType": "BlockBlob",
            }
            blobs += f"<Blob><Name>{name}</Name>{xml('Properties', **about)}</Blob>"
        listing = f'<EnumerationResults ContainerName="container"><Blobs>{blobs}</Blobs></EnumerationResults>'
        self.send(200, listing, {"Content-Type": "application/xml"})


class Hub(Web):
    root = "hf://datasets/team/data/"

    @staticmethod
    def prepare_client(url, patch):
        constants = pytest.importorskip("huggingface_hub.constants")
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        for name, value in {"DISABLE_TELEMETRY": True, "DISABLE_XET": True, "OFFLINE": False}.items():
            patch.setattr(constants, f"HF_HUB_{name}", value)
        return {"endpoint": url, "token": "hf_dummy"}

    def answer(self):
        verb, _, name = re.sub("^(/api)?/datasets/team/data/?", "", self.route).partition("/")
        name = name.partition("/")[2]  # After the revision.
        if verb == "resolve":
            self.send_object(name)
        elif verb == "tree" and name and not self.names(name + "/"):
            self.send(404, headers={"X-Error-Code": "EntryNotFound"})
        elif verb == "tree":
            self.send(200, [self.describe(found) for found in self.names(name)])
        elif verb == "paths-info":
            names = [value for key, value in parse_qsl(self.body.decode()) if key == "paths"]
            self.send(200, [self.describe(name) for name in names if name in self.objects])
        elif verb == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            self.send(200, {"files": [{"path": file["path"], **mode} for file in json.loads(self.body)["files"]]})
        elif verb == "commit":
            self.commit()
        else:
            self.send(200, {"id": "team/data", "sha": "0" * 40})

    def describe(self, name):
        return {"type": "file", "path": name, "size": len(self.objects[name]), "oid": tag(self.objects[name])}

    def commit(self):
        for change in map(json.loads, self.body.splitlines()):
            if change["key"] == "file":
                self.objects[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
            elif change["key"] == "deletedFile":
                del self.objects[change["value"]["path"]]
        self.send(200, {"commitUrl": f"{self.server.url}/datasets/team/data/commit/1", "commitOid": "1" * 40})
