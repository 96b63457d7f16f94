"""Describing the robot that MuJoCo compiles from an MJCF file."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from curvrl.envs.robots.files.description import UNLIMITED, Description, Joint, Keyframe, Link
from curvrl.envs.robots.files.frames import about, frame
from curvrl.envs.robots.files.inertia import settle_masses
from curvrl.envs.robots.files.mjcf_contacts import colliding_bodies, find_floor, scenery_geoms
from curvrl.envs.robots.files.mjcf_parts import (
    actuated_bodies,
    is_disabled,
    lacking_in_pybullet,
    mujoco,
    name_of,
    placed,
    read_actuators,
    shapes,
)
from curvrl.envs.robots.files.xacro_macros import XacroArgs, expanded
from curvrl.errors import UserError, require

_TYPES = mujoco.mjtJoint


def read_mjcf(text: str, path: Path, fixed_base: bool, xacro_args: XacroArgs = None) -> Description:
    """Compile an MJCF file with MuJoCo, and describe its robot."""
    text = expanded(text, path, xacro_args)
    try:
        name = str(path) if path.suffix == ".xml" else f"{path}.xml"  # MuJoCo picks its parser by the suffix
        spec = mujoco.MjSpec.from_file(name, include={name: text.encode()} if name != str(path) else None)
        spec.compiler.fusestatic = False  # sensors may ask for any body
        model = spec.compile()
    except ValueError as error:
        hint = ' For PyBullet\'s own dialect, set reader = "pybullet".' if "coordinate" in str(error) else ""
        raise UserError(f"MuJoCo cannot read {path}: {' '.join(str(error).split())}.{hint}") from None
    require(model.njnt, f"{path.name} has no joint.")
    roots = _robot_roots(model)
    base = roots[0]
    bodies = np.flatnonzero(np.isin(model.body_rootid, roots)).tolist()
    is_free = _is_free(model, base)
    require(not (fixed_base and is_free), f"fixed_base is for URDF files. In {path.name}, delete the free joint.")
    robot = Description(path, {}, {}, name_of(model, "body", base), is_free, spec=spec)
    robot.gravity = (0, 0, 0) if is_disabled(model, "GRAVITY") else tuple(model.opt.gravity.tolist())
    robot.timestep = model.opt.timestep
    robot.other_free_roots = [name_of(model, "body", root) for root in roots[1:] if _is_free(model, root)]
    if is_free:
        robot.origin = placed(model.body_pos[base], model.body_quat[base])
        robot.links[robot.base] = Link(robot.base)  # the root comes first
    if not all(_is_free(model, root) for root in roots):
        robot.links["world"] = Link("world")
    for body in bodies:
        _add_body(robot, model, body)

    floor, robot.floor_height = find_floor(model, bodies)
    robot.has_floor = floor is not None
    robot.colliding = colliding_bodies(model, bodies, floor, robot)
    robot.actuators = read_actuators(model, robot)
    mimics = [] if is_disabled(model, "EQUALITY") else _add_mimics(robot, model)
    robot.only_in_mujoco += lacking_in_pybullet(model, bodies, scenery_geoms(model, bodies, floor), mimics)
    robot.keyframes = {name_of(model, "key", key): _keyframe(model, key, base, robot) for key in range(model.nkey)}
    settle_masses(robot)
    if outside := [
        joint.name for joint in robot.movable.values() if not joint.stops[0] <= joint.start <= joint.stops[1]
    ]:
        robot.notes.append(f"Without a rest_pose, these joints start beyond their limits: {', '.join(outside)}.")
    return robot


def _is_free(model: Any, body: int) -> bool:
    return bool(model.body_jntnum[body] and model.jnt_type[model.body_jntadr[body]] == _TYPES.mjJNT_FREE)


def _robot_roots(model: Any) -> list[int]:
    """Return the root bodies of the robot's kinematic trees. The other trees are scenery.

    The robot is the trees that have actuators, or if none has, those with the most hinges and slides. The first root is
    its base: that of the tree with the most actuators, then with the most joints.
    """
    joints = Counter(model.body_rootid[model.jnt_bodyid].tolist())
    actuators: Counter[int] = Counter()
    for index in range(model.nactuator):
        actuators.update(set(model.body_rootid[actuated_bodies(model, index)].tolist()) & joints.keys())
    is_scalar = np.isin(model.jnt_type, (int(_TYPES.mjJNT_HINGE), int(_TYPES.mjJNT_SLIDE)))
    drivable = Counter(model.body_rootid[model.jnt_bodyid[is_scalar]].tolist())
    longest = {root for root, count in drivable.items() if count == max(drivable.values())}
    roots = set(actuators) or longest or {min(joints)}
    return sorted(roots, key=lambda root: (-actuators[root], -joints[root], root))


def _keyframe(model: Any, key: int, base: int, robot: Description) -> Keyframe:
    qpos = model.key_qpos[key]
    qvel = model.key_qvel[key]
    joints = {name: index for index in range(model.njnt) if (name := name_of(model, "joint", index)) in robot.joints}
    angles = {name: float(qpos[model.jnt_qposadr[index]]) for name, index in joints.items()}
    speeds = {name: float(qvel[model.jnt_dofadr[index]]) for name, index in joints.items()}
    keyframe = Keyframe(key, angles, speeds, model.key_ctrl[key].copy())
    if robot.is_free:
        start = model.jnt_qposadr[model.body_jntadr[base]]
        pose = qpos[start : start + 7]
        origin = placed(pose[:3], pose[3:])
        linear, local_angular = qvel[model.body_dofadr[base] :][:6].reshape(2, 3)
        keyframe.velocity = np.concatenate([linear, origin[:3, :3] @ local_angular])
        if not np.allclose(pose, model.qpos0[start : start + 7]):
            keyframe.origin = origin
    return keyframe


def _add_body(robot: Description, model: Any, body: int) -> None:
    """Add a MuJoCo body to the description.

    A body may have several joints, anywhere in it. Each gets a link of its own, as in URDF.
    """
    name = name_of(model, "body", body)
    parent = name_of(model, "body", model.body_parentid[body])
    origin = placed(model.body_pos[body], model.body_quat[body])
    first = model.body_jntadr[body]
    joint_indices = [
        index
        for index in range(first, first + model.body_jntnum[body])
        if int(model.jnt_type[index]) in (_TYPES.mjJNT_HINGE, _TYPES.mjJNT_SLIDE)
    ]
    for index in joint_indices:
        joint = _joint(model, index, parent)
        pivot = model.jnt_pos[index]
        is_hinge = joint.kind == "hinge"
        to_zero = frame(rotation=about(joint.axis, -joint.start)) if is_hinge else frame(-joint.start * joint.axis)
        joint.origin = origin @ frame(pivot) @ to_zero
        origin = frame(-pivot)
        joint.child = parent = name if index == joint_indices[-1] and not pivot.any() else f"{name} at {joint.name}"
        robot.joints[joint.name] = joint
        robot.links[parent] = Link(parent)
    if parent != name and not _is_free(model, body):
        robot.joints[f"weld of {name}"] = Joint(f"weld of {name}", "fixed", parent, name, origin)
    centre = placed(model.body_ipos[body], model.body_iquat[body])
    inertia = np.diag(model.body_inertia[body])
    robot.links[name] = Link(name, float(model.body_mass[body]), centre, inertia, *shapes(model, body))


def _joint(model: Any, index: int, parent: str) -> Joint:
    is_hinge = model.jnt_type[index] == _TYPES.mjJNT_HINGE
    dof = model.jnt_dofadr[index]
    return Joint(
        name_of(model, "joint", index),
        "hinge" if is_hinge else "slide",
        parent,
        "",
        axis=model.jnt_axis[index].copy(),
        limits=tuple(model.jnt_range[index].tolist()) if model.jnt_limited[index] else UNLIMITED,
        torques=tuple(model.jnt_actfrcrange[index].tolist()) if model.jnt_actfrclimited[index] else UNLIMITED,
        damping=0.0 if is_disabled(model, "DAMPER") else float(model.dof_damping[dof]),
        friction=0.0 if is_disabled(model, "FRICTIONLOSS") else float(model.dof_frictionloss[dof]),
        armature=float(model.dof_armature[dof]),
        start=float(model.qpos0[model.jnt_qposadr[index]]),
        has_stops=not is_disabled(model, "LIMIT"),
    )


def _add_mimics(robot: Description, model: Any) -> list[int]:
    """Turn linear equalities between two joints into mimic joints, and return the indices of these equalities."""
    equalities = []
    actuated = {name for actuator in robot.actuators for name in actuator.joints if actuator.law}
    for index in np.flatnonzero((model.eq_type == mujoco.mjtEq.mjEQ_JOINT) & model.eq_active0 & (model.eq_obj2id >= 0)):
        joint = robot.joints.get(name_of(model, "joint", model.eq_obj1id[index]))
        leader = robot.joints.get(name_of(model, "joint", model.eq_obj2id[index]))
        shift, factor, *higher_terms = model.eq_data[index, :5].tolist()
        if joint is None or leader is None or any(higher_terms) or not factor:
            continue
        if joint.name in actuated:  # invert the relation, so that the actuated joint leads
            joint, leader = leader, joint
            shift = -shift / factor
            factor = 1 / factor
        leads = any(follower.leader == joint.name for follower in robot.followers)
        if joint.name not in actuated and joint.leader is None and leader.leader is None and not leads:
            joint.leader = leader.name
            joint.multiplier = factor
            joint.offset = joint.start + shift - factor * leader.start
            equalities.append(int(index))
    return equalities
