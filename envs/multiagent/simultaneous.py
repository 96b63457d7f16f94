"""Games with simultaneous moves as `Worlds`, with a row for each agent of each game."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from curvrl.envs.multiagent.game import GameAdapter
from curvrl.envs.multiagent.roster import AGENT_INDEX, OBSERVATION, STATE, with_agent_index
from curvrl.envs.worlds.base import Info, Start, Step, Worlds
from curvrl.envs.worlds.batches import number, row
from curvrl.envs.worlds.client_guard import ClientGuard
from curvrl.envs.worlds.gym_worlds import GymWorlds, Isolated
from curvrl.errors import UserError, require


class NeedsVecEnv(UserError):
    """A game with simultaneous moves was asked for as a single Gymnasium environment."""


class SimultaneousMoves(GameAdapter):
    """Adapts a `ParallelEnv`. Its actions and results are lists, with an entry for each of its possible agents.

    Attributes:
        is_present: which agents are to act in the next step. An absent one keeps its last observation.
        observations, infos: the latest of each agent.
        result: if the last step ended a game, its length, and the mean return and success of those that took part.
        reporter: the index of the agent whose episode's record is to carry that result.
        cut_length: a further time limit, or None.
    """

    def __init__(self, game: Any, max_episode_steps: int | None) -> None:
        super().__init__(game)
        self.max_episode_steps = max_episode_steps
        space = self.observation_space
        parts = dict(space.items()) if isinstance(space, spaces.Dict) else {OBSERVATION: space}
        require(AGENT_INDEX not in parts, f"The observation's key {AGENT_INDEX!r} is needed by curvrl. Rename it.")
        self.observation_space = spaces.Dict([*parts.items(), (AGENT_INDEX, spaces.Discrete(len(self.names)))])
        self.is_present = [False] * len(self.names)
        self.observations: list[Any] = []
        self.infos: list[Info] = []
        self.result: Info | None = None
        self.reporter = 0
        self.cut_length: int | None = None
        self._adds_state = False
        self._returns: dict[int, float] = {}
        self._successes: list[Any] = []
        self._steps = 0

    def add_state_to_observations(self) -> spaces.Space:
        """Add the game's `state()` to each observation, unless that has such a key. Returns the observation space."""
        parts = dict(self.observation_space.items())  # type: ignore[attr-defined]
        if STATE not in parts:
            self.observation_space = spaces.Dict([*parts.items(), (STATE, self._state_space())])
            self._adds_state = True
        return self.observation_space

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> Start:
        start = self.game.reset(seed=seed, options=options)
        is_pair = isinstance(start, tuple) and len(start) == 2
        require(is_pair, f"The environment's reset must return (observations, infos), not {start!r:.80}.")
        observations, infos = start
        self.is_present = [name in self.game.agents and name in observations for name in self.names]
        require(any(self.is_present), f"{self.game} has no agent with an observation after its reset.")
        # An agent that joins later needs some valid observation until then.
        stand_in = observations[self.names[self.is_present.index(True)]]
        self.observations = [None] * len(self.names)
        self._note({name: observations.get(name, stand_in) for name in self.names}, infos)
        self._returns = {}
        self._successes = []
        self._steps = 0
        return self.observations, {}

    def step(self, actions: Sequence[Any]) -> Any:
        acting = {index: self.names[index] for index, is_present in enumerate(self.is_present) if is_present}
        observations, rewards, terminations, truncations, infos = self._game_step(
            {name: actions[index] for index, name in acting.items()}
        )
        self._note(observations, infos)
        self._steps += 1
        is_out_of_time = self._steps in (self.max_episode_steps, self.cut_length)
        remaining = set() if is_out_of_time else set(self.game.agents)
        self.is_present = [
            name in remaining and name in observations and not (terminations.get(name) or truncations.get(name))
            for name in self.names
        ]
        row_rewards = [0.0] * len(self.names)
        terminated = [False] * len(self.names)
        truncated = [False] * len(self.names)
        for index, name in acting.items():
            row_rewards[index] = number(rewards.get(name, 0.0), "reward")
            self._returns[index] = self._returns.get(index, 0.0) + row_rewards[index]
            if not self.is_present[index]:
                truncated[index] = not terminations.get(name) and bool(truncations.get(name) or is_out_of_time)
                terminated[index] = not truncated[index]
                self._successes.append(self.infos[index].get("is_success"))
        self.result = None if any(self.is_present) else self._game_result()
        if self.result:
            self.reporter = min(acting)
            for index in range(len(self.names)):  # SB3's evaluation waits for an episode of every row
                truncated[index] |= index not in self._returns
        return self.observations, row_rewards, terminated, truncated, {}

    def _game_result(self) -> Info:
        result = {"r": float(np.mean(list(self._returns.values()))), "l": self._steps}
        if any(success is not None for success in self._successes):
            result["success_rate"] = float(np.mean([bool(success) for success in self._successes]))
        return result

    def _note(self, observations: dict[Any, Any], infos: dict[Any, Info] | None) -> None:
        state = {STATE: self.game.state()} if self._adds_state else {}
        for index, name in enumerate(self.names):
            if observations.get(name) is not None:
                self.observations[index] = with_agent_index(observations[name], index) | state
        self.infos = [dict((infos or {}).get(name) or {}) for name in self.names]

    def _state_space(self) -> spaces.Space:
        if (space := getattr(self.game, "state_space", None)) is not None:
            return space
        self.game.reset()
        try:
            return spaces.Box(-np.inf, np.inf, np.shape(self.game.state()))
        except NotImplementedError:
            raise UserError(f"critic_only names {STATE!r}, but {self.game} has no method state().") from None


