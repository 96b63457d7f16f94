"""Finds out how an environment uses PyBullet, by running a copy that is then thrown away."""

import copy
import sys
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from curvrl.envs.pool.shard import Shard
from curvrl.envs.worlds.client_guard import ClientUse
from curvrl.envs.worlds.clients import NotConnected, is_default_taken

#: Makes a shard with an environment for each seed.
ShardFactory = Callable[[list[int], ClientUse], Shard]
_TRIAL_STEPS = 10


def imports_pybullet(make_shard: ShardFactory) -> bool:
    """Whether making the environment imports PyBullet. Call this in a fresh worker."""
    try:
        make_shard([0], "unchecked").close()
    except NotConnected:
        return True
    return "pybullet" in sys.modules


def passes_client_ids(make_shard: ShardFactory) -> bool:
    """Whether the environment sends nothing to the default client, and behaves the same with another client as with it.

    The comparison is for queries such as `getNumJoints`, which PyBullet answers without a command.
    """
    from curvrl.envs.robots.bullet import quiet

    try:
        with quiet():
            with closing(make_shard([0], "unchecked")) as shard:
                expected = _random_steps(shard)
            if is_default_taken():  # the connection outlives the environment, as one that is opened on import does
                return False
            with closing(make_shard([0], "passes_ids")) as shard:
                return data_equivalence(_random_steps(shard), expected, exact=True) and not is_default_taken()
    except Exception:  # a process of its own is right for any environment, and a fault of its own will show there
        return False


def _random_steps(shard: Shard) -> list[Any]:
    """The observations, rewards and dones of two short episodes of random actions."""
    action_space = copy.deepcopy(shard.describe().action_space)
    action_space.seed(0)
    results = []
    for seed in (0, 1):
        results.append(shard.reset([seed], [{}])[0])
        results += [shard.step(np.array([action_space.sample()]))[:3] for _ in range(_TRIAL_STEPS)]
    return results
