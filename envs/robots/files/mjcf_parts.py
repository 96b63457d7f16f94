"""The shapes and actuators of a compiled MuJoCo model."""

import math
from typing import Any

import numpy as np

from curvrl.envs.robots.files.description import UNLIMITED, Actuator, Description, Shape
from curvrl.envs.robots.files.frames import frame, from_quaternions
from curvrl.errors import import_extra

mujoco: Any = import_extra("mujoco", "mujoco")
ADDED_PREFIX = "curvrl "  # starts the name of every element that is not in the robot's file
_CONSTRAINTS = ("CONTACT", "EQUALITY", "FRICTIONLOSS", "LIMIT")
_JOINT_TRANSMISSIONS = (int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT))
_ACTUATOR_GROUPS = 31  # only groups below this can be disabled
_GEOMS = mujoco.mjtGeom
_NEGLIGIBLE_MARGIN = 0.01
_SHOWN_GROUPS = 3  # as in MuJoCo's viewer


def name_of(model: Any, kind: str, index: int) -> str:
    """Return the name of a model's element, or one such as "body 3" if it has none."""
    return getattr(model, kind)(int(index)).name or f"{kind} {index}"


def placed(position: np.ndarray, quaternion: np.ndarray) -> np.ndarray:
    """Convert MuJoCo's position and quaternion (w, x, y, z) to a 4 by 4 transform."""
    return frame(position, from_quaternions(quaternion[None, [1, 2, 3, 0]])[0])


def is_disabled(model: Any, feature: str) -> bool:
    """Return whether the model's flags disable a feature, such as "LIMIT". "CONSTRAINT" disables four at once."""
    bits = int(getattr(mujoco.mjtDisableBit, f"mjDSBL_{feature}"))
    if feature in _CONSTRAINTS:
        bits |= int(mujoco.mjtDisableBit.mjDSBL_CONSTRAINT)
    return bool(model.opt.disableflags & bits)


def solid_geoms(model: Any) -> np.ndarray:
    """Return a mask of the geoms that can collide."""
    solid = (model.geom_contype | model.geom_conaffinity) != 0
    solid[model.pair_geom1] = solid[model.pair_geom2] = True
    return solid & (not is_disabled(model, "CONTACT"))


def shapes(model: Any, body: int) -> tuple[list[Shape], list[Shape]]:
    """Return a body's collision shapes and its visual shapes."""
    solid = solid_geoms(model)
    collisions = []
    visuals = []
    for geom in np.flatnonzero(model.geom_bodyid == body):
        if shape := _shape(model, int(geom)):
            if solid[geom]:
                collisions.append(shape)
            if model.geom_group[geom] < _SHOWN_GROUPS and shape.colour and shape.colour[3]:
                visuals.append(shape)
    return collisions, visuals


def _shape(model: Any, geom: int) -> Shape | None:
    kind = int(model.geom_type[geom])
    size = model.geom_size[geom].tolist()
    shape = Shape("sphere", (size[0],), placed(model.geom_pos[geom], model.geom_quat[geom]))
    if kind in (_GEOMS.mjGEOM_CAPSULE, _GEOMS.mjGEOM_CYLINDER):
        shape.kind = "capsule" if kind == _GEOMS.mjGEOM_CAPSULE else "cylinder"
        shape.size = (size[0], 2 * size[1])
    elif kind == _GEOMS.mjGEOM_BOX:
        shape.kind = "box"
        shape.size = tuple(2 * half_side for half_side in size)
    elif kind == _GEOMS.mjGEOM_MESH:
        mesh = model.geom_dataid[geom]
        vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
        faces = model.mesh_face[model.mesh_faceadr[mesh] :][: model.mesh_facenum[mesh]]
        shape.kind = "mesh"
        shape.size = (1, 1, 1)
        shape.mesh = (vertices, faces)
    elif kind == _GEOMS.mjGEOM_ELLIPSOID:
        import trimesh

        ball = trimesh.creation.icosphere(2)
        shape.kind = "mesh"
        shape.size = tuple(size)
        shape.mesh = (np.asarray(ball.vertices), np.asarray(ball.faces))
    elif kind != _GEOMS.mjGEOM_SPHERE:
        return None
    material = model.geom_matid[geom]
    rgba = model.geom_rgba[geom].tolist()
    if material >= 0 and rgba == [0.5, 0.5, 0.5, 1]:  # MuJoCo's default colour gives way to the material's
        rgba = model.mat_rgba[material].tolist()
    shape.colour = tuple(rgba)
    return shape


