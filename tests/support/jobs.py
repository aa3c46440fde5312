"""Running a script as a real job of several ranks, on this machine's loopback."""

import os
import socket
import subprocess
import sys

import torch


def torchrun(folder, ranks, *command):
    """Torch's own store would listen on every interface, so the agent meets in a file and the ranks at ours."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = {
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "GLOO_SOCKET_IFNAME": loopback,
        "CUDA_VISIBLE_DEVICES": "",
    }
    agent = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    agent += ["--rdzv-backend=c10d", f"--rdzv-endpoint={folder / f'meeting{port}'}", "--rdzv-conf=store_type=file"]
    rank = ["env", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={store.port}", "TORCHELASTIC_USE_AGENT_STORE=True"]
    arguments = [*agent, "--no-python", *rank, sys.executable, *map(str, command)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(arguments, env=os.environ | environment, cwd=folder, **pipes) as job:
        try:
            output = job.communicate(timeout=600)[0]
        finally:
            job.terminate()  # The agent then ends its ranks.
    return job.returncode, output


def succeeded(folder, ranks, *command):
    status, output = torchrun(folder, ranks, *command)
    assert status == 0, output
    return output
