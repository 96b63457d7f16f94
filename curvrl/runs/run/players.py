"""Who chooses the actions of an evaluation: the policy alone, as a team, or in turn with an opponent."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from curvrl.agents.agent import Agent
from curvrl.agents.imitation import teachers
from curvrl.agents.imitation.names import code_named, find_path
from curvrl.agents.policy.policy import Policy
from curvrl.agents.policy.predicting import predict
from curvrl.agents.self_play.opponents import RandomActor
from curvrl.agents.self_play.turn_tracker import TurnTracker, margin
from curvrl.envs.making.names import find_callable, load_module
from curvrl.envs.worlds.base import Info
from curvrl.envs.worlds.batches import map_arrays, row
from curvrl.errors import require

#: From an observation, a hidden state, whether this is the agent's first move, and any mask, to an action and a state.
Player = Callable[[Any, Any, bool, np.ndarray | None], tuple[Any, Any]]
#: Makes the player for one copy of the game, so that it may keep what it likes between its moves.
Opponent = Callable[[], Player]


class Solo:
    """The policy takes the deterministic action in every row."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._state: Any = None
        self._starts: np.ndarray | None = None

    def act(self, observations: Any, masks: np.ndarray | None) -> np.ndarray:
        actions, self._state = predict(self._policy, observations, self._state, self._starts, True, masks)
        return actions

    def follow(self, dones: np.ndarray, infos: Sequence[Info]) -> None:
        self._starts = dones | np.array([info.get("idle") is True for info in infos])


class Team(Solo):
    """The policy plays every agent of a game with simultaneous moves."""

    def follow(self, dones: np.ndarray, infos: Sequence[Info]) -> None:
        """Replace the agents' `info["episode"]` by one for each finished game."""
        super().follow(dones, infos)
        for info in infos:
            if game := info.pop("episode", {}).get("game"):
                info["episode"] = game


class Match:
    """In each game the policy plays one agent, and the opponent plays the others.

    Args:
        env: the games, which have just been reset.
        opponent: None for the random player.
        seeds: of the random player, one for each copy of the game.
        first_agents: the agent that the policy plays first in each copy. In each further game it plays the next.
    """

    def __init__(
        self, policy: Policy, env: Any, opponent: Opponent | None, seeds: Sequence[int], first_agents: Sequence[int]
    ) -> None:
        self._policy = policy
        self._turns = TurnTracker(env, policy.state_size)
        self._policy_agents = np.array(first_agents) % self._turns.n_agents
        self._opponents = [opponent() if opponent else _random_player(policy, seed) for seed in seeds]
        self._opponent_states: list[dict[int, Any]] = [{} for _ in seeds]  # by game and agent

    def act(self, observations: Any, masks: np.ndarray | None) -> np.ndarray:
        policy = self._policy
        turns = self._turns
        actions, state = predict(policy, observations, (turns.mover_hidden_states,), None, True, masks)
        turns.set_mover_hidden_states(np.arange(len(actions)), state[0])
        for game in np.flatnonzero(turns.movers != self._policy_agents).tolist():
            mover = turns.movers[game]
            states = self._opponent_states[game]
            mask = None if masks is None else masks[game]
            action, states[mover] = self._opponents[game](
                row(observations, game), states.get(mover), mover not in states, mask
            )
            actions[game] = self._checked(action, mask)
        return actions

    def follow(self, dones: np.ndarray, infos: Sequence[Info]) -> None:
        """Make each finished game's `info["episode"]` that of the policy's agent, and add its `margin`."""
        for game, returns in self._turns.follow(dones, infos).items():
            agent = self._policy_agents[game]
            infos[game]["episode"] |= {"r": float(returns[agent]), "margin": margin(returns, agent)}
            self._policy_agents[game] = (agent + 1) % self._turns.n_agents
            self._opponent_states[game] = {}

    def _checked(self, action: Any, mask: np.ndarray | None) -> Any:
        """An illegal move would often lose the game at once, and so flatter the policy."""
        parts = self._policy.parts
        batch = teachers.checked_labels([action], self._policy.action_space)
        if mask is not None and parts.counts:
            values = parts.rows(batch)[0, parts.n_continuous :][: len(parts.counts)].astype(int)
            starts = np.cumsum(parts.counts) - parts.counts
            require(mask[starts + values].all(), f"The opponent has chosen {action}, which the action mask forbids.")
        return row(batch, 0)


def open_opponent(name: str, agent: Agent) -> Opponent | None:
    """The opponent that `--opponent` names. None is the random player."""
    require(agent.env_properties.takes_turns, "Only a turn-based game has an opponent. Leave --opponent out.")
    if name.lower() == "random":
        return None
    if path := find_path(name):
        return partial(teachers.teacher, teachers.load_teacher(path, agent))
    code = code_named(name)
    require(code, f"The opponent is random, a run, a saved model or module:NAME, but there is no {name}.")
    assert code is not None
    module = load_module(code[0], f"the opponent {name!r}")
    player: Any = find_callable(module, code[1]) or getattr(module, code[1], None)
    require(player is not None, f"{code[0]} has no {code[1]}.")
    return partial(_player_from, player, name)


def _player_from(player: Any, name: str) -> Player:
    if inspect.isclass(player) or (callable(player) and not inspect.signature(player).parameters):
        player = player()
    if hasattr(player, "predict"):
        return teachers.teacher(player)
    require(callable(player), f"{name} must have SB3's predict, or be a function from an observation to an action.")
    return lambda observation, *_: (player(observation), None)


def _random_player(policy: Policy, seed: int) -> Player:
    actor = RandomActor(policy, np.random.default_rng(seed))

    def play(observation: Any, state: Any, is_start: bool, mask: np.ndarray | None) -> tuple[Any, None]:
        masks = None if mask is None else policy.parts.masks(mask, 1)
        actions = actor.act(observation, np.zeros((1, 0)), None, masks)[2]
        return map_arrays(lambda part: part[0], actions), None

    return play