def read_actuators(model: Any, robot: Description) -> list[Actuator]:
    """Return an `Actuator` for each control, and narrow each joint's torque limits to what its actuator can give."""
    actuators: list[Actuator] = []
    actuated_joints = model.actuator_trnid[np.isin(model.actuator_trntype, _JOINT_TRANSMISSIONS), 0]
    for index in range(model.nactuator):
        name = name_of(model, "actuator", index)
        joints = _moved_joints(model, index, robot)
        law = _law(model, index) if len(joints) == 1 else None
        controls = range(model.actuator_ctrladr[index], model.actuator_ctrladr[index] + model.actuator_ctrlnum[index])
        is_enabled = _is_enabled(model, index)
        for position, control in enumerate(controls):
            span = tuple(model.actuator_ctrlrange[control].tolist())
            control_name = name if len(controls) == 1 else f"{name}[{position}]"
            actuators.append(Actuator(control_name, span, joints, law, index, is_enabled))
            if not span[0] < span[1]:
                actuators[-1].span = UNLIMITED
        if law is None:
            continue
        joint = robot.joints[joints[0]]
        gain, bias, stiffness, damping = law
        low, high = joint.torques
        bounds = []
        if model.actuator_forcelimited[index]:
            bounds.append(model.actuator_forcerange[index] * model.actuator_gear[index, 0])
        if not (stiffness or damping):
            bounds.append(np.multiply(actuators[-1].span, gain) + bias)
        for bound in bounds:
            low = max(low, float(bound.min()))
            high = min(high, float(bound.max()))
        if (actuated_joints == model.actuator_trnid[index, 0]).sum() == 1:
            joint.torques = (low, high)
        # Without a ctrlrange, a position servo spans its joint's limits, and a motor its torque limits.
        if actuators[-1].span == UNLIMITED and (stiffness or not damping):
            ends = np.multiply(joint.limits, stiffness) if stiffness else np.array([low, high])
            actuators[-1].span = tuple(sorted(((ends - bias) / gain).tolist()))
    return actuators


def actuated_bodies(model: Any, index: int) -> list[int]:
    """Return the bodies that an actuator acts on."""
    kind = int(model.actuator_trntype[index])
    target = model.actuator_trnid[index, 0]
    if kind == mujoco.mjtTrn.mjTRN_BODY:
        return [int(target)]
    if kind in (mujoco.mjtTrn.mjTRN_SITE, mujoco.mjtTrn.mjTRN_SLIDERCRANK):
        return [int(model.site_bodyid[target])]
    sites = _wrapped(model, index, mujoco.mjtWrap.mjWRAP_SITE)
    return model.jnt_bodyid[_joint_ids(model, index)].tolist() + model.site_bodyid[sites].tolist()


def _is_enabled(model: Any, index: int) -> bool:
    group = int(model.actuator_group[index])
    is_group_disabled = 0 <= group < _ACTUATOR_GROUPS and model.opt.disableactuator & (1 << group)
    return not (is_group_disabled or is_disabled(model, "ACTUATION"))


def _moved_joints(model: Any, index: int, robot: Description) -> list[str]:
    """Return the names of the robot's joints that an actuator moves."""
    return [name for joint in _joint_ids(model, index) if (name := name_of(model, "joint", joint)) in robot.joints]


def _joint_ids(model: Any, index: int) -> list[int]:
    """Return the joints that an actuator moves, directly or through a fixed tendon."""
    if model.actuator_trntype[index] in _JOINT_TRANSMISSIONS:
        return [int(model.actuator_trnid[index, 0])]
    return _wrapped(model, index, mujoco.mjtWrap.mjWRAP_JOINT)


def _wrapped(model: Any, index: int, kind: Any) -> list[int]:
    """Return the ids of the joints or sites along an actuator's tendon, if it has one."""
    if model.actuator_trntype[index] != mujoco.mjtTrn.mjTRN_TENDON:
        return []
    tendon = model.actuator_trnid[index, 0]
    wraps = range(model.tendon_adr[tendon], model.tendon_adr[tendon] + model.tendon_num[tendon])
    return [int(model.wrap_objid[wrap]) for wrap in wraps if model.wrap_type[wrap] == kind]


