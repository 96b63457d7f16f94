import errno
import signal
import subprocess
import sys
import time
from unittest import mock

import numpy as np
import psutil
import pytest
import toy_envs

from curvrl.envs import make_vec_env
from curvrl.envs.pool import workers
from curvrl.errors import TrainingError

SCRIPT = """
import random, sys
import gymnasium as gym, numpy as np
from pybullet import DIRECT, connect, createMultiBody
from curvrl.envs import RobotWorlds, make_vec_env

class Mixed(gym.Env):
    observation_space = action_space = gym.spaces.Box(-9, 9, (4,))
    def __init__(self, size):
        connect(DIRECT)
    def reset(self, seed=None, options=None):
        return self.step(0)[0], {}
    def step(self, action):
        values = [random.random(), np.random.rand(), createMultiBody(1), "torch" in sys.modules]
        return np.float32(values), 0.0, False, False, {}

class Pole(RobotWorlds):
    model = "cartpole.urdf"
    fixed_base = True
    strength = 5
    def start(self, world, random):
        self.set_angles(world, random.normal(size=2))
    def observe(self):
        return self.angles
    def reward(self, actions):
        return self.speeds[:, 0]

def play(make, workers):
    env = make_vec_env(make, 3, 0, workers=workers)
    env.reset()
    return env.step(np.ones((3, *env.action_space.shape)))[0]

gym.register("Mixed-v0", "__main__:Mixed", kwargs={"size": np.zeros(1)})
local, remote = (play(lambda: gym.wrappers.ClipAction(gym.make("Mixed-v0")), workers) for workers in (1, 2))
assert (local[:, :3] == remote[:, :3]).all() and (remote[:, 2] == 1).all() and not remote[:, 3].any(), (local, remote)
assert (play(Pole, 1) == play(Pole, 2)).all()
"""


def test_envs_defined_in_a_script_run_the_same_in_workers_without_torch():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_an_env_exception_becomes_a_training_error_that_keeps_its_type():
    class Late(toy_envs.Clock):
        def step(self, action):
            raise TimeoutError()

    env = make_vec_env(Late)
    env.reset()
    with pytest.raises(TimeoutError, match="The environment raised TimeoutError") as caught:
        env.step(np.zeros((1, 1)))
    assert isinstance(caught.value, TrainingError)


def test_writing_to_a_dead_worker_says_so_on_windows_too(monkeypatch):
    process = mock.Mock(pid=7)
    process.wait.return_value = 3
    process.stdin.flush.side_effect = OSError(errno.EINVAL, "Invalid argument")
    monkeypatch.setattr(workers, "start_module", lambda *_, **__: process)
    monkeypatch.setattr(workers, "sys", mock.Mock(platform="win32"))
    with pytest.raises(TrainingError, match="died with status 3"):
        workers.WorkerShard(b"", 0)


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_hung_workers_warn_once_and_can_be_interrupted_and_closed(monkeypatch):
    class Hang(toy_envs.Clock):
        def step(self, action):
            time.sleep(600)

    def interrupt(*_):
        raise KeyboardInterrupt

    others = psutil.Process().children()
    env = make_vec_env(Hang, 2, workers=2)
    env.reset()
    children = [child for child in psutil.Process().children() if child not in others]
    monkeypatch.setattr(workers, "SILENCE_SECONDS", 0)
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        with pytest.warns(RuntimeWarning, match="has not answered") as caught, pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 1.5)
            env.step(np.zeros((2, 1)))
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert len(caught) == 1 and any(f"process {child.pid}" in str(caught[0].message) for child in children)
    env.close()
    assert len(children) == 2 and not any(child.is_running() for child in children)
