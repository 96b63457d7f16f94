"""Demonstrations as checked arrays with a row a step, and teachers as functions."""

import inspect
import pkgutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

from curvrl.agents.files import documents
from curvrl.agents.files.archive import Pickled, checked_zip, damage_named
from curvrl.agents.files.sb3_zip import read_sb3_zip
from curvrl.agents.policy.spaces import channels_first, name_of, require_same_spaces
from curvrl.agents.sb3.algorithm import Algorithm
from curvrl.envs.making.names import find_callable, load_module
from curvrl.envs.pool.spaces import CHOICES, leaf, leaves, nested, option_counts
from curvrl.envs.worlds.batches import each
from curvrl.errors import UserError, import_extra, require

_FAR = 0.5  # of a range. A controller's unclipped output lies a little outside, and data in other units far.


class Demonstrations(NamedTuple):
    observations: Any
    actions: Any
    rewards: np.ndarray | None
    terminations: np.ndarray
    truncations: np.ndarray


def opened(source: Any, agent: Algorithm) -> Any:
    """Checked `Demonstrations`, or something with `predict`."""
    if isinstance(source, str | Path):
        source = _named(str(source), agent)
    if hasattr(source, "predict"):
        return source
    if hasattr(source, "iterate_episodes"):
        source = _from_minari(source)
    require(
        hasattr(source, "keys"),
        f"imitate takes an .npz, a Minari data set, or anything with predict, not {source!r:.80}.",
    )
    return _checked({name.lower(): source[name] for name in source}, agent)


def teacher(source: Any) -> Callable[[Any, Any, bool], tuple[Any, Any]]:
    """From one observation, the teacher's state and whether an episode starts, to its action and its next state."""
    names = inspect.signature(source.predict).parameters
    takes_any = any(own.kind is own.VAR_KEYWORD for own in names.values())

    def ask(observation: Any, state: Any, is_start: bool) -> tuple[Any, Any]:
        options = {"state": state, "episode_start": np.array([is_start]), "deterministic": True}
        options = {name: value for name, value in options.items() if takes_any or name in names}
        try:
            answer = source.predict(observation, **options)
        except IndexError:  # it was written for batches
            answer = source.predict(each(lambda part: np.asarray(part)[None], observation), **options)
        require(isinstance(answer, tuple) and len(answer) == 2, "predict must give (action, state), as SB3's does.")
        return answer

    return ask


def checked_batch(name: str, values: Any, space: spaces.Space, count: int) -> Any:
    def parts() -> Iterator[np.ndarray]:
        for path, part in leaves(space):
            label = "/".join(filter(None, [name, name_of(path)]))
            array = _numbers(label, leaf(values, path), part.shape, count)
            if isinstance(part, spaces.Box):
                slack = np.inf if name == "observations" else _FAR * (part.high.astype(float) - part.low)
                is_wrong = (array < part.low - slack) | (array > part.high + slack)
            else:
                sizes = option_counts(part).reshape(part.shape) if isinstance(part, CHOICES) else 2
                is_wrong = ((place := array - getattr(part, "start", 0)) < 0) | (place >= sizes) | (place % 1 != 0)
            _refuse(label, array, is_wrong, f"is far outside the space {part}")
            yield array.astype(part.dtype) if name == "observations" else array

    return nested(space, parts())


