"""A real S3 server on this machine's loopback, for the benchmark and the tests: SeaweedFS."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

BUCKET, KEY, SECRET = "data", "dummy-access-key", "dummy-secret-key"
#: Keeps S3 clients from looking for credentials or a region anywhere else.
CLIENT_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}

_SERVICES = ("master", "volume", "filer", "s3")
_START_SECONDS = 90


class Server(NamedTuple):
    port: int
    process_id: int


def storage_options(port: int) -> dict[str, Any]:
    return {"key": KEY, "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{port}"}


def find_weed() -> str | None:
    return os.environ.get("STOKER_WEED") or shutil.which("weed")


@contextlib.contextmanager
def s3_server(weed: str, folder: Path) -> Iterator[Server]:
    """A server with an empty bucket named `BUCKET`. It keeps its data and its log in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    actions = ["Admin", "Read", "Write", "List", "Tagging"]
    identity = {"name": "tester", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": actions}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{service}.port{suffix}" for service in _SERVICES for suffix in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    command = [
        *(weed, "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-master.peers=none", "-master.volumeSizeLimitMB=1000", "-volume.max=64", "-volume.minFreeSpace=0"),
        *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock", "-filer.localSocket=f.sock"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with (folder / "log").open("wb") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process:
        try:
            _wait_until_writable(process, ports["s3.port"], folder / "log")
            yield Server(ports["s3.port"], process.pid)
        finally:
            process.kill()
            for port in ports.values():  # It also listens on these, and a kill leaves them behind.
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    leftover.unlink(missing_ok=True)


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _wait_until_writable(process: subprocess.Popen[bytes], port: int, log: Path) -> None:
    import s3fs

    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            socket.create_connection(("127.0.0.1", port)).close()
            system = s3fs.S3FileSystem(**storage_options(port), skip_instance_cache=True)
            with contextlib.suppress(FileExistsError):
                system.mkdir(BUCKET)
            system.pipe_file(f"{BUCKET}/ready", bytes(1 << 16))
            system.rm_file(f"{BUCKET}/ready")
            return
        time.sleep(0.2)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")
