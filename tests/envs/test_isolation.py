import os
import random
import sys
import threading
from contextlib import closing
from random import random as draw

import gymnasium as gym
import numpy as np
import pybullet as p
import pybullet_data
import pytest
from pybullet import DIRECT, connect, stepSimulation
from pybullet_utils.bullet_client import BulletClient

from curvrl.envs import RobotWorlds, make_vec_env
from curvrl.envs.factory import make_env
from curvrl.envs.pool import placement
from curvrl.envs.worlds import clients
from curvrl.envs.worlds.normalisers import bypass_normalisers
from curvrl.errors import UserError


class Drop(gym.Env):
    """A ball falls for a second, and the reward is its change in height.

    `connects` is where it connects: "init", "reset" (the first), "every reset" or "nowhere". With `has_id`
    its calls name the client, except that of the function `forgets`.
    """

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))
    gravity = -9.8

    def __init__(self, connects="init", has_id=False, forgets=None):
        self.connects = connects
        self.has_id = has_id
        self.forgets = forgets
        self.process = os.getpid()
        self.client = connect(DIRECT) if connects == "init" else None

    def call(self, name, *arguments, **keywords):
        client = {"physicsClientId": self.client} if self.has_id and name != self.forgets else {}
        return getattr(p, name)(*arguments, **keywords, **client)

    def reset(self, *, seed=None, options=None):
        if self.connects == "every reset" and self.client is not None:
            self.call("disconnect")
        if self.connects == "every reset" or (self.connects == "reset" and self.client is None):
            self.client = connect(DIRECT)
        self.call("resetSimulation")
        self.call("setGravity", 0, 0, self.gravity)
        self.call("setTimeStep", 0.025)
        self.ball = self.call("createMultiBody", 1, self.call("createCollisionShape", p.GEOM_SPHERE))
        self.call("changeDynamics", self.ball, -1, linearDamping=0)
        self.steps = 0
        self.height = 0.0
        return np.float32([self.call("getNumBodies")]), {}

    def step(self, action):
        self.call("stepSimulation")
        self.steps += 1
        if self.steps == 30:
            self.call("performCollisionDetection")
        before = self.height
        self.height = self.call("getBasePositionAndOrientation", self.ball)[0][2]
        return np.zeros(1, np.float32), self.height - before, self.steps == 40, False, {}

    def close(self):
        if self.client is not None:
            self.call("disconnect")

    def count_bodies(self):
        return self.call("getNumBodies")


class ClientDrop(Drop):
    """Has a `BulletClient`, as panda-gym does, and leaves it to disconnect itself."""

    def __init__(self):
        super().__init__("nowhere")
        self.bullet = BulletClient(DIRECT)

    def call(self, name, *arguments, **keywords):
        return getattr(self.bullet, name)(*arguments, **keywords)


def unpicklable(make):
    lock = threading.Lock()
    return lambda: lock and make()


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


def processes(env):
    return set(env.get_attr("process"))


@pytest.fixture(autouse=True)
def leaves_no_connection():
    assert not p.isConnected()
    before = clients.open_clients()
    yield
    assert clients.open_clients() <= before


@pytest.fixture
def callers_client():
    """The caller has a simulation in the default client, which must come through untouched."""
    assert p.connect(p.DIRECT) == 0
    p.setGravity(0, 0, -1)
    p.createMultiBody(1)
    yield
    assert p.getNumBodies() == 1 and p.getBasePositionAndOrientation(0)[0] == (0, 0, 0)
    p.disconnect()


@pytest.mark.parametrize("connects, workers", [("init", 1), ("every reset", 2)])
def test_each_copy_that_uses_the_default_client_has_a_process(connects, workers):
    with closing(make_vec_env(Drop, workers + 1, workers=workers, env_kwargs={"connects": connects})) as env:
        assert returns(env) == pytest.approx([FALL] * 2 * env.num_envs)
        assert len(processes(env) - {os.getpid()}) == env.num_envs
    assert p.stepSimulation is stepSimulation


def test_copies_that_move_at_their_first_reset_keep_what_was_done_to_them():
    options = {"env_kwargs": {"connects": "reset"}, "wrapper_class": gym.wrappers.NormalizeReward}
    with closing(make_vec_env(Drop, 2, workers=1, **options)) as env:
        env.set_attr("gravity", -4.9, indices=1)
        bypass_normalisers(env)
        env.reset()
        assert sum(env.step(np.zeros((2, 1)))[1] for _ in range(40)) == pytest.approx([FALL, FALL / 2])


@pytest.mark.parametrize("make", [ClientDrop, lambda: Drop("init", True), lambda: Drop("reset", True)])
def test_copies_that_pass_the_id_share_this_process_and_need_no_pickling(make):
    with closing(make_vec_env(unpicklable(make), 3, workers=1)) as env:
        assert returns(env) == pytest.approx([FALL] * 6)
        assert processes(env) == {os.getpid()} and not p.isConnected()


def test_the_reference_tasks_share_a_process(monkeypatch):
    monkeypatch.delattr(placement, "start_workers")
    with closing(make_vec_env("ReacherBulletEnv-v0", 2, workers=1)) as env:
        env.reset()


