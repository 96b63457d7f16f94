"""Opens the sources of `imitate`: demonstrations as checked arrays with one row per step, and teachers as functions."""

import inspect
import pkgutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

from curvrl.agents.files import documents
from curvrl.agents.files.archive import Pickled, checked_zip, report_as_damaged
from curvrl.agents.files.sb3_zip import read_sb3_zip
from curvrl.agents.policy.spaces import channels_first, name_of, require_same_spaces
from curvrl.agents.sb3.algorithm import Algorithm
from curvrl.envs.making.names import find_callable, load_module
from curvrl.envs.pool.spaces import DISCRETE_SPACES, discrete_sizes, leaf, leaves, nested
from curvrl.envs.worlds.batches import map_arrays
from curvrl.errors import UserError, import_extra, require

# How far an action may lie outside its Box, as a share of the range. A controller's unclipped output lies a little
# outside, and data in other units lies far outside.
_ACTION_TOLERANCE = 0.5


class Demonstrations(NamedTuple):
    observations: Any
    actions: Any
    rewards: np.ndarray | None
    terminations: np.ndarray
    truncations: np.ndarray


def opened(source: Any, agent: Algorithm) -> Any:
    """Return `source` as checked `Demonstrations`, or as an object with `predict`."""
    if isinstance(source, str | Path):
        source = _open_by_name(str(source), agent)
    if hasattr(source, "predict"):
        return source
    if hasattr(source, "iterate_episodes"):
        source = _from_minari(source)
    require(
        hasattr(source, "keys"),
        f"imitate takes an .npz, a Minari data set, or anything with predict, not {source!r:.80}.",
    )
    return _checked_demonstrations({name.lower(): source[name] for name in source}, agent)


def teacher(source: Any) -> Callable[[Any, Any, bool], tuple[Any, Any]]:
    """Wrap `source.predict` as a function `(observation, state, is_start) -> (action, next_state)`."""
    parameters = inspect.signature(source.predict).parameters
    takes_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def ask(observation: Any, state: Any, is_start: bool) -> tuple[Any, Any]:
        options = {"state": state, "episode_start": np.array([is_start]), "deterministic": True}
        options = {name: value for name, value in options.items() if takes_kwargs or name in parameters}
        try:
            answer = source.predict(observation, **options)
        except IndexError:  # it was written for batches
            answer = source.predict(map_arrays(lambda part: np.asarray(part)[None], observation), **options)
        require(isinstance(answer, tuple) and len(answer) == 2, "predict must give (action, state), as SB3's does.")
        return answer

    return ask


def checked_batch(name: str, values: Any, space: spaces.Space, count: int) -> Any:
    """Check that `values` holds `count` elements of `space`, and return them with the leading shape (count,)."""

    def parts() -> Iterator[np.ndarray]:
        for path, part in leaves(space):
            label = "/".join(filter(None, [name, name_of(path)]))
            array = _checked_array(label, leaf(values, path), part.shape, count)
            if isinstance(part, spaces.Box):
                slack = np.inf if name == "observations" else _ACTION_TOLERANCE * (part.high.astype(float) - part.low)
                is_wrong = (array < part.low - slack) | (array > part.high + slack)
            else:
                sizes = discrete_sizes(part).reshape(part.shape) if isinstance(part, DISCRETE_SPACES) else 2
                index = array - getattr(part, "start", 0)
                is_wrong = (index < 0) | (index >= sizes) | (index % 1 != 0)
            _refuse(label, array, is_wrong, f"is far outside the space {part}")
            yield array.astype(part.dtype) if name == "observations" else array

    return nested(space, parts())


def _checked_demonstrations(arrays: dict[str, Any], agent: Algorithm) -> Demonstrations:
    def gathered(name: str, space: spaces.Space) -> Any:
        labels = ["/".join(filter(None, [name, name_of(path).lower()])) for path, _ in leaves(space)]
        if isinstance(arrays.get(name), dict | tuple):
            return arrays[name]
        for label in labels:
            require(label in arrays, f"The demonstrations have no array {label!r}, but {', '.join(arrays) or 'none'}.")
        return nested(space, (arrays[label] for label in labels))

    raw_space = agent.env_properties.raw_space
    policy = agent.trainer.policy
    actions = gathered("actions", policy.action_space)
    count = len(np.atleast_1d(leaf(actions, leaves(policy.action_space)[0][0])))
    require(count >= 2, f"The demonstrations have {count} rows. Give at least 2.")
    observations = checked_batch("observations", gathered("observations", raw_space), raw_space, count)
    transposed = (
        leaf(observations, path).transpose(0, 3, 1, 2)
        if channels_first(part) is not part and part.shape != wanted.shape
        else leaf(observations, path)
        for (path, part), (_, wanted) in zip(leaves(raw_space), policy.encoder.leaves, strict=True)
    )
    rewards, *ends = (
        _checked_array(name, arrays[name], (), count) if name in arrays else None for name in Demonstrations._fields[2:]
    )
    flags = (np.zeros(count, bool) if column is None else column != 0 for column in ends)
    return Demonstrations(
        nested(raw_space, transposed), checked_batch("actions", actions, policy.action_space, count), rewards, *flags
    )


