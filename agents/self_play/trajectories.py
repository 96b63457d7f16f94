"""Sorts the moves of interleaved agents into each agent's own episodes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from curvrl.agents.recipe.constants import SELF_PLAY
from curvrl.envs.pool.rollout import Rollout
from curvrl.envs.worlds.base import Info
from curvrl.envs.worlds.batches import map_arrays

#: The index of a game, and that of an agent in it.
Seat = tuple[int, int]


@dataclass(slots=True)
class Move:
    """One agent's move. It leads to that agent's next observation.

    Attributes:
        state, next_state: the agent's hidden state before and after it.
        reward: all that the agent receives until it moves again.
        ending: the last info, if the agent's episode ends before it moves again.
        lacks_outcome: if so, the move is no transition, and only gives the one before its next observation.
    """

    observation: Any
    state: np.ndarray
    next_state: np.ndarray
    action: np.ndarray
    log_prob: float
    mask: np.ndarray | None
    reward: float = 0.0
    ending: Info | None = None
    lacks_outcome: bool = False


class Trajectories:
    """Holds each agent's moves until its episode has ended, so that returns and hidden states run through it."""

    def __init__(self) -> None:
        self._open: dict[Seat, list[Move]] = {}
        self._ready: list[Move] = []

    @property
    def has_transition(self) -> bool:
        """Whether any move has its outcome, and so there is something to learn from."""
        return self._has_ready_transition or any(len(moves) > 1 for moves in self._open.values())

    @property
    def _has_ready_transition(self) -> bool:
        return not all(move.lacks_outcome for move in self._ready)

    def add(self, seat: Seat, move: Move) -> None:
        self._open.setdefault(seat, []).append(move)

    def reward(self, seat: Seat, amount: float) -> None:
        if seat in self._open:
            self._open[seat][-1].reward += amount

    def end(self, seat: Seat, ending: Info) -> None:
        if moves := self._open.pop(seat, None):
            moves[-1].ending = ending
            self._ready += moves

    def abandon(self, seat: Seat) -> None:
        """End an episode whose last move will never get an outcome."""
        if moves := self._open.pop(seat, None):
            moves[-1].lacks_outcome = True
            self._ready += moves

    def take_rollout(self) -> Rollout:
        """The episodes that have ended, one after another, as the rollout of a single environment.

        Long episodes give their moves so far, and so do all if none has ended.
        """
        longest_wait = SELF_PLAY.longest_held_moves if self._has_ready_transition else 0
        for seat, moves in list(self._open.items()):
            if len(moves) > longest_wait:
                pending = replace(moves[-1])
                self.abandon(seat)
                self.add(seat, pending)
        moves = self._ready
        self._ready = []

        def column(values: list[Any], dtype: Any = None) -> np.ndarray:
            return np.array(values, dtype)[:, None]

        observations = [move.observation for move in (*moves, moves[-1])]
        return Rollout(
            observations=map_arrays(lambda *parts: column(list(parts)), *observations),
            states=column([moves[0].state, *(move.next_state for move in moves)]),
            actions=column([move.action for move in moves]),
            log_probs=column([move.log_prob for move in moves], np.float32),
            rewards=column([0 if move.lacks_outcome else move.reward for move in moves], np.float32),
            dones=column([move.ending is not None for move in moves]),
            idle=column([move.lacks_outcome for move in moves]),
            masks=None if moves[0].mask is None else column([move.mask for move in moves]),
            infos=None,
            endings=[(step, 0, move.ending) for step, move in enumerate(moves) if move.ending is not None],
        )
