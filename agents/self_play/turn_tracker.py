"""Follows whose turn it is in each copy of a game, and keeps the agents' hidden states."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from curvrl.envs.multiagent.roster import roster_of
from curvrl.envs.multiagent.turns import TURN_KEY
from curvrl.envs.worlds.base import Info


class TurnTracker:
    """The games of a VecEnv, from their present positions on.

    Attributes:
        movers: for each game, the index of the agent that is to move.
        hidden_states: `(games, agents, size)`. Each agent has its own, since it may know what others do not.
    """

    def __init__(self, env: Any, state_size: int) -> None:
        roster = roster_of(env)
        assert roster is not None
        self.n_agents = len(roster.names)
        self.movers = np.array(env.get_attr("mover"))
        self.hidden_states = np.zeros((env.num_envs, self.n_agents, state_size), np.float32)
        self._env = env.unwrapped

    @property
    def mover_hidden_states(self) -> np.ndarray:
        """`(games, size)`, as a new array."""
        return self.hidden_states[np.arange(len(self.movers)), self.movers]

    def set_mover_hidden_states(self, games: np.ndarray, states: np.ndarray) -> None:
        self.hidden_states[games, self.movers[games]] = states

    def follow(self, dones: np.ndarray, infos: Sequence[Info]) -> dict[int, np.ndarray]:
        """Take in one step of the VecEnv. Returns the agents' returns in each game that it has ended."""
        final_returns = {}
        for game, info in enumerate(infos):
            turn = info[TURN_KEY]
            for departure in turn.departures:
                self.hidden_states[game, departure.agent] = 0
            if dones[game]:
                final_returns[game] = np.array(turn.returns)
                self.hidden_states[game] = 0
                turn = self._env.reset_infos[game][TURN_KEY]
            self.movers[game] = turn.mover
        return final_returns


def margin(returns: np.ndarray, agent: int) -> float:
    """How far an agent's return lies above the best of the others. It has won if that is positive."""
    return float(returns[agent] - np.delete(returns, agent).max(initial=-np.inf))
