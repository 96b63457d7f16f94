import pickle
import random
from contextlib import closing
from random import random as draw

import gymnasium as gym
import numpy as np
import pybullet as p
import pytest
from pybullet import DIRECT, connect, stepSimulation
from pybullet_utils.bullet_client import BulletClient

from curvrl.envs import make_vec_env
from curvrl.envs.factory import make_env
from curvrl.errors import UserError


class Drop(gym.Env):
    """Pays a ball's change in height over a second. `style` is how it reaches PyBullet."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, style="module"):
        self.style, self.bullet = style, p
        if style == "client":
            self.unused, self.bullet = BulletClient(DIRECT), BulletClient(DIRECT)
        elif style == "imported":
            connect(DIRECT)
        elif style != "outside" and style != "reset" and not p.isConnected():
            self.client = p.connect(p.DIRECT)

    def reset(self, *, seed=None, options=None):
        if self.style == "reset":
            if p.isConnected():
                p.disconnect()
            p.connect(p.DIRECT)
        self.bullet.resetSimulation()
        self.bullet.setGravity(0, 0, -9.8)
        self.bullet.setTimeStep(0.025)
        self.ball = self.bullet.createMultiBody(1, self.bullet.createCollisionShape(p.GEOM_SPHERE))
        self.bullet.changeDynamics(self.ball, -1, linearDamping=0)
        self.steps, self.height = 0, 0.0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        simulate = {
            "imported": lambda: stepSimulation(),
            "position": lambda: p.stepSimulation(self.client),
            "zero": lambda: p.stepSimulation(physicsClientId=0),
        }
        simulate.get(self.style, self.bullet.stepSimulation)()
        self.steps, before = self.steps + 1, self.height
        self.height = self.bullet.getBasePositionAndOrientation(self.ball)[0][2]
        return np.zeros(1, np.float32), self.height - before, self.steps == 40, False, {}

    def close(self):
        self.bullet.disconnect()


class Dice(gym.Env):
    observation_space = gym.spaces.Box(-9, 9, (5,), float)
    action_space = gym.spaces.Discrete(2)

    def __init__(self):
        self.built = np.random.rand()

    def reset(self, *, seed=None, options=None):
        return self.step(0)[0], {}

    def step(self, action):
        draws = [self.built, draw(), random.gauss(), np.random.rand(), np.random.randn()]
        return np.array(draws), 0.0, draw() < 0.3, False, {}


FALL = -9.8 * 0.025**2 * 40 * 41 / 2  # semi-implicit Euler


def returns(env):
    env.reset()
    infos = [info for _ in range(80) for info in env.step(np.zeros((env.num_envs, 1)))[3]]
    return [info["episode"]["r"] for info in infos if "episode" in info]


@pytest.fixture
def callers_client():
    """The caller has a simulation in the default client, which must come through untouched."""
    is_ours = not p.isConnected()
    assert not is_ours or p.connect(p.DIRECT) == 0
    bodies = p.getNumBodies() if not is_ours else p.createMultiBody(1) + 1
    yield
    assert p.getNumBodies() == bodies
    if is_ours:
        assert p.getBasePositionAndOrientation(0)[0] == (0, 0, 0)
        p.disconnect()


@pytest.mark.parametrize("style", ["module", "imported", "reset", "client", "position", "zero"])
def test_each_world_has_its_own_pybullet_client(style, callers_client):
    with closing(make_vec_env(Drop, 4, workers=1, env_kwargs={"style": style})) as env:
        assert returns(env) == pytest.approx([FALL] * 8)


def test_a_single_environment_is_isolated_too(callers_client):
    with make_env(Drop) as first, make_env(Drop) as second:
        first.reset(), second.reset()
        rewards = [(first.step(0)[1], second.step(0)[1]) for _ in range(40)]
    assert np.sum(rewards, axis=0) == pytest.approx([FALL, FALL])
    assert pickle.loads(pickle.dumps(p.stepSimulation)) is p.stepSimulation


def test_a_connection_from_outside_serves_one_world_and_no_second():
    client = p.connect(p.DIRECT)
    if client == 0:  # otherwise an earlier test still holds the default client
        with closing(make_vec_env(Drop, 1, env_kwargs={"style": "outside"})) as env:
            assert returns(env) == pytest.approx([FALL] * 2)
        env = make_vec_env(Drop, 2, workers=1, env_kwargs={"style": "outside"})
        with pytest.raises(UserError, match="would share one PyBullet simulation"):
            env.reset()
        env.close()
        assert p.isConnected()
    p.disconnect(client)


def play(seed, count=3, workers=1):
    with closing(make_vec_env(Dice, count, seed, workers=workers)) as env:
        return np.array([env.reset(), *(env.step(np.zeros(count, int))[0] for _ in range(20))])


def test_each_world_has_its_own_global_generators():
    first = play(1)
    np.testing.assert_array_equal(play(1, count=1)[:, 0], first[:, 0])
    assert len(np.unique([first[:, :, 1:], play(2)[:, :, 1:]])) == 2 * first[:, :, 1:].size
    assert len(np.unique(first[:, :, 0])) == 3


def test_the_callers_generators_are_left_alone():
    def draws(between):
        random.seed(0), np.random.seed(0)
        random.gauss(), np.random.randn()  # each keeps a spare
        between()
        return random.gauss(), random.random(), np.random.randn(), np.random.rand()

    assert draws(lambda: play(1)) == draws(lambda: None)