def _checked_array(label: str, values: Any, shape: tuple[int, ...], count: int) -> np.ndarray:
    """Return `values` as a finite numeric array of shape (count, *shape), or raise a UserError."""
    array = np.asarray(values)
    require(array.dtype.kind in "biuf", f"The array {label!r} holds {array.dtype}, not numbers.")
    is_alike = [size for size in array.shape[1:] if size != 1] == [size for size in shape if size != 1]
    require(
        array.shape[:1] == (count,) and is_alike,
        f"The array {label!r} has the shape {array.shape}, but a row for each step needs {(count, *shape)}.",
    )
    array = array.reshape(count, *shape)
    _refuse(label, array, ~np.isfinite(array), "is not a finite number")
    return array


def _refuse(label: str, array: np.ndarray, is_wrong: np.ndarray, reason: str) -> None:
    """Raise a UserError that names the first wrong value in `array`, if there is one."""
    if is_wrong.any():
        raise UserError(
            f"Row {np.argwhere(is_wrong)[0][0]} of the array {label!r} holds {array[is_wrong][0]:g}, which {reason}."
        )


def _open_by_name(text: str, agent: Algorithm) -> Any:
    """Open an `.npz`, a teacher given as `module:name`, a local Minari data set, or a saved model."""
    path = Path(text)
    if path.suffix.lower() == ".npz":
        require(path.is_file(), f"There is no file {path}.")
        with report_as_damaged(path, "an .npz of numbers"), path.open("rb") as file:
            checked_zip(file)
            with np.lib.npyio.NpzFile(file) as arrays:
                return dict(arrays)
    if ":" in text and not path.exists():
        module_name, _, name = text.rpartition(":")
        module = load_module(module_name, f"the teacher {text!r}")
        source = find_callable(module, name) or getattr(module, name, None)
        require(source is not None, f"{module_name} has no {name}.")
        return source() if callable(source) else source
    if not (path.exists() or Path(f"{path}.zip").exists() or path.suffix):
        minari = import_extra("minari", "minari")
        require(
            text in minari.list_local_datasets(),
            f"There is no file or Minari data set {text}. For the second: minari download {text}",
        )
        return minari.load_dataset(text)
    path = documents.locate(path)
    source = _load_off_policy(path) or documents.load_for_inference(type(agent), path)
    require_same_spaces(source, agent)
    return source


def _load_off_policy(path: Path) -> BasePolicy | None:
    """Rebuild the policy in a zip of SAC, TD3, DQN or the like, without pickle. Return None for any other model."""
    with report_as_damaged(path, "a saved model"), path.open("rb") as file:
        archive = checked_zip(file)
        if "data" not in archive.namelist() or "gae_lambda" in (data := read_sb3_zip(archive)):
            return None
        saved_class = data["policy_class"]
        is_from_sb3 = isinstance(saved_class, Pickled) and saved_class.kind.startswith(
            ("stable_baselines3.", "sb3_contrib.")
        )
        policy_class = pkgutil.resolve_name(saved_class.kind) if is_from_sb3 else None
        require(
            isinstance(policy_class, type)
            and issubclass(policy_class, BasePolicy)
            and not documents.pickles_in(data["policy_kwargs"])
            and data.get("_last_original_obs") is None,
            f"{path} needs classes or a VecNormalize of its own. Load it with its algorithm, and give imitate that.",
        )
        policy = policy_class(data["observation_space"], data["action_space"], lambda _: 0.0, **data["policy_kwargs"])  # type: ignore[misc]
        policy.load_state_dict(data["parameters"]["policy"])
    return policy


def _from_minari(dataset: Any) -> dict[str, Any]:
    episodes = list(dataset.iterate_episodes())
    require(episodes, "The Minari data set has no episodes.")
    columns = {name: [getattr(episode, name) for episode in episodes] for name in Demonstrations._fields}
    # Minari also stores each episode's last observation, which has no action.
    columns["observations"] = [
        map_arrays(lambda part: part[:-1], observations) for observations in columns["observations"]
    ]
    return {name: map_arrays(lambda *parts: np.concatenate(parts), *column) for name, column in columns.items()}
