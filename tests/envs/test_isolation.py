import pickle
import random
import sys
from contextlib import closing
from random import random as draw

import gymnasium as gym
import numpy as np
import pybullet as p
import pybullet_data
import pytest
from pybullet import DIRECT, connect, stepSimulation
from pybullet_utils.bullet_client import BulletClient

from curvrl.envs import make_vec_env
from curvrl.envs.factory import make_env
from curvrl.errors import UserError


class Drop(gym.Env):
    """A ball falls for a second, and the reward is its change in height. `style` is how it calls PyBullet."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, style="module"):
        self.style = style
        self.bullet = p
        if style == "client":
            self.unused = BulletClient(DIRECT)
            self.bullet = BulletClient(DIRECT)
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
        self.steps = 0
        self.height = 0.0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        simulate = {
            "imported": lambda: stepSimulation(),
            "position": lambda: p.stepSimulation(self.client),
            "zero by position": lambda: p.stepSimulation(0),
            "copied": lambda: stepSimulation(),
            "zero": lambda: p.stepSimulation(physicsClientId=0),
        }
        simulate.get(self.style, self.bullet.stepSimulation)()
        self.steps += 1
        before = self.height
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


@pytest.mark.parametrize("style", ["module", "imported", "reset", "client", "position", "zero", "zero by position"])
def test_each_env_has_its_own_pybullet_client(style, callers_client):
    with closing(make_vec_env(Drop, 4, workers=1, env_kwargs={"style": style})) as env:
        assert returns(env) == pytest.approx([FALL] * 8)


def test_a_single_environment_is_isolated_too(callers_client):
    with make_env(Drop) as first, make_env(Drop) as second:
        first.reset(), second.reset()
        rewards = [(first.step(0)[1], second.step(0)[1]) for _ in range(40)]
    assert np.sum(rewards, axis=0) == pytest.approx([FALL, FALL])
    assert p.stepSimulation is stepSimulation and sys.getprofile() is None


@pytest.mark.parametrize("style", ["copied", "imported"])
def test_from_imported_function_is_refused_before_it_reaches_another_simulation(style, callers_client):
    p.setGravity(0, 0, -1)
    refusal = pytest.raises(UserError, match=r"own name for (stepSimulation|connect)")
    with refusal, make_env(Drop, style=style) as env:
        env.reset(), env.step(0)


def test_from_imported_function_works_with_an_explicit_client_id(callers_client):
    class Named(Drop):
        def step(self, action):
            stepSimulation(physicsClientId=self.client)
            return self.observation_space.sample(), p.getBasePositionAndOrientation(self.ball)[0][2], True, False, {}

    with closing(make_vec_env(Named, 2, workers=1)) as env:
        assert returns(env) == pytest.approx([-9.8 * 0.025**2] * 160)


def test_from_imports_are_routed_in_a_file_loaded_by_name(tmp_path, monkeypatch, callers_client):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "starred.py").write_text(
        "import gymnasium as gym\nfrom pybullet import *\n"
        "class Counted(gym.Env):\n"
        "    observation_space = action_space = gym.spaces.Discrete(9)\n"
        "    def __init__(self): connect(DIRECT)\n"
        "    def reset(self, seed, options): return createMultiBody(1), {'step': stepSimulation}\n"
    )
    with make_env(f"{tmp_path}/starred.py:Counted") as first, make_env(f"{tmp_path}/starred.py:Counted") as second:
        assert [env.reset()[0] for env in (first, second, first)] == [0, 0, 1]
        assert pickle.loads(pickle.dumps(first.reset()[1]["step"])) is stepSimulation


class Pole(gym.Env):
    """Uses the calls of PyBullet's that take no client."""

    observation_space = gym.spaces.Box(-99, 99, (9,), float)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, pose, motor):
        self.pose = pose
        self.motor = motor

    def reset(self, *, seed=None, options=None):
        if not p.isConnected():
            p.connect(p.DIRECT)
        p.resetSimulation()
        body = p.loadURDF(f"{pybullet_data.getDataPath()}/cartpole.urdf", *self.pose)
        p.setJointMotorControl(body, 0, *self.motor)
        for _ in range(5):
            p.stepSimulation()
        position, orientation = p.getBasePositionAndOrientation(body)
        return np.array([p.getNumBodies(), *position, *orientation, p.getJointState(body, 0)[0]]), {}


