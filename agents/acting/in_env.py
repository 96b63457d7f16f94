"""`predict` for the kind of environment that a policy was trained in: with its masks, and its several agents."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from curvrl.agents.acting.by_agent import is_by_agent, predict_by_agent
from curvrl.agents.acting.env_properties import EnvProperties
from curvrl.agents.acting.interface import Interface
from curvrl.agents.acting.predicting import Prediction, Query, answer
from curvrl.envs.pool.masks import observed_masks
from curvrl.envs.worlds.base import MASK_KEY
from curvrl.errors import require


def predict_in_env(
    interface: Interface, env: EnvProperties, run_policy: Callable[[Query], Prediction], query: Query
) -> tuple[Any, Any]:
    if env.is_simultaneous and is_by_agent(query.observation):
        predict_batch = partial(predict_in_env, interface, env, run_policy)
        return predict_by_agent(predict_batch, interface, env.agents or (), query)
    if env.mask_is_observed and query.action_masks is None:
        query = query._replace(action_masks=masks_in(interface, query.observation))
    if env.is_masked and query.action_masks is None:
        message = "This policy was trained with masks, and without them may take illegal actions. Pass action_masks."
        # SB3's evaluation loops pass `episode_start` but never masks, so they get an error instead of a warning.
        require(
            query.episode_start is None,
            f"{message} sb3-contrib's maskable evaluate_policy and MaskableEvalCallback do.",
        )
        warnings.warn(message, stacklevel=3)
    return answer(interface, query, run_policy)


def masks_in(interface: Interface, observation: Any) -> np.ndarray | None:
    """The `action_mask` of one observation or a batch, as (batch, entries). None if the caller has left it out."""
    if not isinstance(observation, Mapping) or MASK_KEY not in observation:
        return None
    # A VecNormalize subtracts a mean between 0 and 1, which leaves exactly the legal actions positive.
    masks = observed_masks(interface.observation_space, observation) > 0
    masks[~masks.any(1)] = True  # a vector environment asks for an action after a terminal observation, and ignores it
    return masks
