"""Teachers, which are asked for actions: how one is loaded from a file, and how it is asked."""

import inspect
import pkgutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy

from curvrl.agents.files import documents
from curvrl.agents.files.archive import Pickled, checked_zip, report_as_damaged
from curvrl.agents.files.locating import locate
from curvrl.agents.files.sb3_zip import has_foreign_policy, read_sb3_contents
from curvrl.agents.imitation.checks import checked_actions
from curvrl.agents.policy.spaces import require_same_spaces
from curvrl.agents.sb3.algorithm import Algorithm
from curvrl.envs.pool.spaces import leaf, leaves, name_of, nested
from curvrl.envs.worlds.batches import map_arrays
from curvrl.errors import UserError, require


def teacher(source: Any) -> Callable[[Any, Any, bool, np.ndarray | None], tuple[Any, Any]]:
    """Wrap `source.predict` as a function `(raw observation, state, is_start, mask) -> (action, next_state)`."""
    parameters = inspect.signature(source.predict).parameters
    takes_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    needs_masks = "action_masks" in parameters and parameters["action_masks"].default is inspect.Parameter.empty
    normaliser = source.get_vec_normalize_env() if isinstance(source, BaseAlgorithm) else None

    def predict(observation: Any, state: Any, is_start: bool, masks: np.ndarray | None) -> Any:
        options = {"state": state, "episode_start": np.array([is_start]), "deterministic": True}
        if masks is not None:
            options["action_masks"] = masks
        options = {name: value for name, value in options.items() if takes_kwargs or name in parameters}
        return source.predict(observation, **options)

    def ask(observation: Any, state: Any, is_start: bool, mask: np.ndarray | None) -> tuple[Any, Any]:
        require(mask is not None or not needs_masks, "The teacher needs action_masks, but the environment has none.")
        if normaliser is not None:
            observation = normaliser.normalize_obs(observation)
        try:
            answer = predict(observation, state, is_start, mask)
        except IndexError:  # it was written for batches
            batch = map_arrays(lambda part: np.asarray(part)[None], observation)
            answer = predict(batch, state, is_start, None if mask is None else mask[None])
        require(isinstance(answer, tuple) and len(answer) == 2, "predict must give (action, state), as SB3's does.")
        return answer

    return ask


def checked_labels(labels: list[Any], space: spaces.Space) -> Any:
    """Return a teacher's actions as one batch, nested as `space` is."""
    arrays = (
        checked_actions(
            name_of(("actions", *path)), [leaf(label, path) for label in labels], part, len(labels), warnings.warn
        )
        for path, part in leaves(space)
    )
    return nested(space, arrays)


def load_teacher(path: Path, agent: Algorithm) -> Any:
    """Load a run, or a zip of ours, SB3's or sb3-contrib's, without running any code that it holds."""
    path = locate(path)
    with report_as_damaged(path, "a saved model, an .npz or an HDF5 file"), path.open("rb") as file:
        archive = checked_zip(file)
        data = read_sb3_contents(archive) if "data" in archive.namelist() else None
        sb3_policy = _sb3_policy(data, path) if data and has_foreign_policy(data) else None
    source = sb3_policy or documents.load_for_inference(type(agent), path)
    require_same_spaces(source, agent)
    return source


def _sb3_policy(data: dict[str, Any], path: Path) -> BasePolicy:
    """Rebuild the policy of SAC, DQN, RecurrentPPO, MaskablePPO or the like from its library's own class."""
    saved_class = data["policy_class"]
    is_from_sb3 = isinstance(saved_class, Pickled) and saved_class.kind.startswith(
        ("stable_baselines3.", "sb3_contrib.")
    )
    try:
        policy_class: Any = pkgutil.resolve_name(saved_class.kind) if is_from_sb3 else None
    except ModuleNotFoundError:
        raise UserError(f"{path} is a model of sb3-contrib's. To read it: pip install sb3-contrib") from None
    require(
        isinstance(policy_class, type)
        and issubclass(policy_class, BasePolicy)
        and not documents.pickles_in(data["policy_kwargs"]),
        f"{path} needs classes of its own. Load it with its algorithm, and give imitate that.",
    )
    _require_raw_observations(data, path)
    arguments = data["policy_kwargs"] | ({"use_sde": True} if data.get("use_sde") else {})
    policy = policy_class(data["observation_space"], data["action_space"], lambda _: 0.0, **arguments)
    policy.load_state_dict(data["parameters"]["policy"])
    return policy


def _require_raw_observations(data: dict[str, Any], path: Path) -> None:
    """Refuse a model that was trained inside a VecNormalize, whose statistics a zip lacks."""
    if data.get("_last_original_obs") is None:
        return
    remedy = "load it with its algorithm and with that VecNormalize as its env, and give imitate that."
    # SB3's on-policy algorithms set this attribute only inside a VecNormalize, but its off-policy ones always do.
    fits_space = "gae_lambda" not in data and all(
        _lies_in(leaf(data["_last_obs"], key), part) for key, part in leaves(data["observation_space"])
    )
    require(fits_space, f"{path} was trained inside a VecNormalize, so {remedy}")
    warnings.warn(f"{path} gets raw observations. If it was trained inside a VecNormalize, {remedy}", stacklevel=2)


def _lies_in(batch: np.ndarray, space: Any) -> bool:
    return batch.dtype == space.dtype and all(space.contains(np.asarray(values)) for values in batch)
