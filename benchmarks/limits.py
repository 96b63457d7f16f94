"""How fast environments step with nothing to learn, under random actions, on all cores."""

import multiprocessing
import time
from contextlib import closing
from unittest import mock

import gymnasium as gym
import numpy as np
from record import ROBOTS

from curvrl.common.processes import usable_cores
from curvrl.envs.making.makers import find_factory
from curvrl.envs.pool.placement import make_shard
from curvrl.envs.robots.bullet import pybullet

WORLDS = 8  # in each process
STEPS = 800  # in each process


def physics(env):
    """`stepSimulation` alone."""
    simulate = pybullet.stepSimulation
    spent = []

    def timed(world):
        started = time.perf_counter()
        simulate(world)
        spent.append(time.perf_counter() - started)

    with closing(make_shard(find_factory(env, {}), range(WORLDS))) as shard:
        shard.reset(range(WORLDS), [{}] * WORLDS)
        with mock.patch.object(pybullet, "stepSimulation", timed):
            for actions in np.random.default_rng(0).normal(0, 0.6, (STEPS, WORLDS, *shard.spaces()[1].shape)):
                shard.step(actions)
    return len(spent) / sum(spent)


def gymnasium(env):
    return _vector_rate(gym.make_vec(env, WORLDS, "sync"))


def envpool(env):
    import envpool

    return _vector_rate(envpool.make_gymnasium(env, num_envs=WORLDS, num_threads=1))


def _vector_rate(vector):
    with closing(vector):
        vector.reset()
        actions = np.array([[vector.single_action_space.sample() for _ in range(WORLDS)] for _ in range(STEPS)])
        started = time.perf_counter()
        for step_actions in actions:
            vector.step(step_actions)
        return STEPS * WORLDS / (time.perf_counter() - started)


def stepping_rates(env):
    with multiprocessing.get_context("spawn").Pool(usable_cores()) as pool:
        ways = (physics,) if env in ROBOTS else (gymnasium, envpool)
        return {way.__name__: round(sum(pool.map(way, [env] * usable_cores(), 1))) for way in ways}
