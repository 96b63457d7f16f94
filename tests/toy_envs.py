"""Tiny environments whose best policy is known."""

import copy
import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from curvrl.envs import Step, Worlds

ACTION_SPACES = {
    "box": spaces.Box(-1, 1, (2,)),
    "discrete": spaces.Discrete(3),
    "multi-discrete": spaces.MultiDiscrete([2, 4]),
    "multi-binary": spaces.MultiBinary(3),
}
OBSERVATION_SPACES = {
    "vector": spaces.Box(-1, 1, (2,)),
    "dict": spaces.Dict({"cue": spaces.Discrete(2), "rest": spaces.Box(-1, 1, (2,))}),
    "image": spaces.Box(0, 255, (36, 36, 1), np.uint8),
    "small-image": spaces.Box(0, 255, (7, 7, 3), np.uint8),
    "counts": spaces.Box(0, 255, (2,), np.uint8),
}


class Echo(gym.Env):
    """Shows one of two cues and rewards repeating it in every part of the action. The best return is 0."""

    def __init__(self, actions="box", observations="vector"):
        self.action_space = ACTION_SPACES.get(actions) if isinstance(actions, str) else actions
        self.observation_space = OBSERVATION_SPACES[observations]
        self.kind = observations

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._show(), {}

    def step(self, action):
        if isinstance(self.action_space, spaces.Box):
            error = np.abs(action - (self.cue - 0.5)).mean()
        else:
            error = np.mean(action != self.cue)
        return self._show(), -float(error), True, False, {"is_success": error < 0.2}

    def _show(self):
        self.cue = int(self.np_random.integers(2))
        if self.observation_space.dtype == np.uint8:
            return np.full(self.observation_space.shape, 255 * self.cue, np.uint8)
        noise = self.np_random.uniform(-0.1, 0.1, 2).astype(np.float32)
        return {"cue": self.cue, "rest": noise} if self.kind == "dict" else noise + np.float32(self.cue - 0.5)


class Stall(gym.Wrapper):
    """If $STALL_FILE is set, creates that file at the 100th step and then hangs."""

    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 100 and "STALL_FILE" in os.environ:
            Path(os.environ["STALL_FILE"]).touch()
            time.sleep(3600)
        return super().step(action)


class Clock(gym.Env):
    """Gives a reward of 1 for each of 4 steps, whatever the action. The observation is the step within the episode.

    `ending` is "terminated" or "truncated"; with any other value the episode never ends. After `fail_at` steps in
    total, `fault` occurs: "exit", "hang", "raise", or a NaN "observation" or "reward".
    """

    action_space = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Box(-9, 9, (1,))

    def __init__(self, ending="truncated", fault=None, fail_at=0):
        self.ending = ending
        self.fault = fault
        self.fail_at = fail_at
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.age += 1
        self.steps += 1
        fault = self.fault if self.steps > self.fail_at else None
        if fault == "exit":
            os._exit(3)
        if fault == "hang":
            Path("hanging").touch()
            time.sleep(600)
        if fault == "raise":
            raise KeyError("the clock broke")
        observation = np.float32([np.nan if fault == "observation" else self.age])
        is_over = self.age == 4
        reward = np.nan if fault == "reward" else 1.0
        return observation, reward, is_over and self.ending == "terminated", is_over and self.ending == "truncated", {}


class Lottery(Clock):
    """Has episodes of one step. Every fourth is a success, and only those have `is_success` in their info."""

    def step(self, action):
        self.steps += 1
        info = {} if self.steps % 4 else {"is_success": True}
        return np.float32([self.steps % 4]), float(action[0]), True, False, info


class Point(gym.Env):
    """Move a point to the origin within 8 steps. The action's range stands for speeds from -0.5 to 0.5."""

    observation_space = spaces.Box(-9, 9, (2,))

    def __init__(self, low=-1.0, high=1.0):
        self.action_space = spaces.Box(low, high, (2,))
        self.middle = (low + high) / 2
        self.width = high - low

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-1, 1, 2)
        self.age = 0
        return self.place.astype(np.float32), {}

    def step(self, action):
        assert action in self.action_space
        self.place = self.place + (action - self.middle) / self.width
        self.age += 1
        distance = float(np.linalg.norm(self.place))
        return self.place.astype(np.float32), 1 - distance, False, self.age == 8, {"distance": distance}


class Costly(Point):
    """`Point` that reports the action's L1 norm as `info["cost"]`."""

    def step(self, action):
        *rest, info = super().step(action)
        return *rest, info | {"cost": float(np.abs(action).sum())}