def _law(model: Any, index: int) -> tuple[float, float, float, float] | None:
    """Return an actuator's `Actuator.law`, or None if its torque is not such an affine function."""
    is_affine = (
        model.actuator_trntype[index] == mujoco.mjtTrn.mjTRN_JOINT
        and model.actuator_dyntype[index] == mujoco.mjtDyn.mjDYN_NONE
        and model.actuator_gaintype[index] == mujoco.mjtGain.mjGAIN_FIXED
        and int(model.actuator_biastype[index]) in (mujoco.mjtBias.mjBIAS_NONE, mujoco.mjtBias.mjBIAS_AFFINE)
        and model.actuator_plugin[index] < 0
        and not (model.actuator_delay[index] or model.actuator_armature[index] or model.actuator_damping[index])
    )
    gear = float(model.actuator_gear[index, 0])
    gain = float(model.actuator_gainprm[index, 0])
    if not (is_affine and gear and gain):
        return None
    has_bias = model.actuator_biastype[index] == mujoco.mjtBias.mjBIAS_AFFINE
    constant, by_length, by_speed = model.actuator_biasprm[index, :3].tolist() if has_bias else (0.0, 0.0, 0.0)
    return gear * gain, gear * constant, 0 - gear**2 * by_length, 0 - gear**2 * by_speed


def lacking_in_pybullet(model: Any, bodies: list[int], scenery: np.ndarray, mimics: list[int]) -> list[str]:
    """Return a phrase for each of the model's features that PyBullet cannot simulate. `scenery` is a mask of geoms."""
    is_robot_body = np.isin(np.arange(model.nbody), bodies)
    solid = solid_geoms(model)
    exerts_force = (model.tendon_stiffness != 0) | (model.tendon_damping != 0) | (model.tendon_frictionloss != 0)
    exerts_force |= model.tendon_stiffnesspoly.any(axis=1) | model.tendon_dampingpoly.any(axis=1)
    has_rotor = (model.actuator_armature != 0) | (model.actuator_damping != 0) | model.actuator_dampingpoly.any(axis=1)
    is_active = model.eq_active0 & (not is_disabled(model, "EQUALITY"))
    is_nonlinear = model.jnt_stiffnesspoly.any(axis=1) | model.dof_dampingpoly[model.jnt_dofadr].any(axis=1)
    is_free = model.jnt_type == mujoco.mjtJoint.mjJNT_FREE
    has_resistance = (model.dof_armature + model.dof_damping + model.dof_frictionloss)[model.jnt_dofadr] > 0
    features = [
        ("the ball joint", "joint", model.jnt_type == mujoco.mjtJoint.mjJNT_BALL),
        ("the spring of", "joint", (model.jnt_stiffness != 0) | is_nonlinear),
        ("the damping or armature of the free", "joint", is_free & has_resistance),
        ("the tendon", "tendon", exerts_force | model.tendon_limited | (model.tendon_armature != 0)),
        ("the armature or damping of", "actuator", has_rotor),
        ("the limit's margin of", "joint", model.jnt_limited & (model.jnt_margin > _NEGLIGIBLE_MARGIN)),
        ("the mocap", "body", is_robot_body & (model.body_mocapid >= 0)),
        ("the adhesion or surface velocity of", "geom", (model.geom_adhesion != 0) | model.geom_surfacevel.any(axis=1)),
        ("the constraint", "equality", is_active & ~np.isin(np.arange(model.neq), mimics)),
        ("the gravity compensation of", "body", model.body_gravcomp != 0),
        ("the second tree, with", "joint", ~is_robot_body[model.jnt_bodyid]),
        ("the second tree, beside the free", "joint", is_free & (len(set(model.body_rootid[bodies])) > 1)),
        ("the scenery", "geom", scenery),
        ("the shape", "geom", solid & np.isin(model.geom_type, (int(_GEOMS.mjGEOM_HFIELD), int(_GEOMS.mjGEOM_SDF)))),
    ]
    unsupported = [
        f"{text} {name_of(model, kind, int(mask.argmax()))!r}" for text, kind, mask in features if mask.any()
    ]
    if math.hypot(model.opt.density, model.opt.viscosity):
        unsupported.append("a fluid")
    if model.nflex:
        unsupported.append("a flex")
    if model.nplugin:
        unsupported.append("a plugin")
    if model.pair_adhesion.any():
        unsupported.append("a contact pair with adhesion")
    for flag in ("override", "sleep"):
        if model.opt.enableflags & getattr(mujoco.mjtEnableBit, f"mjENBL_{flag.upper()}"):
            unsupported.append(f"the flag {flag!r}")
    return unsupported