@pytest.mark.parametrize(
    "pose, motor",
    [
        ((1, 2, 3.0), (p.POSITION_CONTROL, 1.0)),
        ((1, 2, 3, 0, 0.6, 0, 0.8), (p.POSITION_CONTROL, 1.0, 9000.0, 0.02)),
        (((1, 2, 3),), (p.VELOCITY_CONTROL, 1.0, 5.0)),
        ((), (p.VELOCITY_CONTROL, 1.0, 900.0, 0.5)),
        ((), (p.TORQUE_CONTROL, 500.0)),
        ((), (p.POSITION_CONTROL, 1.0, 0.3, 9000.0, 0.02, 0.5)),
    ],
)
def test_obsolete_pybullet_calls_reach_each_env(pose, motor):
    with closing(make_vec_env(Pole, 3, workers=1, env_kwargs={"pose": pose, "motor": motor})) as env:
        observations = env.reset()
    assert observations[0, 0] == 1 and observations[0, -1] > 0 and (observations == observations[0]).all()
    if not p.isConnected():  # otherwise an earlier test still holds the default client
        np.testing.assert_array_equal(observations[0], Pole(pose, motor).reset()[0])
        p.disconnect()


def test_pybullet_is_not_patched_for_gymnasiums_environments(monkeypatch):
    connect_functions = []
    monkeypatch.setattr(gym.Env, "reset", lambda *_, **__: connect_functions.append(p.connect))
    with closing(make_vec_env("CartPole-v1")) as env:
        env.reset()
    assert connect_functions == [connect]


def test_an_outside_connection_serves_only_one_env():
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


def test_each_env_has_its_own_global_generators():
    first = play(1)
    np.testing.assert_array_equal(play(1, count=1)[:, 0], first[:, 0])
    assert len(np.unique([first[:, :, 1:], play(2)[:, :, 1:]])) == 2 * first[:, :, 1:].size
    assert len(np.unique(first[:, :, 0])) == 3


def test_the_callers_generators_are_left_alone():
    def draws(between):
        random.seed(0), np.random.seed(0)
        random.gauss(), np.random.randn()  # each caches a second Gaussian
        between()
        return random.gauss(), random.random(), np.random.randn(), np.random.rand()

    assert draws(lambda: play(1)) == draws(lambda: None)


class Late(gym.Env):
    """Observes 0 for 150 steps, and `draws()` after that."""

    observation_space = gym.spaces.Box(0, 1, (), float)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, draws):
        self.draws = draws
        self.age = 0

    def reset(self, *, seed=None, options=None):
        return 0.0, {}

    def step(self, action):
        self.age += 1
        return self.draws() if self.age > 150 else 0.0, 0.0, False, False, {}


def late_draws(draws, count):
    with closing(make_vec_env(Late, count, 0, workers=1, env_kwargs={"draws": draws})) as env:
        env.reset()
        return np.array([env.step(np.zeros(count, int))[0] for _ in range(154)])[150:]


@pytest.mark.parametrize("draws", [lambda: random.random(), draw, lambda: np.random.rand()])
def test_an_env_that_draws_only_late_has_its_own_stream_too(draws):
    np.testing.assert_array_equal(late_draws(draws, 3)[:, :2], late_draws(draws, 2))
    assert len(np.unique(late_draws(draws, 3))) == 12


def test_hidden_late_draws_are_reproducible_and_isolated_once_detected():
    def hidden():
        return sys.modules["ran" + "dom"].uniform(0, 1)

    first = late_draws(hidden, 3)
    np.testing.assert_array_equal(late_draws(hidden, 3), first)
    np.testing.assert_array_equal(late_draws(hidden, 2)[1:], first[1:, :2])
    assert len(np.unique(first)) == 12


def test_an_env_that_seeds_random_itself_gets_that_seeds_numbers():
    class Seeding(Late):
        def reset(self, *, seed=None, options=None):
            random.seed(7)
            return 0.0, {}

        def step(self, action):
            return [random.gauss, random.random, lambda: 0.0][action](), 0.0, False, False, {}

    actions = np.random.default_rng(0).integers(3, size=900)  # past the end of the generator's first block
    with closing(make_vec_env(Seeding, 2, workers=1, env_kwargs={"draws": None})) as env:
        env.reset()
        observations = [env.step(np.array([action, 1]))[0][0] for action in actions]
    alone = Seeding(None)
    alone.reset()
    assert observations == [alone.step(action)[0] for action in actions]


def test_isolation_is_turned_off_while_an_env_uses_no_global_generator(monkeypatch):
    with closing(make_vec_env(Late, 2, 0, workers=1, env_kwargs={"draws": lambda: np.sqrt(0.25)})) as env:
        env.reset()
        for _ in range(150):
            env.step(np.zeros(2, int))
        with monkeypatch.context() as patch:
            patch.delattr(np.random, "set_bit_generator")
            assert env.step(np.zeros(2, int))[0].tolist() == [0.5, 0.5]
        env.set_attr("draws", lambda: np.random.rand())
        np.testing.assert_array_equal(env.step(np.zeros(2, int))[0], late_draws(np.random.rand, 2)[0])
