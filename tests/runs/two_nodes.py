"""Runs a sweep on two Ray nodes, and kills one of them midway. Start it only in a network namespace of its own.

The sweep must use the wrapper `toy_envs:Stall`, which holds the second node's run until that node is killed.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

from ray.cluster_utils import Cluster

SET_FLAGS = 0x8914
UP = 1

assert [name for _, name in socket.if_nameindex()] == ["lo"]
fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
cluster = Cluster()
options = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100_000_000}
no_extra_processes = {"include_dashboard": False, "include_log_monitor": False, "no_monitor": True}
quick_notice = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}
cluster.add_node(**options, **no_extra_processes, _system_config=quick_notice)

stalled = Path("stalled").resolve()
os.environ["STALL_FILE"] = str(stalled)  # only the second node inherits it
worker = cluster.add_node(**options)
del os.environ["STALL_FILE"]

# The helpers in launch.py are not used, since they import torch. The test sets the time limit.
sweep = subprocess.Popen([sys.executable, "-m", "curvrl", *sys.argv[1:], "--ray-address", cluster.address])
while not stalled.exists():
    assert sweep.poll() is None, "The sweep ended before a node was killed."
    time.sleep(0.05)
cluster.remove_node(worker, allow_graceful=False)
print("killed a node")
sweep.wait()
cluster.shutdown()
sys.exit(sweep.returncode)
