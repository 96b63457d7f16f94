"""The layouts of SB3, Minari, the imitation package and curvrl's replay buffer, each split into `Log`s."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from curvrl.agents.buffers.frames import with_frames
from curvrl.agents.imitation.checks import as_numbers
from curvrl.agents.imitation.demonstrations import Demonstrations, Log
from curvrl.envs.pool.spaces import ActionParts
from curvrl.envs.worlds.batches import map_arrays
from curvrl.errors import UserError, require


def logs_of(source: Any) -> Iterator[Log]:
    """Split any source of logged steps that is in memory."""
    if isinstance(source, Demonstrations):
        yield Log(source._asdict())
    elif isinstance(source, ReplayBuffer):
        yield from _from_sb3_buffer(source)
    elif hasattr(source, "iterate_episodes"):
        yield from _from_episodes(source.iterate_episodes())
    elif hasattr(source, "keys"):
        is_imitations = {"obs", "acts", "indices", "terminal"} <= set(source.keys())
        yield from _from_episodes(_imitation_trajectories(source)) if is_imitations else [Log(source)]
    elif hasattr(source, "acts") and not hasattr(source, "terminal"):  # imitation's Transitions, which is a Sequence
        yield Log(vars(source))
    else:
        yield from _from_episodes(source if isinstance(source, Sequence | Iterator) else [source])


def from_saved_buffer(columns: dict[str, Any], parts: ActionParts) -> dict[str, Any]:
    """Return the transitions among the columns that `save_replay_buffer` wrote, with each episode's in a row."""
    require(columns, "The replay buffer is empty.")
    gaps = columns["gaps"]
    next_rows = np.arange(len(gaps)) + gaps
    last_rows = next_rows
    while (last_rows[last_rows] != last_rows).any():  # each pass doubles how far a row points along its episode
        last_rows = last_rows[last_rows]
    rows = np.argsort(last_rows, kind="stable")
    rows = rows[gaps[rows] > 0]
    actions = columns["actions"][rows]
    require(_are_action_rows(actions, parts), f"The replay buffer's actions are not of the space {parts.space}.")
    observations = with_frames(columns["observations"])
    arrays = {
        "observations": _rows_of(observations, rows),
        "next_observations": _rows_of(observations, next_rows[rows]),
        "has_next": np.ones(len(rows), bool),
        "actions": parts.actions(parts.unsquashed(actions) if parts.n_continuous else actions),
        "terminations": columns["terminated"][rows],
        "truncations": gaps[next_rows[rows]] == 0,
        "infos": columns.get("infos"),
    }
    if "masks" in columns:
        arrays["action_masks"] = columns["masks"][rows][:, parts.mask_columns]
    return arrays | {name: columns[name][rows] for name in ("rewards", "costs") if name in columns}


def _are_action_rows(rows: np.ndarray, parts: ActionParts) -> bool:
    """Whether each row has continuous actions from -1 to 1, and then the indices of the others."""
    if rows.shape[1:] != (parts.size,):
        return False
    continuous, indices = np.split(rows, [parts.n_continuous], 1)
    counts = [*parts.counts, *[2] * parts.n_binary]
    return bool((np.abs(continuous) <= 1).all() and ((indices % 1 == 0) & (indices >= 0) & (indices < counts)).all())