class Points(Worlds):
    """A batched `Point` whose observations and rewards may be rescaled, start at zero, or hold one outlier.

    `seen` scales the observations and `paid` scales the rewards. Both are zero for the first `quiet_until` steps in
    total. `outlier` puts a huge value into the third step's observations ("seen") or rewards ("paid").
    """

    action_space = spaces.Box(-1, 1, (2,))
    max_episode_steps = 8

    def __init__(self, count, seen=1.0, paid=1.0, quiet_until=0, outlier=None):
        self.count = count
        self.seen = seen
        self.paid = paid
        self.quiet_until = quiet_until
        self.outlier = outlier
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,))
        self.steps = 0
        self.places = np.zeros((count, 2))
        self.ages = np.zeros(count)
        self.random = np.random.default_rng(0)

    def reset(self, index, seed=None, options=None):
        self.places[index] = self.random.uniform(-1, 1, 2)
        self.ages[index] = 0
        gain = 1.0 if self.steps >= self.quiet_until else 0.0
        return self.places[index] * self.seen * gain, {}

    def step(self, actions):
        self.places = self.places + actions / 2
        self.ages = self.ages + 1
        self.steps += self.count
        gain = 1.0 if self.steps >= self.quiet_until else 0.0
        outlier = self.outlier if self.steps == 3 * self.count else None
        obs_spike = 1e6 if outlier == "seen" else 0.0
        reward_spike = 1e4 if outlier == "paid" else 0.0
        obs = self.places * self.seen * gain + obs_spike
        rewards = (1 - np.linalg.norm(self.places, axis=1)) * self.paid * gain - reward_spike
        return Step(obs, rewards, np.zeros(self.count, bool), self.ages >= 8)


class Cards(gym.Env):
    """Play the highest held card, from 5 to 8, in each hand. Only the action masks show which cards are held."""

    observation_space = spaces.Discrete(3, start=-1)

    def __init__(self, hands=1, vector=False):
        self.hands = hands
        self.vector = vector
        self.action_space = (
            spaces.Discrete(4, start=5) if hands == 1 else spaces.MultiDiscrete([4] * hands, start=[5] * hands)
        )
        if vector:
            self.observation_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.held = self.np_random.permuted(np.tile([True, True, False, False], (self.hands, 1)), axis=1)
        noise = self.np_random.integers(-1, 2)
        return np.float32([noise]) if self.vector else noise, {}

    def action_masks(self):
        return self.held.ravel()

    def step(self, action):
        played = np.ravel(action) - 5
        assert played.min() >= 0 and self.held[range(self.hands), played].all(), "an illegal card"
        best = 3 - self.held[:, ::-1].argmax(1)
        return self.reset()[0], float(np.mean(played == best)), True, False, {}


class Anything(gym.Env):
    """Random observations of any space, in episodes of 5 steps. It refuses an action that is not in its space."""

    def __init__(self, observations, actions, masks=None):
        self.observation_space = copy.deepcopy(observations)
        self.action_space = actions
        if masks is not None:
            self.action_masks = lambda: masks

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.age = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.age += 1
        flat_action = spaces.flatten(self.action_space, action)
        reward = float(np.sin(flat_action + np.arange(len(flat_action))).sum())
        return self.observation_space.sample(), reward, False, self.age == 5, {"cost": 1.0}


class Order(gym.Env):
    """Choose the supplier that the cue names, and a quantity of 2 + 6 times its level. The best return is 1."""

    observation_space = spaces.Dict({"market": spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, ())])})
    action_space = spaces.Dict({"supplier": spaces.Discrete(3, start=1), "quantity": spaces.Box(0, 10, (1,))})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(3)
        self.level = np.array(self.np_random.random(), np.float32)
        return {"market": (self.cue, self.level)}, {}

    def step(self, action):
        fit = 1 - abs(action["quantity"][0] - 2 - 6 * self.level) / 5
        reward = float(fit * (1 if action["supplier"] == self.cue + 1 else 0.3))
        return self.reset()[0], reward, True, False, {}


