"""The floor of a MuJoCo scene: adding one, standing robots on it, and changing its friction."""

import itertools
from typing import Any

import numpy as np

from curvrl.envs.robots.files.description import Description
from curvrl.envs.robots.files.mjcf_contacts import find_floor, mixed_friction, touching_geoms
from curvrl.envs.robots.files.mjcf_parts import ADDED_PREFIX, mujoco, name_of, solid_geoms
from curvrl.errors import require

_EVERY_MASK = 0x7FFFFFFF
_FAR = 1e3


def robot_bodies(model: Any, robot: Description) -> list[int]:
    return [body for body in range(1, model.nbody) if name_of(model, "body", body) in robot.links]


def add_floor(spec: Any, model: Any, robot: Description) -> None:
    """Add a plane that every solid geom collides with, at that geom's friction. `model` is the compiled `spec`."""
    floor = spec.worldbody.add_geom(name=f"{ADDED_PREFIX}floor", type=mujoco.mjtGeom.mjGEOM_PLANE, size=(0, 0, 1))
    floor.contype = floor.conaffinity = _EVERY_MASK  # these assignments override the file's defaults
    floor.pos = (0, 0, robot.floor_height or 0)
    floor.alt.type = mujoco.mjtOrientation.mjORIENTATION_QUAT
    floor.quat = (1, 0, 0, 0)
    floor.margin = 0
    floor.gap = 0
    floor.condim = 3
    floor.friction = (0, 0, 0)
    floor.priority = model.geom_priority.min(initial=0)
    if robot.spec is None or model.opt.fricmix != mujoco.mjtFricMix.mjFRICMIX_MAX:
        floor.priority -= 1


class Footing:
    """Sets the height of one free kinematic tree above the floor."""

    def __init__(self, model: Any, data: Any, root: int, initial_qpos: np.ndarray) -> None:
        """Stand the tree on the floor in `initial_qpos`, in place, unless a keyframe has placed it there."""
        self._model = model
        self._data = data
        self._initial_qpos = initial_qpos
        self._floor, _ = find_floor(model, np.flatnonzero(model.body_rootid == root).tolist())
        self._geoms = []
        if self._floor is not None:
            is_in_tree = model.body_rootid[model.geom_bodyid] == root
            self._geoms = np.flatnonzero(touching_geoms(model, self._floor) & is_in_tree).tolist()
        start = model.jnt_qposadr[model.body_jntadr[root]]
        self._position = slice(start, start + 3)
        self._height = start + 2
        self._is_placed = not np.allclose(initial_qpos[start : start + 7], model.qpos0[start : start + 7])
        self._min_clearance = 0.0
        if self._is_placed:  # a keyframe may rest its feet a little inside a soft floor
            self._min_clearance = min(self._clearance(initial_qpos), 0)
        else:
            initial_qpos[self._height] -= self._clearance(initial_qpos)

    def stand(self, qpos: np.ndarray) -> None:
        """Lift the tree out of the floor, or lower it onto the floor if nothing has placed it. Changes `qpos`."""
        gap = self._clearance(qpos) - self._min_clearance
        may_lower = not self._is_placed and (qpos[self._position] == self._initial_qpos[self._position]).all()
        if gap < 0 or may_lower:
            qpos[self._height] -= gap

    def _clearance(self, qpos: np.ndarray) -> float:
        """Return the signed distance from the tree to the floor in the pose `qpos`."""
        model = self._model
        data = self._data
        data.qpos = qpos
        mujoco.mj_kinematics(model, data)
        return min(
            (mujoco.mj_geomDistance(model, data, self._floor, geom, _FAR, None) for geom in self._geoms), default=0
        )


class FloorFriction:
    """Changes the friction between the robot and the floor, and leaves that of the scene's other objects.

    The floor is the planes and height fields, or if there are none, all static geoms. MuJoCo mixes a contact's friction
    from those of its two geoms, so with other objects in the scene, the robot's contacts with the floor must be
    explicit pairs, which have a friction of their own.
    """

    def __init__(self, model: Any, robot: Description) -> None:
        self._model = model
        self._file_name = robot.path.name
        is_solid = solid_geoms(model)
        self._is_robot = is_solid & np.isin(model.geom_bodyid, robot_bodies(model, robot))
        is_static = is_solid & ~self._is_robot & (model.body_weldid[model.geom_bodyid] == 0)
        is_terrain = np.isin(model.geom_type, (int(mujoco.mjtGeom.mjGEOM_PLANE), int(mujoco.mjtGeom.mjGEOM_HFIELD)))
        self._is_floor = is_static & is_terrain if (is_static & is_terrain).any() else is_static
        self._has_objects = bool((is_solid & ~self._is_robot & ~self._is_floor).any() or model.nflex)
        first = model.pair_geom1
        second = model.pair_geom2
        self._pairs = self._is_robot[first] & self._is_floor[second] | self._is_floor[first] & self._is_robot[second]
        explicit = {frozenset(pair) for pair in zip(first.tolist(), second.tolist(), strict=True)}
        self._implicit_pairs = [
            (floor, geom)
            for floor in np.flatnonzero(self._is_floor).tolist()
            for geom in np.flatnonzero(touching_geoms(model, floor) & self._is_robot).tolist()
            if frozenset([floor, geom]) not in explicit
        ]

    def add_pairs(self, spec: Any) -> None:
        """If the scene has other objects, make the robot's contacts with the floor explicit in the model's `spec`."""
        if not self._has_objects:
            return
        model = self._model
        geoms = {geom.id: geom for geom in spec.geoms}
        for index in set(itertools.chain(*self._implicit_pairs)):
            geoms[index].name = name_of(model, "geom", index)
        for floor, geom in self._implicit_pairs:
            condim, (sliding, spinning, rolling) = mixed_friction(model, floor, geom)
            pair = spec.add_pair(geomname1=geoms[floor].name, geomname2=geoms[geom].name, condim=condim)
            pair.friction = sliding, sliding, spinning, rolling, rolling
            pair.margin = model.geom_margin[[floor, geom]].sum()
            pair.gap = model.geom_gap[[floor, geom]].sum()
            pair.solref[0] = pair.solimp[0] = np.nan  # the compiler mixes undefined ones from the geoms'

    def set(self, batch: Any, env_index: int, friction: float | None) -> None:
        """Set one environment's friction. None restores the file's."""
        model = self._model
        if self._implicit_pairs:
            require(
                not self._has_objects,
                f"{self._file_name} has objects besides the robot, so randomise must name friction before the robots "
                "are built: set it in the class, or as an option.",
            )
            geoms = self._is_robot | self._is_floor
            sliding = model.geom_friction[geoms, 0] if friction is None else friction
            batch.expand("geom_friction")[env_index, geoms, 0] = sliding
        if self._pairs.any():
            sliding = model.pair_friction[self._pairs, :2] if friction is None else friction
            batch.expand("pair_friction")[env_index, self._pairs, :2] = sliding
