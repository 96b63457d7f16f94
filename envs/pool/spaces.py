"""Flattens observations of any space into vectors, and converts rows of numbers to actions of any space."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from curvrl.envs.worlds.batches import row
from curvrl.errors import require

Path = tuple[str | int, ...]
DISCRETE_SPACES = spaces.Discrete | spaces.MultiDiscrete


def leaves(space: spaces.Space) -> list[tuple[Path, Any]]:
    """The spaces inside `Dict`s and `Tuple`s, in Gymnasium's order, each with its keys."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [((), space)]
    inner = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    return [((key, *path), leaf_space) for key, part in inner for path, leaf_space in leaves(part)]


def leaf(values: Any, path: Path) -> Any:
    """The entry of a nested dict or tuple at `path`."""
    for key in path:
        values = values[key]
    return values


def name_of(path: Path) -> str:
    return "/".join(map(str, path))


def nested(space: spaces.Space, parts: Any) -> Any:
    """Rebuild the space's nested structure from an iterator with a value for each leaf."""
    if isinstance(space, spaces.Dict):
        return {key: nested(part, parts) for key, part in space.items()}
    return tuple(nested(part, parts) for part in space) if isinstance(space, spaces.Tuple) else next(parts)


def discrete_sizes(space: Any) -> np.ndarray:
    """The number of values of each discrete component of a `Discrete` or `MultiDiscrete` space."""
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)


def flat_mask(mask: Any) -> np.ndarray:
    """One observation's action mask as a new row. It may come as one list for each part of the action."""
    return np.array(np.hstack(mask) if isinstance(mask, list | tuple) else mask, bool).ravel()


class Encoder:
    """Flattens a batch of observations as `gymnasium.spaces.flatten` does: discrete values become one-hot."""

    def __init__(self, space: spaces.Space) -> None:
        self.leaves = leaves(space)
        self.sizes = [spaces.flatdim(part) for _, part in self.leaves]
        self.size = sum(self.sizes)

    def __call__(self, batch: Any) -> np.ndarray:
        """A new float32 array of shape (batch, size)."""
        if len(self.leaves) == 1:
            return self._encode(leaf(batch, self.leaves[0][0]), self.leaves[0][1], self.size)
        pairs = zip(self.leaves, self.sizes, strict=True)
        return np.concatenate([self._encode(leaf(batch, path), part, size) for (path, part), size in pairs], 1)

    @staticmethod
    def _encode(values: Any, space: Any, size: int) -> np.ndarray:
        if not isinstance(space, DISCRETE_SPACES):
            return np.array(values, np.float32).reshape(-1, size)
        counts = discrete_sizes(space)
        chosen = np.reshape(values, (-1, len(counts))).astype(int) - np.ravel(space.start)
        if not ((chosen >= 0) & (chosen < counts)).all():
            require(False, f"An observation does not fit its space {space}. Correct the space, or the values.")
        one_hot = np.zeros((len(chosen), size), np.float32)
        one_hot[np.arange(len(chosen))[:, None], chosen + (counts.cumsum() - counts)] = 1
        return one_hot


def standardised(vectors: np.ndarray, mean: Any, gain: Any, clip: Any) -> np.ndarray:
    """Compute `(vectors - mean) * gain`, clipped to [-clip, clip], in place."""
    vectors -= mean
    vectors *= gain
    return np.minimum(np.maximum(vectors, -clip, out=vectors), clip, out=vectors)


