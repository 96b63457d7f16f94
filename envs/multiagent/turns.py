"""A turn-based game as one Gymnasium environment, in which a step is a move of whichever agent's turn it is."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

from curvrl.envs.multiagent.game import GameAdapter
from curvrl.envs.worlds.base import MASK_KEY, Info, Start
from curvrl.envs.worlds.batches import number
from curvrl.errors import require

#: The key of each reset's and step's info that holds its `Turn`.
TURN_KEY = "curvrl.turn"
#: The key of a game's last info that holds the picture of its final position, with `keeps_last_frame`.
LAST_FRAME_KEY = "curvrl.last_frame"


class Departure(NamedTuple):
    """The end of one agent's episode. `observation` and `mask` are its last, or None if the game gives none."""

    agent: int
    terminated: bool
    observation: Any
    mask: Any


class Turn(NamedTuple):
    """What has happened up to the next move. Agents are given by their index.

    Attributes:
        mover: the agent that is to move, or None if the game is over.
        rewards: for the mover and each agent that has left, all that it has received since its own last move.
        returns: all that each agent has received in this game.
    """

    mover: int | None
    rewards: dict[int, float]
    departures: list[Departure]
    returns: list[float]


class TurnTaking(GameAdapter):
    """Adapts an `AECEnv`. The observation and the info are the mover's, and the reward is the first agent's.

    Attributes:
        mover: the index of the agent that is to move.
        keeps_last_frame: whether to draw a game's final position, which a VecEnv's automatic reset would hide.
    """

    def __init__(self, game: Any) -> None:
        super().__init__(game)
        self.keeps_last_frame = False
        self._read_returns: list[float] = []  # the sums of the rewards that `last()` has given to each agent
        self._returns: list[float] = []  # the same, with the rewards since then
        self.mover: int | None = None
        self._indices = {name: index for index, name in enumerate(self.names)}
        self._observation: Any = None

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> Start:
        self.game.reset(seed=seed, options=options)
        self._read_returns = [0.0] * len(self.names)
        self._returns = [0.0] * len(self.names)
        info = self._go_to_next_move()
        require(self.mover is not None, f"{self.game} is over before any agent has moved.")
        return self._observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        self._game_step(action)
        for name, reward in self.game.rewards.items():
            self._returns[self._indices[name]] += number(reward, "reward")
        info = self._go_to_next_move()
        turn = info[TURN_KEY]
        is_over = turn.mover is None
        if is_over and self.keeps_last_frame:
            info[LAST_FRAME_KEY] = self.render()
        terminated = is_over and all(departure.terminated for departure in turn.departures)
        return self._observation, turn.rewards.get(0, 0.0), terminated, is_over and not terminated, info

    def _go_to_next_move(self) -> Info:
        """Pass the empty turns that PettingZoo gives to agents whose episodes have ended, and return the info."""
        game = self.game
        self.mover = None
        rewards = {}
        departures = []
        info: Info = {}
        while game.agents and self.mover is None:
            agent = self._indices[game.agent_selection]
            observation, reward, terminated, truncated, info = game.last()
            rewards[agent] = number(reward, "reward")
            self._read_returns[agent] += rewards[agent]
            self._returns[agent] = self._read_returns[agent]
            if observation is not None:
                self._observation = observation
            if terminated or truncated:
                holder = observation if isinstance(observation, Mapping) and MASK_KEY in observation else info
                departures.append(Departure(agent, bool(terminated), *deepcopy((observation, holder.get(MASK_KEY)))))
                self._game_step(None)
            else:
                self.mover = agent
        return {**info, TURN_KEY: Turn(self.mover, rewards, departures, list(self._returns))}
