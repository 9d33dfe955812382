import os
import subprocess
import sys
from pathlib import Path

from zellige.runtime import cache


def test_two_processes_match_one_and_share_a_cache(empty_cache):
    # With port 0 the store binds a free port itself, so no other program can take it in between.
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous]
    command.append(Path(__file__).with_name("two_processes.py"))
    subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=900)
    entries = cache.entries()
    assert entries and all(cache.read_binary(entry.path.name) for entry in entries)