@pytest.mark.parametrize("forgets", ["setGravity", "changeDynamics", "getNumBodies", "stepSimulation"])
def test_one_call_without_the_id_needs_a_process_for_each_copy(forgets):
    with pytest.raises(UserError, match=r"each copy needs a process of its own.*can be pickled"):
        make_vec_env(unpicklable(lambda: Drop("init", True, forgets)), 2, workers=1)


def test_a_call_without_the_id_that_the_trial_misses_is_refused():
    options = {"has_id": True, "forgets": "performCollisionDetection"}
    env = make_vec_env(Drop, 2, workers=1, env_kwargs=options)
    with closing(env), pytest.raises(UserError, match="pass its physicsClientId in every call"):
        returns(env)


def test_a_connection_after_the_first_reset_is_refused():
    class Tardy(Dice):
        def step(self, action):
            if action:
                connect(DIRECT)
            return super().step(action)

    with closing(make_vec_env(Tardy, 2, workers=1)) as env:
        env.reset()
        with pytest.raises(UserError, match="after its first reset"):
            env.step(np.array([1, 0]))
    p.disconnect()


def test_one_copy_has_the_default_client_here_and_frees_it():
    class Untidy(Drop):
        def close(self):
            pass

    with closing(make_vec_env(Untidy)) as env:
        assert returns(env) == pytest.approx([FALL] * 2) and processes(env) == {os.getpid()}


def test_an_env_keeps_off_a_client_that_was_connected_after_it_was_made():
    with closing(make_vec_env(Drop, env_kwargs={"connects": "reset"})) as env:
        p.connect(p.DIRECT)
        assert returns(env) == pytest.approx([FALL] * 2) and p.getNumBodies() == 0
    p.disconnect()


def test_a_single_env_keeps_off_the_callers_client(callers_client):
    with make_env(Drop) as env:
        env.unwrapped.gravity = -4.9
        env.reset()
        assert sum(env.step(np.zeros(1))[1] for _ in range(40)) == pytest.approx(FALL / 2)
        assert env.get_wrapper_attr("count_bodies")() == 1 and not env.has_wrapper_attr("action_masks")


def test_the_callers_client_moves_no_env_that_has_nothing_to_do_with_pybullet(callers_client):
    class Plain(gym.Env):  # pickled by value, so a worker need not import this file
        observation_space = action_space = gym.spaces.Discrete(2)

        def __init__(self):
            self.process = os.getpid()

    with closing(make_vec_env(Plain, 2, workers=1)) as env:
        assert processes(env) == {os.getpid()}
    with pytest.raises(UserError, match="Disconnect it first"):
        make_vec_env(unpicklable(Drop), 2, workers=1)


def test_the_scripts_connection_serves_only_one_env():
    p.connect(p.DIRECT)
    with closing(make_vec_env(Drop, env_kwargs={"connects": "nowhere"})) as env:
        assert returns(env) == pytest.approx([FALL] * 2)
        second = make_vec_env(Drop, env_kwargs={"connects": "nowhere"})
        with closing(second), pytest.raises(UserError, match="would share one PyBullet simulation"):
            second.reset()
    p.disconnect()


def test_a_robots_call_without_the_id_is_refused():
    class Careless(RobotWorlds):
        model = "cartpole.urdf"
        fixed_base = True
        strength = 5

        def observe(self):
            return self.angles + p.getBasePositionAndOrientation(self.body)[0][0]

        def reward(self, actions):
            return self.speeds[:, 0]

    with pytest.raises(UserError, match=r"self.clients\[index\]"):
        make_vec_env(Careless, 2, workers=1).reset()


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


def test_obsolete_pybullet_calls_reach_each_env():
    options = {"pose": (1, 2, 3, 0, 0.6, 0, 0.8), "motor": (p.POSITION_CONTROL, 1.0, 9000.0, 0.02)}
    with closing(make_vec_env(Pole, 2, workers=1, env_kwargs=options)) as env:
        observations = env.reset()
    assert observations[0, 0] == 1 and observations[0, -1] > 0
    np.testing.assert_array_equal(observations, [Pole(**options).reset()[0]] * 2)
    p.disconnect()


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


@pytest.mark.parametrize(
    "draws", [lambda: random.random(), draw, lambda: np.random.rand(), lambda: sys.modules["ran" + "dom"].random()]
)
def test_an_env_that_draws_only_late_has_its_own_stream_too(draws):
    np.testing.assert_array_equal(late_draws(draws, 3)[:, :2], late_draws(draws, 2))
    assert len(np.unique(late_draws(draws, 3))) == 12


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


def test_a_function_that_is_set_on_gymnasiums_wrapper_gets_its_own_stream():
    def rewards(count):
        options = {"wrapper_class": gym.wrappers.ClipReward, "wrapper_kwargs": {"max_reward": 1}}
        with closing(make_vec_env("CartPole-v1", count, 0, workers=1, **options)) as env:
            env.reset()
            env.set_attr("func", lambda _: draw())
            return [env.step(np.zeros(count, int))[1][0] for _ in range(3)]

    assert rewards(1) == rewards(2)