class ActionParts:
    """The layout of an action of any space as one flat row.

    A row holds the continuous actions, then the discrete actions counted from 0, then the binary actions. A network's
    outputs are in the same order, with a logit for each value of a discrete action.

    Attributes:
        low, high: the bounds of the continuous actions. Integer boxes are rounded, so theirs are widened by 0.5.
        middle, half_range: of each column of a row. They are 0 and 1 for an action that is not continuous.
        counts: the number of values of each discrete action.
        places: each leaf of the space, with its slice of a row.
        mask_sizes: the number of entries that an environment's mask has for each action that it covers. It covers the
            discrete actions, or if there are none the binary ones, with an entry for 0 and one for 1.
        mask_columns: for each entry of an environment's mask, its column in the result of `masks`.
    """

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        leaf_spaces = [part for _, part in leaves(space)]
        boxes = [part for part in leaf_spaces if isinstance(part, spaces.Box)]
        margins = [0 if np.issubdtype(box.dtype, np.floating) else 0.5 for box in boxes]
        widened = list(zip(boxes, margins, strict=True))
        self.low = np.array([bound - margin for box, margin in widened for bound in box.low.flat], np.float32)
        self.high = np.array([bound + margin for box, margin in widened for bound in box.high.flat], np.float32)
        self.counts = [
            int(count) for part in leaf_spaces if isinstance(part, DISCRETE_SPACES) for count in discrete_sizes(part)
        ]
        self.n_continuous = len(self.low)
        self.n_logits = sum(self.counts)
        self.n_binary = sum(math.prod(part.shape) for part in leaf_spaces if isinstance(part, spaces.MultiBinary))
        self.size = self.n_continuous + len(self.counts) + self.n_binary
        self.outputs = self.n_continuous + self.n_logits + self.n_binary
        others = 0, self.size - self.n_continuous
        self.middle = np.pad(self.high / 2 + self.low / 2, others)
        self.half_range = np.pad(self.high / 2 - self.low / 2, others, constant_values=1)
        self.mask_sizes = self.counts or [2] * self.n_binary
        self.mask_columns = np.arange(self.n_continuous, self.n_continuous + (self.n_logits or self.n_binary))
        if not self.counts:
            self.mask_columns = np.column_stack([self.mask_columns + self.n_binary, self.mask_columns]).ravel()
        starts = {"continuous": 0, "discrete": self.n_continuous, "binary": self.n_continuous + len(self.counts)}
        self.places = []
        for part in leaf_spaces:
            if isinstance(part, spaces.Box):
                kind = "continuous"
            elif isinstance(part, DISCRETE_SPACES):
                kind = "discrete"
            else:
                kind = "binary"
            self.places.append((part, slice(starts[kind], starts[kind] + math.prod(part.shape))))
            starts[kind] = self.places[-1][1].stop

    @property
    def is_mixed(self) -> bool:
        """Whether the space has more than one of continuous, discrete and binary actions."""
        return len([size for size in (self.n_continuous, self.n_logits, self.n_binary) if size]) > 1

    def actions(self, rows: np.ndarray) -> Any:
        """Convert rows (batch, size) to the environment's structure and dtypes, clipped to its bounds."""
        if self.places[0][0] is self.space:  # nothing is nested
            return self._part(rows, self.space)
        return nested(self.space, (self._part(rows[:, place], part) for part, place in self.places))

    def listed(self, actions: Any) -> np.ndarray:
        """Convert a batch of actions to an array with one entry per environment, as a VecEnv takes it."""
        if isinstance(actions, np.ndarray):
            return actions
        count = len(leaf(actions, leaves(self.space)[0][0]))
        return np.fromiter((row(actions, index) for index in range(count)), object, count)

    def rows(self, actions: Any) -> np.ndarray:
        """The reverse of `actions`."""
        columns = {}
        for (path, _), (part, place) in zip(leaves(self.space), self.places, strict=True):
            values = np.asarray(leaf(actions, path), np.float64) - getattr(part, "start", 0)
            columns[place.start] = values.reshape(len(values), -1)
        return np.concatenate([columns[start] for start in sorted(columns)], 1, dtype=np.float32)

    def unsquashed(self, rows: np.ndarray) -> np.ndarray:
        """Rescale the continuous actions of `rows` from [-1, 1] to [low, high]."""
        return self.middle + rows * self.half_range

    def squashed(self, rows: np.ndarray) -> np.ndarray:
        """Rescale the continuous actions of `rows` from [low, high] to [-1, 1]."""
        return (rows - self.middle) / np.maximum(self.half_range, 1e-30)

    def masks(self, given: Any, count: int) -> np.ndarray:
        """Validate the user's action masks and widen them to (count, outputs). Other outputs get True.

        A binary action's column says whether it may be 1. Further columns at the end say whether each may be 0.
        """
        require(self.mask_sizes, f"Action masks need choices among the actions, but the space is {self.space}.")
        legal = np.asarray(given, bool)
        n_entries = len(self.mask_columns)
        require(
            legal.size == count * n_entries,
            f"action_masks must have {n_entries} entries for each observation, but has {legal.size / count:g}.",
        )
        masks = np.ones((count, self.outputs + (0 if self.counts else self.n_binary)), bool)
        masks[:, self.mask_columns] = legal = legal.reshape(count, -1)
        starts = np.cumsum(self.mask_sizes) - self.mask_sizes
        require(np.logical_or.reduceat(legal, starts, 1).all(), "action_masks allows no action at all.")
        return masks

    @staticmethod
    def _part(values: np.ndarray, space: Any) -> np.ndarray:
        values = values.reshape(-1, *space.shape)
        if isinstance(space, DISCRETE_SPACES):
            return (values.astype(int) + space.start).astype(space.dtype)
        if isinstance(space, spaces.Box):
            values = values if space.dtype.kind == "f" else np.rint(values)
            values = np.minimum(np.maximum(values, space.low), space.high)
        return values.astype(space.dtype, copy=False)