class Recall(Worlds):
    """Shows one of two cues, and rewards naming it `delay` steps later."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, count, delay=3):
        self.count = count
        self.delay = delay
        self.cues = np.zeros(count, int)
        self.ages = np.zeros(count, int)
        self.random = [np.random.default_rng() for _ in range(count)]

    def reset(self, index, seed=None, options=None):
        if seed is not None:
            self.random[index] = np.random.default_rng(seed)
        self.cues[index] = self.random[index].integers(2)
        self.ages[index] = 0
        return np.float32([2 * self.cues[index] - 1, 0]), {}

    def step(self, actions):
        self.ages += 1
        is_over = self.ages > self.delay
        obs = np.column_stack([0 * self.ages, self.ages == self.delay])
        rewards = np.where(is_over & (actions == self.cues), 1.0, 0.0)
        return Step(obs, rewards, is_over, np.zeros(self.count, bool))


class Reach(gym.Env):
    """A goal environment: move to within `info["slack"]` of a goal on a line. `compute_reward` takes no batches.

    The observation's "id" is a random number that identifies the episode.
    """

    observation_space = spaces.Dict({key: spaces.Box(-9, 9, (1,)) for key in ("achieved_goal", "desired_goal", "id")})
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal, self.id = np.float32(self.np_random.uniform(-1, 1, (3, 1)))
        self.age = 0
        return self.seen(), {}

    def seen(self):
        return {"achieved_goal": self.place, "desired_goal": self.goal, "id": self.id}

    def compute_reward(self, achieved, desired, info):
        return -float(np.linalg.norm(achieved - desired) > info["slack"])

    def compute_terminated(self, achieved, desired, info):
        return self.compute_reward(achieved, desired, info) == 0

    def step(self, action):
        self.place = self.place + np.float32(action) / 2
        self.age += 1
        info = {"slack": 0.1}
        reward = self.compute_reward(self.place, self.goal, info)
        return self.seen(), reward, reward == 0, self.age == 6, info


class Counter(gym.Env):
    """The reward is the step within the episode, and each step costs 1. Terminates once the actions add up to 5."""

    observation_space = spaces.Box(0, 99, (1,))
    action_space = spaces.Box(0, 5, (1,))

    def reset(self, *, seed=None, options=None):
        self.age = self.total = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.age += 1
        self.total += action[0]
        return np.float32([self.age]), float(self.age), self.total >= 5, False, {"cost": 1}


class Counters(Worlds):
    """A batched `Counter`."""

    observation_space = Counter.observation_space
    action_space = Counter.action_space

    def __init__(self, count):
        self.count = count
        self.envs = [Counter() for _ in range(count)]

    def reset(self, index, seed=None, options=None):
        return self.envs[index].reset()

    def step(self, actions):
        obs, *results, infos = zip(*map(Counter.step, self.envs, actions), strict=True)
        return Step(list(obs), *results, dict(enumerate(infos)))


def counter_vector(num_envs):
    return gym.vector.SyncVectorEnv([Counter] * num_envs)


class Offers(Worlds):
    """20 offers worth U(0, 1), each of which costs 1 to accept. Under a limit L the best return is L - L² / 40."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)
    max_episode_steps = 20

    def __init__(self, count):
        self.count = count
        self.random = np.random.default_rng()
        self.values = np.zeros(count, np.float32)
        self.ages = np.zeros(count, int)

    def reset(self, index, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.values[index] = self.random.random()
        self.ages[index] = 0
        return self.values[index, None].copy(), {}

    @staticmethod
    def terms(values):
        """The reward and the cost of accepting each offer."""
        return values, np.ones_like(values)

    def terminations(self, actions):
        return np.zeros(self.count, bool)

    def step(self, actions):
        rewards, costs = (actions * term for term in self.terms(self.values))
        self.values = self.random.random(self.count, np.float32)
        self.ages += 1
        infos = {index: {"cost": float(cost)} for index, cost in enumerate(costs)}
        truncations = self.ages >= (self.max_episode_steps or np.inf)
        return Step(self.values[:, None].copy(), rewards, self.terminations(actions), truncations, infos)


class Retirement(gym.Env):
    """For 20 steps: work for 1, or retire for 17, after which only resting is legal."""

    observation_space = spaces.Box(0, 1, (2,))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        self.has_retired = False
        return np.zeros(2, np.float32), {}

    def action_masks(self):
        return np.array([not self.has_retired, not self.has_retired, self.has_retired])

    def step(self, action):
        self.age += 1
        self.has_retired |= action == 1
        obs = np.float32([self.age / 20, self.has_retired])
        return obs, (1.0, 17.0, 0.0)[action], False, self.age == 20, {}


gym.register("Echo-v0", "toy_envs:Echo")
gym.register("Clock-v0", "toy_envs:Clock")