def _from_sb3_buffer(buffer: ReplayBuffer) -> Iterator[Log]:
    """One log for each environment, oldest step first."""
    rows = np.arange(buffer.pos - buffer.size(), buffer.pos) % buffer.buffer_size
    if buffer.optimize_memory_usage and buffer.full:
        rows = rows[1:]  # the newest step's next observation has overwritten the oldest step's observation
    require(len(rows), "The replay buffer is empty.")
    for env in range(buffer.n_envs):
        dones = buffer.dones[rows, env]
        arrays = {
            "observations": _rows_of(buffer.observations, (rows, env)),
            "actions": _unscaled(buffer.actions[rows, env], buffer.action_space),
            "rewards": buffer.rewards[rows, env],
            "dones": dones,
        }
        if buffer.optimize_memory_usage:
            arrays["next_observations"] = buffer.observations[(rows + 1) % buffer.buffer_size, env]
            arrays["has_next"] = dones == 0  # the next episode's first observation has overwritten the last one
        else:
            arrays["next_observations"] = _rows_of(buffer.next_observations, (rows, env))
            arrays["has_next"] = np.ones(len(rows), bool)
        if buffer.handle_timeout_termination:
            arrays["timeouts"] = buffer.timeouts[rows, env]
        if hasattr(buffer, "infos"):  # a HerReplayBuffer
            arrays["infos"] = buffer.infos[rows, env]
        yield Log(arrays, f"environment {env} of the replay buffer", starts_midway=buffer.full)


def _unscaled(actions: np.ndarray, space: Any) -> np.ndarray:
    """SB3's stored actions, (rows, size), in the environment's units. Its algorithms scale a Box to [-1, 1]."""
    actions = actions.reshape(-1, *space.shape)
    if not isinstance(space, spaces.Box):
        return actions
    require(
        not (np.abs(actions) > 1 + 1e-5).any(),
        "The replay buffer's actions are not scaled to [-1, 1], as SB3's algorithms store them. "
        "If they are in the environment's units, pass the buffer's arrays in a dict.",
    )
    return space.low + (actions + 1.0) / 2 * (space.high - space.low)


def _from_episodes(episodes: Any) -> Iterator[Log]:
    for index, episode in enumerate(episodes):
        if isinstance(episode, Mapping):
            arrays = dict(episode)
        elif hasattr(episode, "acts"):  # imitation's Trajectory
            arrays = dict(vars(episode))
        elif hasattr(episode, "terminations"):
            arrays = _minari_arrays(episode)
        else:
            raise UserError(
                f"A {type(episode).__name__} is neither logged data nor a teacher. Pass a file, a dict of arrays, "
                "a list of episodes, SB3's ReplayBuffer, a Minari data set, or an object with predict."
            )
        if "acts" in arrays and "terminal" in arrays:  # the imitation package sets it at a time limit too
            arrays["dones"] = arrays.pop("terminal")
        yield Log(arrays, f"episode {index}", is_episode=True)


def _minari_arrays(episode: Any) -> dict[str, Any]:
    """Minari's infos start with that of the reset, so a step's mask lies one row before its cost."""
    arrays = {name: values for name, values in vars(episode).items() if name != "id"}
    infos = arrays["infos"] = dict(episode.infos or {})
    count = len(episode.rewards)
    if "cost" in infos:
        arrays["costs"] = infos.pop("cost")[-count:]
    if len(infos.get("action_mask", ())) == count + 1:
        arrays["action_masks"] = infos.pop("action_mask")[:-1]
    return arrays


def _imitation_trajectories(arrays: Any) -> Iterator[dict[str, Any]]:
    """Split the imitation package's `.npz` at its `indices`. Each trajectory has one more observation than actions."""
    indices = as_numbers("indices", arrays["indices"]).astype(int)
    terminal = as_numbers("terminal", arrays["terminal"])
    require(
        len(terminal) == len(indices) + 1,
        f"The array 'indices' makes {len(indices) + 1} trajectories, but 'terminal' has {len(terminal)} rows.",
    )
    whole = {name: arrays[name] for name in arrays if name not in ("indices", "terminal")}
    split = {"obs": np.split(as_numbers("obs", whole["obs"]), indices + np.arange(len(indices)) + 1)}
    for name in whole.keys() & {"acts", "rews", "infos"}:
        if isinstance(whole[name], np.ndarray):
            split[name] = np.split(whole[name], indices)
    for index, is_terminal in enumerate(terminal):
        yield whole | {name: parts[index] for name, parts in split.items()} | {"terminal": bool(is_terminal)}


def _rows_of(batch: Any, rows: Any) -> Any:
    return map_arrays(lambda part: part[rows], batch)
