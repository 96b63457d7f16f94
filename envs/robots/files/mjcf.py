"""Describing the robot that MuJoCo compiles from an MJCF file."""

from pathlib import Path
from typing import Any

import numpy as np

from curvrl.envs.robots.files.description import UNLIMITED, Description, Joint, Link
from curvrl.envs.robots.files.frames import about, frame
from curvrl.envs.robots.files.inertia import settle_masses
from curvrl.envs.robots.files.mjcf_parts import (
    colliding_bodies,
    find_floor,
    lacking_in_pybullet,
    mujoco,
    name_of,
    placed,
    read_actuators,
    shapes,
)
from curvrl.errors import UserError, require

_TYPES = mujoco.mjtJoint


def read_mjcf(text: str, path: Path, fixed_base: bool) -> Description:
    """Compile an MJCF file with MuJoCo, and describe its robot."""
    try:
        name = str(path) if path.suffix == ".xml" else f"{path}.xml"  # MuJoCo picks its parser by the suffix
        spec = mujoco.MjSpec.from_file(name, include={name: text.encode()} if name != str(path) else None)
        spec.compiler.fusestatic = False  # sensors may ask for any body
        model = spec.compile()
    except ValueError as error:
        hint = ' For PyBullet\'s own dialect, set reader = "pybullet".' if "coordinate" in str(error) else ""
        raise UserError(f"MuJoCo cannot read {path}: {' '.join(str(error).split())}.{hint}") from None
    require(model.njnt, f"{path.name} has no joint.")
    base = _base(model)
    bodies = [body for body in range(model.nbody) if model.body_rootid[body] == base]
    is_free = model.body_jntnum[base] > 0 and model.jnt_type[model.body_jntadr[base]] == _TYPES.mjJNT_FREE
    require(not (fixed_base and is_free), f"fixed_base is for URDF files. In {path.name}, delete the free joint.")
    robot = Description(path, {}, {}, name_of(model, "body", base), bool(is_free), spec=spec)
    robot.gravity = (0, 0, 0) if _is_disabled(model, "GRAVITY") else tuple(model.opt.gravity.tolist())
    robot.timestep = model.opt.timestep
    if is_free:
        robot.origin = placed(model.body_pos[base], model.body_quat[base])
    else:
        robot.links["world"] = Link("world")
    for body in bodies:
        _add_body(robot, model, body)

    floor, robot.floor_height = find_floor(model)
    robot.colliding = colliding_bodies(model, bodies, floor, robot)
    robot.actuators = read_actuators(model, robot)
    mimics = _add_mimics(robot, model)
    robot.only_in_mujoco += lacking_in_pybullet(model, bodies, floor, mimics)
    qpos_indices = {name_of(model, "joint", index): model.jnt_qposadr[index] for index in range(model.njnt)}
    for key in range(model.nkey):
        robot.poses[name_of(model, "key", key)] = {
            joint_name: float(model.key_qpos[key, qpos_indices[joint_name]]) for joint_name in robot.movable
        }
    settle_masses(robot)
    if outside := [
        joint.name for joint in robot.movable.values() if not joint.limits[0] <= joint.start <= joint.limits[1]
    ]:
        robot.notes.append(f"Without a rest_pose, these joints start beyond their limits: {', '.join(outside)}.")
    return robot


def _is_disabled(model: Any, feature: str) -> bool:
    return bool(model.opt.disableflags & getattr(mujoco.mjtDisableBit, f"mjDSBL_{feature}"))


def _base(model: Any) -> int:
    """Return the robot's root body: that of the tree with the most actuated joints, then with the most joints.

    The other trees are scenery.
    """
    roots = model.body_rootid[model.jnt_bodyid]
    actuated = model.actuator_trnid[model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT, 0]
    return int(max(roots, key=lambda root: ((roots[actuated] == root).sum(), (roots == root).sum())))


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
    if parent != name and robot.links:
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
        damping=float(model.dof_damping[dof]),
        friction=float(model.dof_frictionloss[dof]),
        armature=float(model.dof_armature[dof]),
        start=float(model.qpos0[model.jnt_qposadr[index]]),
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
