"""Which geoms of a compiled MuJoCo model collide, with each other and with the floor."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from curvrl.envs.robots.files.description import Description
from curvrl.envs.robots.files.mjcf_parts import is_disabled, mujoco, name_of, solid_geoms


def touching_geoms(model: Any, geom: int) -> np.ndarray:
    """Return a mask of the geoms that can collide with a static geom."""
    mask = (model.geom_contype & model.geom_conaffinity[geom] | model.geom_conaffinity & model.geom_contype[geom]) != 0
    body = model.geom_bodyid[geom]
    other_bodies = model.geom_bodyid
    signatures = (np.minimum(body, other_bodies) << 16) + np.maximum(body, other_bodies)
    mask &= (model.body_weldid[other_bodies] != 0) & ~np.isin(signatures, model.exclude_signature)
    mask[model.pair_geom1[model.pair_geom2 == geom]] = True
    mask[model.pair_geom2[model.pair_geom1 == geom]] = True
    return mask & solid_geoms(model)


def find_floor(model: Any, bodies: Sequence[int]) -> tuple[int | None, float | None]:
    """Return the geom id and the height of the first horizontal plane that `bodies` collide with.

    If they collide with none, the id is None, and the height is that of any horizontal plane, or None.
    """
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    planes = np.flatnonzero((model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE) & (data.geom_xmat[:, 8] > 0.9999))
    for plane in planes.tolist():
        if np.isin(model.geom_bodyid[touching_geoms(model, plane)], bodies).any():
            return plane, float(data.geom_xpos[plane, 2])
    return None, float(data.geom_xpos[planes[0], 2]) if planes.size else None


def scenery_geoms(model: Any, bodies: Sequence[int], floor: int | None) -> np.ndarray:
    """Return a mask of the geoms, other than the floor and their own, that `bodies` can collide with."""
    is_own = np.isin(model.geom_bodyid, bodies)
    is_scenery = np.zeros(model.ngeom, bool)
    for geom in np.flatnonzero(~is_own).tolist():
        is_scenery[geom] = geom != floor and (touching_geoms(model, geom) & is_own).any()
    return is_scenery


def mixed_friction(model: Any, first: int, second: int) -> tuple[int, np.ndarray]:
    """Return the `condim` and the sliding, spinning and rolling friction that MuJoCo gives a contact of two geoms."""
    geoms = [first, second]
    priorities = model.geom_priority[geoms]
    if priorities[0] != priorities[1]:
        winner = geoms[priorities.argmax()]
        return int(model.geom_condim[winner]), model.geom_friction[winner]
    frictions = model.geom_friction[geoms]
    mixtures = {
        mujoco.mjtFricMix.mjFRICMIX_MAX: frictions.max(axis=0),
        mujoco.mjtFricMix.mjFRICMIX_MIN: frictions.min(axis=0),
        mujoco.mjtFricMix.mjFRICMIX_GEOMETRIC: np.sqrt(frictions.prod(axis=0)),
    }
    return int(model.geom_condim[geoms].max()), mixtures[mujoco.mjtFricMix(model.opt.fricmix)]


def floor_frictions(model: Any, floor: int | None) -> dict[int, float]:
    """Return the sliding friction of each geom that collides with the floor. None stands for a floor that we add."""
    if floor is None:
        has_mask = (model.geom_contype | model.geom_conaffinity) != 0
        geoms = np.flatnonzero(has_mask & solid_geoms(model) & (model.body_weldid[model.geom_bodyid] != 0))
        return {geom: float(model.geom_friction[geom, 0]) for geom in geoms.tolist()}
    frictions = {}
    for geom in np.flatnonzero(touching_geoms(model, floor)).tolist():
        condim, friction = mixed_friction(model, geom, floor)
        for pair in range(model.npair):
            if {model.pair_geom1[pair], model.pair_geom2[pair]} == {geom, floor}:
                condim = model.pair_dim[pair]
                friction = model.pair_friction[pair]
        frictions[geom] = float(friction[0]) if condim > 1 else 0.0
    return frictions


def colliding_bodies(
    model: Any, bodies: list[int], floor: int | None, robot: Description
) -> set[frozenset[str | None]]:
    """Return the pairs of links that MuJoCo lets collide, with None for the floor.

    Also sets each link's friction in `robot` to the one that it has on the floor.
    """
    if not solid_geoms(model).any():
        return set()
    names = {body: name_of(model, "body", body) for body in bodies}
    contype = model.body_contype
    conaffinity = model.body_conaffinity
    weld = model.body_weldid
    parent_weld = weld[model.body_parentid[weld]]
    filters_parents = not is_disabled(model, "FILTERPARENT")
    pairs: set[frozenset[str | None]] = set()
    for first, second in itertools.combinations(bodies, 2):
        are_adjacent = filters_parents and weld[first] and weld[first] == parent_weld[second]
        is_excluded = (first << 16) + second in model.exclude_signature
        masks_match = contype[first] & conaffinity[second] or contype[second] & conaffinity[first]
        if masks_match and not (weld[first] == weld[second] or are_adjacent or is_excluded):
            pairs.add(frozenset([names[first], names[second]]))
    for first, second in zip(model.geom_bodyid[model.pair_geom1], model.geom_bodyid[model.pair_geom2], strict=True):
        if first in names and second in names:
            pairs.add(frozenset([names[first], names[second]]))
    for geom, friction in floor_frictions(model, floor).items():
        if model.geom_bodyid[geom] in names:
            link = robot.links[names[model.geom_bodyid[geom]]]
            link.contact["lateral_friction"] = max(friction, link.contact.get("lateral_friction", 0))
            pairs.add(frozenset([link.name, None]))
    return pairs
