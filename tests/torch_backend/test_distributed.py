import os
import socket
import subprocess
import sys
from pathlib import Path

from zellige.runtime import cache


def test_two_processes_match_one_and_share_a_cache(empty_cache):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={port}", Path(__file__).with_name("two_processes.py")]
    subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=300)
    entries = cache.entries()
    assert entries and all(cache.read_binary(entry.path.name) for entry in entries)
