"""Runs a sweep on two Ray nodes, and kills one of them midway. Start it only in a network namespace of its own."""

import fcntl
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import psutil
from ray.cluster_utils import Cluster

from curvrl.runs.run.folder import Status

SET_FLAGS = 0x8914
UP = 1


def runs_of(node):
    """Return the folders of the runs that are training on a Ray node."""
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    commands = (child.cmdline() for child in raylet.children(recursive=True) if child.status() != "zombie")
    return [Path(command[-1]) for command in commands if "curvrl.runs.sweep.job" in command]


assert [name for _, name in socket.if_nameindex()] == ["lo"]
fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
cluster = Cluster()
options = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100_000_000}
quick_notice = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
cluster.add_node(**options, include_dashboard=False, _system_config=quick_notice)
worker = cluster.add_node(**options)
# The helpers in launch.py are not used, since they import torch. The test sets the time limit.
sweep = subprocess.Popen([sys.executable, "-m", "curvrl", *sys.argv[1:], "--ray-address", cluster.address])
while not any(0 < status.steps < status.total for status in map(Status.read, runs_of(worker))):
    assert sweep.poll() is None, "The sweep ended before a node was killed."
    time.sleep(0.05)
cluster.remove_node(worker, allow_graceful=False)
print("killed a node")
sweep.wait()
cluster.shutdown()
sys.exit(sweep.returncode)
