"""`predict` for a game with simultaneous moves, where observations and actions are dicts by the agent's name."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from curvrl.agents.acting.interface import Interface
from curvrl.agents.acting.predicting import Query
from curvrl.envs.multiagent.roster import AGENT_INDEX, plain_name, with_agent_index
from curvrl.envs.pool.spaces import flat_mask
from curvrl.envs.worlds.batches import stack
from curvrl.errors import require, require_choice


def is_by_agent(observation: Any) -> bool:
    """False for a VecEnv's observations, which already have the key `agent_index`."""
    return not isinstance(observation, Mapping) or AGENT_INDEX not in observation


def predict_by_agent(
    predict_batch: Callable[[Query], tuple[Any, Any]], interface: Interface, names: Sequence[str | int], query: Query
) -> tuple[dict[Any, Any], dict[Any, np.ndarray] | None]:
    """The action of each agent that has an observation, and with a recurrent policy the hidden state of each.

    An agent that the `state` lacks has just joined. `episode_start` is one boolean, or a dict of them.
    """
    observations, states, episode_start, deterministic, action_masks = query
    require(
        isinstance(observations, Mapping),
        f"This policy is told which agent it is. Give predict a dict by agent, such as {{{names[0]!r}: observation}}.",
    )
    if not observations:
        return {}, None
    indices = {name: index for index, name in enumerate(names)}
    rows = []
    for agent, observation in observations.items():
        if plain_name(agent) not in indices:
            require_choice("agent", str(agent), [str(name) for name in names])
        rows.append(with_agent_index(observation, indices[plain_name(agent)]))
    shown = {key: part for key, part in interface.observation_space.items() if key not in interface.critic_only}  # type: ignore[attr-defined]
    batch = {key: _stacked(part, [entry.get(key) for entry in rows], key) for key, part in shown.items()}
    masks = None
    if action_masks is not None:
        has_all = isinstance(action_masks, Mapping) and observations.keys() <= action_masks.keys()
        require(has_all, "action_masks must be a dict with a mask for each agent that has an observation.")
        masks = np.array([flat_mask(action_masks[agent]) for agent in observations])
    hidden = _hidden_states(interface, list(observations), states or {}, episode_start)
    actions, hidden = predict_batch(Query(batch, hidden, None, deterministic, masks))
    next_states = dict(zip(observations, hidden[0], strict=True)) if interface.state_size else None
    return dict(zip(observations, actions, strict=True)), next_states


def _stacked(space: spaces.Space, parts: list[Any], key: str) -> Any:
    require(all(part is not None for part in parts), f"An observation lacks the part {key!r}, which its space has.")
    if len(space.shape or ()) == 3:  # an image may still have its channels last, which `predict` sees by its shape
        return np.array(parts)
    return stack(space, parts, len(parts))


def _hidden_states(
    interface: Interface, agents: list[Any], states: Mapping[Any, np.ndarray], episode_start: Any
) -> Any:
    if not interface.state_size:
        return None
    require(isinstance(states, Mapping), "state must be what predict last gave.")
    hidden = np.zeros((len(agents), interface.state_size), np.float32)
    for index, agent in enumerate(agents):
        is_start = episode_start.get(agent) if isinstance(episode_start, Mapping) else np.any(episode_start)
        if agent in states and not is_start:
            hidden[index] = states[agent]
    return (hidden,)
