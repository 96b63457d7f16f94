"""Small PettingZoo environments whose transitions and best play are known."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class SameSpaces:
    metadata = {"render_modes": []}  # noqa: RUF012

    def observation_space(self, agent):
        return self.observations

    def action_space(self, agent):
        return self.actions


class Relay(SameSpaces, ParallelEnv):
    """`a` is truncated after 4 steps, `b` terminates after 2, and `c` joins after 1 and is truncated with `a`.

    An agent sees only the time. It earns 1 for naming its own index, plus a tenth of the time.
    """

    possible_agents = ("a", "b", "c")
    observations = spaces.Box(0, 4, (1,))
    actions = spaces.Discrete(3)
    bonus = 0.1

    def reset(self, seed=None, options=None):
        self.agents = ["a", "b"]
        self.time = 0
        return {agent: np.float32([0]) for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions):
        assert sorted(actions) == self.agents
        rewards = {
            name: float(action == "abc".index(name)) + self.bonus * self.time for name, action in actions.items()
        }
        self.time += 1
        self.agents = {1: ["a", "b", "c"], 2: ["a", "c"], 3: ["a", "c"], 4: []}[self.time]
        involved = {*actions, *self.agents}
        observations = {agent: np.float32([self.time]) for agent in involved}
        terminations = {agent: agent == "b" and self.time == 2 for agent in involved}
        truncations = dict.fromkeys(involved, self.time == 4)
        return observations, rewards, terminations, truncations, {agent: {} for agent in involved}

    def state(self):
        return np.float32([self.time, len(self.agents)])


class Unequal(Relay):
    def action_space(self, agent):
        return spaces.Discrete(3 if agent != "c" else 4)


class Endless(Relay):
    """`a` and `b` earn 1 at every step, and `c` never joins."""

    def step(self, actions):
        ones = dict.fromkeys(self.agents, 1)
        zeros = dict.fromkeys(self.agents, 0)
        infos = {agent: {"is_success": agent == "b"} for agent in self.agents}
        return dict.fromkeys(self.agents, np.float32([0])), ones, zeros, zeros, infos


class Turns(SameSpaces, AECEnv):
    """The bookkeeping of a game in which the agents move in a circle. `play` sets the rewards and the ends."""

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}
        self.agent_selection = self.agents[0]
        self.start(seed)

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        self._cumulative_rewards[agent] = 0
        self._clear_rewards()
        self.play(agent, action)
        self._accumulate_rewards()
        later = self.agents[self.agents.index(agent) + 1 :] + self.agents
        self.agent_selection = next((name for name in later if not self.terminations[name]), later[0])
        self._deads_step_first()


class Nim(Turns):
    """Take 1 to 3 of up to 10 stones, and win by taking the last. The winning move leaves a multiple of 4."""

    possible_agents = ("first", "second")
    observations = spaces.Dict(observation=spaces.Discrete(11), action_mask=spaces.MultiBinary(3))
    actions = spaces.Discrete(3)

    def start(self, seed):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.stones = self.rng.integers(5, 11)

    def observe(self, agent):
        return {"observation": self.stones, "action_mask": np.int8(np.arange(1, 4) <= self.stones)}

    def play(self, agent, action):
        assert action < self.stones
        self.stones -= action + 1
        if not self.stones:
            self.rewards = {name: 1 if name == agent else -1 for name in self.agents}
            self.terminations = dict.fromkeys(self.agents, True)


def best_nim_move(observation):
    return max(observation["observation"] % 4 - 1, 0)


def always_zero(observation):
    return 0


class Ledger(Turns):
    """Move `t` pays each agent `i` that is still in the game `(i + 1) * 2**t`. An agent sees the time and its index.

    Agent 1 terminates with move 4, and the others are truncated with move 7. The mask, in the info, forbids `t % 3`.
    """

    possible_agents = (0, 1, 2)
    observations = spaces.Box(0, 8, (2,))
    actions = spaces.Discrete(3)

    def start(self, seed):
        self.time = 0
        self.show_masks()

    def observe(self, agent):
        return np.float32([self.time, agent])

    def play(self, agent, action):
        assert action != self.time % 3
        self.rewards = {name: (name + 1) * 2**self.time for name in self.agents}
        if self.time == 4:
            self.terminations[1] = True
        if self.time == 7:
            self.truncations = dict.fromkeys(self.agents, True)
        self.time += 1
        self.show_masks()

    def show_masks(self):
        self.infos = {agent: {"action_mask": np.arange(3) != self.time % 3} for agent in self.agents}


class EarlyExit(Ledger):
    """Agent 0 is out after its first move, and the game lasts 40."""

    observations = spaces.Box(0, 40, (2,))

    def play(self, agent, action):
        self.time += 1
        self.rewards[agent] = action
        self.terminations = {name: name == 0 or self.time == 40 for name in self.agents}
        self.show_masks()


class InOrder:
    """An opponent for `Ledger` that fails if it is shown the moves of several games at once."""

    time = 0

    def predict(self, observation, action_masks):
        assert observation[0] > self.time or (observation[0] <= 1 and self.time in (0, 6, 7))
        self.time = observation[0]
        return np.argmax(action_masks), None


class Together(SameSpaces, ParallelEnv):
    """Two agents, each in a Gymnasium environment of its own."""

    possible_agents = ("left", "right")

    def __init__(self, make_env):
        self.envs = {agent: make_env() for agent in self.possible_agents}
        self.observations = self.envs["left"].observation_space
        self.actions = self.envs["left"].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        starts = [env.reset(seed=seed and seed + index) for index, env in enumerate(self.envs.values())]
        return tuple(dict(zip(self.agents, column, strict=True)) for column in zip(*starts, strict=True))

    def step(self, actions):
        steps = [env.step(actions[agent]) for agent, env in self.envs.items()]
        return tuple(dict(zip(self.agents, column, strict=True)) for column in zip(*steps, strict=True))


class InTurns(Turns):
    """Two agents that take turns in one Gymnasium environment. Each earns the rewards of its own steps."""

    possible_agents = ("left", "right")

    def __init__(self, make_env):
        self.env = make_env()
        self.observations = self.env.observation_space
        self.actions = self.env.action_space
        if hasattr(self.env, "action_masks"):
            self.action_masks = self.env.action_masks

    def start(self, seed):
        self.observation, _ = self.env.reset(seed=seed)

    def observe(self, agent):
        return self.observation

    def play(self, agent, action):
        self.observation, self.rewards[agent], _, truncated, _ = self.env.step(action)
        self.truncations = dict.fromkeys(self.agents, truncated)
