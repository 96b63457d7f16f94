"""Collects the moves of turn-based games, most of which the policy plays against itself."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage

from curvrl.agents.collect.collector import Collector, StepRecord, Watcher
from curvrl.agents.policy.policy import Policy
from curvrl.agents.recipe.schedule import Schedule
from curvrl.agents.self_play.opponents import League, OpponentKind, RandomActor
from curvrl.agents.self_play.trajectories import Move, Trajectories
from curvrl.agents.self_play.turn_tracker import TurnTracker, margin
from curvrl.envs.multiagent.turns import TURN_KEY, Departure
from curvrl.envs.pool.rollout import Plan, Rollout
from curvrl.envs.pool.spaces import flat_mask
from curvrl.envs.pool.vec_env import ShardedVecEnv
from curvrl.envs.worlds.action_repeat import TERMINAL_MASK
from curvrl.envs.worlds.base import Info
from curvrl.envs.worlds.batches import map_arrays, require_finite, row, stack
from curvrl.errors import require


class SelfPlayCollector(Collector):
    """Its rollouts hold the moves as they were played, and `transitions` gives the policy's own by agent.

    In a game against an opponent, the policy has one agent, and the opponent has the others. Only the policy's moves
    are learned from. Only a game against the random player is reported as an episode, since the return of any other
    says nothing about the policy's strength.
    """

    shards_may_act = False

    def __init__(self, env: VecEnv, observations: Any, policy: Policy, time_limit: int | None, league: League) -> None:
        inner = env.venv if type(env) is VecTransposeImage else env
        require(
            inner is env.unwrapped,
            f"A {type(inner).__name__} would mix the observations of agents that take turns. Wrap the game itself.",
        )
        super().__init__(env, observations, policy, time_limit)
        self._league = league
        self._state_size = policy.state_size
        self._snapshot_policy: Policy | None = None
        self._rng = np.random.default_rng(0)  # each rollout replaces it
        self._moves: dict[int, Move] = {}  # the policy's in the present step, by game
        self._start_games()

    def collect(self, *args: Any, **kwargs: Any) -> Rollout | None:
        return self._until_transition(partial(super().collect, *args, **kwargs))

    def collect_episodes(self, *args: Any, **kwargs: Any) -> Rollout | None:
        return self._until_transition(partial(super().collect_episodes, *args, **kwargs))

    def transitions(self, rollout: Rollout) -> Rollout:
        return self._trajectories.take_rollout()

    def _until_transition(self, collect: Callable[[], Rollout | None]) -> Rollout | None:
        """Make a rollout longer while it has nothing to learn from, as when the policy's agent is out of the game."""
        rollout = collect()
        while rollout and not self._trajectories.has_transition:
            later = collect()
            rollout = later and rollout.followed_by(later)
        return rollout

    def _start_games(self) -> None:
        """Follow the games from where they stand. The policy plays all agents until each one ends."""
        self._turns = TurnTracker(self.env, self._state_size)
        self._trajectories = Trajectories()
        # For each game: the kind of opponent, and the agent that the policy plays against it.
        self._opponents = np.full(self.env.num_envs, "itself", object)
        self._policy_agents = np.zeros(self.env.num_envs, int)

    def _catch_up_with(self, env: ShardedVecEnv) -> None:
        if env.interruptions != self._interruptions:
            self._start_games()
        super()._catch_up_with(env)

    def _make_actor(self, policy: Policy, schedule: Schedule, rng: np.random.Generator) -> Any:
        league = self._league
        league.take_snapshot_if_due(policy.network, schedule.steps)
        if self._snapshot_policy is None:
            self._snapshot_policy = dataclasses.replace(policy, network=copy.deepcopy(policy.network))
        snapshot = league.snapshots[rng.integers(len(league.snapshots))]
        self._snapshot_policy.network.load_state_dict(snapshot, strict=False)
        self._rng = rng
        actors: dict[OpponentKind, Any] = {
            "itself": super()._make_actor(policy, schedule, rng),
            "snapshots": super()._make_actor(self._snapshot_policy, schedule, rng),
            "random": RandomActor(policy, rng),
        }
        return _SharedTurns(actors, self._act)

    def _act(
        self, actors: Mapping[OpponentKind, Any], observations: Any, noise: np.ndarray, masks: Any
    ) -> tuple[Any, ...]:
        """As `Actor.act`. The outputs and samples are the policy's in every game, and the actions are the mover's."""
        turns = self._turns
        states = turns.mover_hidden_states
        outputs, sampled, taken, next_states = actors["itself"].act(observations, states, noise, masks)
        players = np.where(turns.movers == self._policy_agents, "itself", self._opponents)
        for opponent in ("snapshots", "random"):
            if len(games := np.flatnonzero(players == opponent)):
                inputs = map_arrays(lambda part, games=games: part[games], (observations, states, noise))
                *_, actions, next_states[games] = actors[opponent].act(*inputs, None if masks is None else masks[games])
                map_arrays(lambda part, new, games=games: part.__setitem__(games, new), taken, actions)
        turns.set_mover_hidden_states(np.arange(len(states)), next_states)
        self._moves = {
            game: Move(
                observation=row(observations, game),
                state=states[game],
                next_state=next_states[game],
                action=sampled[game],
                log_prob=0.0,  # known once the step is recorded
                mask=None if masks is None else masks[game],
            )
            for game in np.flatnonzero(players == "itself").tolist()
        }
        return outputs, sampled, taken, next_states

    def _step_through(self, plan: Plan, watcher: Watcher | None, stops_with_episode: bool = False) -> Rollout | None:
        def follow(record: StepRecord) -> bool:
            moves = self._moves
            self._follow(record)
            rewards = record.rewards.copy()
            goes_on = watcher is None or watcher(record)
            for game, move in moves.items():  # what a callback adds to a step's reward is for its mover
                move.reward += float(record.rewards[game] - rewards[game])
            return goes_on

        return super()._step_through(plan, follow, stops_with_episode)

    def _follow(self, record: StepRecord) -> None:
        """File the step's moves, give earlier ones their outcomes, and draw new opponents where games have ended."""
        trajectories = self._trajectories
        for game, move in self._moves.items():
            move.log_prob = record.log_probs[game]
            trajectories.add((game, int(self._turns.movers[game])), move)
        final_returns = self._turns.follow(record.dones, record.infos)
        for game, info in enumerate(record.infos):
            turn = info[TURN_KEY]
            require_finite("reward", sum(turn.rewards.values()))
            for agent, reward in turn.rewards.items():
                trajectories.reward((game, agent), reward)
            if game in final_returns:
                self._report(game, final_returns[game], info)
            episode = {"episode": info["episode"]} if "episode" in info else {}
            for departure in turn.departures:
                trajectories.end((game, departure.agent), self._ending(departure) | episode)
            if game in final_returns:
                if turn.mover is not None:  # a time limit has cut the game short
                    trajectories.end((game, turn.mover), info)
                for agent in range(self._turns.n_agents):
                    trajectories.abandon((game, agent))
                self._opponents[game] = self._league.draw_opponent(self._rng)
                self._policy_agents[game] = self._rng.integers(self._turns.n_agents)

    def _report(self, game: int, returns: np.ndarray, info: Info) -> None:
        """Record a game's result, and leave `info["episode"]` only if the opponent was the random player."""
        opponent = self._opponents[game]
        agent = self._policy_agents[game]
        episode = info.pop("episode", None)
        if opponent == "itself" or episode is None:
            return
        self._league.record(opponent, returns[agent], margin(returns, agent))
        if opponent == "random":
            info["episode"] = episode | {"r": float(returns[agent])}

    def _ending(self, departure: Departure) -> Info:
        """An agent's last info, in the form that a VecEnv gives it."""
        ending: Info = {"TimeLimit.truncated": not departure.terminated}
        if departure.observation is not None:
            batch = stack(self.env.unwrapped.observation_space, [departure.observation], 1)
            require_finite("observation", batch)
            if isinstance(self.env, VecTransposeImage):
                batch = self.env.transpose_observations(batch)
            ending["terminal_observation"] = row(batch, 0)
        if departure.mask is not None and not departure.terminated:
            ending[TERMINAL_MASK] = flat_mask(departure.mask)
        return ending


class _SharedTurns:
    """Stands in a `Plan` for the policy's actor and its opponents."""

    def __init__(self, actors: Mapping[OpponentKind, Any], act: Callable[..., tuple[Any, ...]]) -> None:
        self.parts = actors["itself"].parts
        self.log_probs = actors["itself"].log_probs
        self._actors = actors
        self._act = act

    def act(self, observations: Any, state: np.ndarray, noise: np.ndarray, masks: Any) -> tuple[Any, ...]:
        """`state` is that of the last mover, and so of no use."""
        return self._act(self._actors, observations, noise, masks)