def _checked(arrays: dict[str, Any], agent: Algorithm) -> Demonstrations:
    def gathered(name: str, space: spaces.Space) -> Any:
        labels = ["/".join(filter(None, [name, name_of(path).lower()])) for path, _ in leaves(space)]
        if isinstance(arrays.get(name), dict | tuple):
            return arrays[name]
        for label in labels:
            require(label in arrays, f"The demonstrations have no array {label!r}, but {', '.join(arrays) or 'none'}.")
        return nested(space, (arrays[label] for label in labels))

    raw = agent.surroundings.raw_space
    policy = agent.trainer.policy
    actions = gathered("actions", policy.action_space)
    count = len(np.atleast_1d(leaf(actions, leaves(policy.action_space)[0][0])))
    require(count >= 2, f"The demonstrations have {count} rows. Give at least 2.")
    seen = checked_batch("observations", gathered("observations", raw), raw, count)
    turned = (
        leaf(seen, path).transpose(0, 3, 1, 2)
        if channels_first(part) is not part and part.shape != own.shape
        else leaf(seen, path)
        for (path, part), (_, own) in zip(leaves(raw), policy.encoder.leaves, strict=True)
    )
    rewards, *ends = (
        _numbers(name, arrays[name], (), count) if name in arrays else None for name in Demonstrations._fields[2:]
    )
    flags = (np.zeros(count, bool) if own is None else own != 0 for own in ends)
    return Demonstrations(
        nested(raw, turned), checked_batch("actions", actions, policy.action_space, count), rewards, *flags
    )


def _numbers(label: str, values: Any, shape: tuple[int, ...], count: int) -> np.ndarray:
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
    if is_wrong.any():
        raise UserError(
            f"Row {np.argwhere(is_wrong)[0][0]} of the array {label!r} holds {array[is_wrong][0]:g}, which {reason}."
        )


def _named(text: str, agent: Algorithm) -> Any:
    path = Path(text)
    if path.suffix.lower() == ".npz":
        require(path.is_file(), f"There is no file {path}.")
        with damage_named(path, "an .npz of numbers"), path.open("rb") as file:
            checked_zip(file)
            with np.lib.npyio.NpzFile(file) as arrays:
                return dict(arrays)
    if ":" in text and not path.exists():
        where, _, name = text.rpartition(":")
        module = load_module(where, f"the teacher {text!r}")
        found = find_callable(module, name) or getattr(module, name, None)
        require(found is not None, f"{where} has no {name}.")
        return found() if callable(found) else found
    if not (path.exists() or Path(f"{path}.zip").exists() or path.suffix):
        minari = import_extra("minari", "minari")
        require(
            text in minari.list_local_datasets(),
            f"There is no file or Minari data set {text}. For the second: minari download {text}",
        )
        return minari.load_dataset(text)
    found = _off_policy(path := documents.locate(path)) or documents.for_acting(type(agent), path)
    require_same_spaces(found, agent)
    return found


def _off_policy(path: Path) -> BasePolicy | None:
    """The policy in a zip of SAC, TD3, DQN or their like, rebuilt without pickle."""
    with damage_named(path, "a saved model"), path.open("rb") as file:
        archive = checked_zip(file)
        if "data" not in archive.namelist() or "gae_lambda" in (data := read_sb3_zip(archive)):
            return None
        named = data["policy_class"]
        is_sb3s = isinstance(named, Pickled) and named.kind.startswith(("stable_baselines3.", "sb3_contrib."))
        kind = pkgutil.resolve_name(named.kind) if is_sb3s else None
        require(
            isinstance(kind, type)
            and issubclass(kind, BasePolicy)
            and not documents.pickles_in(data["policy_kwargs"])
            and data.get("_last_original_obs") is None,
            f"{path} needs classes or a VecNormalize of its own. Load it with its algorithm, and give imitate that.",
        )
        policy = kind(data["observation_space"], data["action_space"], lambda _: 0.0, **data["policy_kwargs"])  # type: ignore[misc]
        policy.load_state_dict(data["parameters"]["policy"])
    return policy


def _from_minari(dataset: Any) -> dict[str, Any]:
    episodes = list(dataset.iterate_episodes())
    require(episodes, "The Minari data set has no episodes.")
    columns = {name: [getattr(own, name) for own in episodes] for name in Demonstrations._fields}
    columns["observations"] = [
        each(lambda part: part[:-1], own) for own in columns["observations"]
    ]  # it keeps the last
    return {name: each(lambda *parts: np.concatenate(parts), *own) for name, own in columns.items()}