class AgentWorlds(Worlds):
    """Row `game * agents + index` is that agent of that game. A row idles while its agent is absent."""

    _idle: np.ndarray

    def __init__(self, envs: Sequence[Isolated], guard: ClientGuard) -> None:
        self._copies = GymWorlds(envs, guard)
        self._games: list[Any] = [env.unwrapped for env in envs]
        self._n_agents = len(self._games[0].names)
        self.count = len(envs) * self._n_agents
        self.action_space = envs[0].action_space
        self._idle = np.zeros(self.count, bool)

    @property
    def observation_space(self) -> spaces.Space:  # type: ignore[override]
        return self._games[0].observation_space

    def reset(self, index: int, seed: int | None = None, options: Info | None = None) -> Start:
        raise UserError("The agents of a game can only be reset together. Call the VecEnv's reset().")

    def reset_all(self, seeds: Sequence[int | None], options: Sequence[Info | None]) -> list[Start]:
        self._copies.reset_all(seeds[:: self._n_agents], options[:: self._n_agents])
        self._note_absences()
        return [self._start(index) for index in range(self.count)]

    def reset_ended(self, indices: list[int]) -> dict[int, Start]:
        """Reset the games that are over. An agent that has left a game waits for its end."""
        ended = {index // self._n_agents for index in indices if self._is_over(index)}
        self._copies.reset_ended(sorted(ended))
        self._note_absences()
        restarted = (game * self._n_agents + agent for game in ended for agent in range(self._n_agents))
        return {index: self._start(index) for index in sorted({*indices, *restarted})}

    def step(self, actions: Any) -> Step:
        rows = [row(actions, index) for index in range(self.count)]
        step = self._copies.step(
            [rows[start : start + self._n_agents] for start in range(0, self.count, self._n_agents)]
        )
        self._note_absences()
        columns = (list(itertools.chain.from_iterable(column)) for column in step[:4])
        infos = itertools.chain.from_iterable(game.infos for game in self._games)
        return Step._make([*columns, {index: info for index, info in enumerate(infos) if info}])

    def render(self, index: int) -> Any:
        return self._copies.render(index // self._n_agents)

    def close(self) -> None:
        self._copies.close()

    def _start(self, index: int) -> Start:
        game, agent = divmod(index, self._n_agents)
        return self._games[game].observations[agent], self._games[game].infos[agent]

    def _is_over(self, index: int) -> bool:
        return not any(self._games[index // self._n_agents].is_present)

    def _note_absences(self) -> None:
        self._idle = ~np.array([game.is_present for game in self._games]).ravel()

    def _is_known(self) -> bool:
        return self._copies._is_known()

    def _episode(self, index: int, counted: Info, reported: Any) -> Info | None:
        """An agent's own record, or the game's if it never took part. One agent's has the game's too, as "game"."""
        game = self._games[index // self._n_agents]
        if game.result is None:
            return counted
        if index % self._n_agents == game.reporter:
            return counted | {"game": game.result}
        return counted if counted["l"] else counted | game.result

    def _cut_at(self, length: int | None) -> None:
        for game in self._games:
            game.cut_length = length

    def _time_limit(self) -> int | None:
        return self._games[0].max_episode_steps

    def _fold_beneath(self, function: Callable[..., Any]) -> list[Any]:
        return self._copies._fold_beneath(function)

    def _get(self, index: int, name: str) -> Any:
        return self._copies._get(index // self._n_agents, name)

    def _set(self, indices: list[int], name: str, value: Any) -> None:
        self._copies._set(self._games_of(indices), name, value)

    def _call(self, indices: list[int], name: str, arguments: Sequence[Any], keywords: Info) -> list[Any]:
        """Call the method once in each game, and give its answer to each of that game's rows."""
        if name == "reset":
            return super()._call(indices, name, arguments, keywords)
        games = self._games_of(indices)
        answers = dict(zip(games, self._copies._call(games, name, arguments, keywords), strict=True))
        return [answers[index // self._n_agents] for index in indices]

    def _games_of(self, indices: list[int]) -> list[int]:
        return sorted({index // self._n_agents for index in indices})
