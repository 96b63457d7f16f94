"""The MuJoCo model of a scene: the file's own, or one built from a URDF's description, with floor and motors."""

from pathlib import Path
from typing import Any

import numpy as np

from curvrl.envs.robots.bullet import pybullet
from curvrl.envs.robots.engines.base import Scene
from curvrl.envs.robots.engines.mujoco_floor import FloorFriction, add_floor
from curvrl.envs.robots.files.description import Description, Link, Shape
from curvrl.envs.robots.files.inertia import is_lopsided, principal
from curvrl.envs.robots.files.meshes import read_mesh
from curvrl.envs.robots.files.mjcf_parts import ADDED_PREFIX, is_disabled, mujoco, name_of, solid_geoms
from curvrl.errors import UserError

_HARD = (0.9999, 0.9999, 0.001, 0.5, 2)  # the solimp of a nearly rigid constraint
_HARDENING = 1e-3  # see `hardened_weights`
_PACER_INERTIA = 1e7
_PACER_SOLVER_ITERATIONS = 50
_OFF_GROUP = 30  # the last actuator group that can be disabled
_FORCE_ONLY = 1 << int(mujoco.mjtConDataField.mjCONDATA_FORCE)
_NET_FORCE = 3
_FAR = 1e9


def build_model(scene: Scene) -> Any:
    """Compile the scene's `MjModel`, with a floor, contact sensors, pacers and stabilising armature added."""
    robot = scene.robot
    motors = scene.motors
    timestep = scene.timestep
    spec = _from_description(scene) if robot.spec is None else robot.spec.copy()
    spec.option.timestep = timestep
    if not scene.has_contacts:
        spec.option.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT
    bare_model = _compile(spec, robot)
    for kind, items in (("body", spec.bodies), ("joint", spec.joints)):
        for item in items:
            item.name = item.name or name_of(bare_model, kind, item.id)
    if scene.floor and not robot.has_floor:
        add_floor(spec, bare_model, robot)
    if scene.varies_friction and robot.spec is not None:
        FloorFriction(_compile(spec, robot), robot).add_pairs(spec)
    for body in np.unique(bare_model.geom_bodyid[solid_geoms(bare_model)]):
        name = name_of(bare_model, "body", body)
        kinds = {"type": mujoco.mjtSensor.mjSENS_CONTACT, "objtype": mujoco.mjtObj.mjOBJ_BODY}
        spec.add_sensor(name=ADDED_PREFIX + name, objname=name, intprm=(_FORCE_ONLY, _NET_FORCE, 1), **kinds)
    if motors.is_limited:
        _add_pacers(spec, motors.names, timestep)
    model = _compile(spec, robot)

    # The solver's tolerance is relative to the mean inertia, which the pacers raise.
    model.opt.tolerance *= bare_model.stat.meaninertia / model.stat.meaninertia
    _disable_actuators(model, [actuator.index for actuator in motors.actuators] if motors.is_native else [])
    _enable_added_sensors(model, bare_model.nsensor)
    if motors.is_limited:
        _enable_pacers(model, bare_model.ntendon)
    for link in robot.links.values() if robot.spec is None else ():
        if is_lopsided(moments := principal(link)[0]) and link.name != "world":
            model.body(link.name).inertia = moments
    if not motors.is_native:  # an MJCF file's integrator handles the file's damping, so only gains count there
        dofs = [model.joint(name).dofadr[0] for name in robot.movable]
        model.dof_armature[dofs] += motors.steadying(timestep if robot.spec is None else 0)
    mujoco.mj_setConst(model, mujoco.MjData(model))
    for name, weights in hardened_weights(model, scene).items():
        getattr(model, name)[:] = weights
    return model


def hardened_weights(model: Any, scene: Scene) -> dict[str, np.ndarray]:
    """Return the model's inverse weights by field name, lowered for the pacers and for the joints of a URDF.

    A constraint yields in proportion to its inverse weight, even at the hardest solimp, so a light joint would creep
    through its friction. `mj_setConst` computes the weights, and so undoes this.
    """
    weights = {}
    if scene.robot.spec is None:
        weights["dof_invweight0"] = _HARDENING * model.dof_invweight0
    if scene.motors.is_limited and scene.motors.names:
        weights["tendon_invweight0"] = model.tendon_invweight0.copy()
        weights["tendon_invweight0"][-len(scene.motors.names) :] *= _HARDENING
    return weights


def _disable_actuators(model: Any, used: list[int]) -> None:
    """Switch off all but the `used` actuators. With a control of 0, a servo would still pull its joint to 0."""
    is_unused = ~np.isin(np.arange(model.nactuator), used)
    if not is_unused.any():
        return
    used_groups = set(model.actuator_group[~is_unused].tolist())
    off_group = next(group for group in range(_OFF_GROUP, -1, -1) if group not in used_groups)
    model.actuator_group[is_unused] = off_group
    model.opt.disableactuator |= 1 << off_group


def _enable_added_sensors(model: Any, file_sensors: int) -> None:
    """If the file disables sensors, keep only its own `file_sensors` off."""
    if is_disabled(model, "SENSOR"):
        model.opt.disableflags &= ~int(mujoco.mjtDisableBit.mjDSBL_SENSOR)
        model.sensor_needstage[:file_sensors] = mujoco.mjtStage.mjSTAGE_NONE


def _enable_pacers(model: Any, file_tendons: int) -> None:
    """Make sure that the pacers' friction is solved for, and keep off the constraints that the file disables."""
    flags = mujoco.mjtDisableBit
    if is_disabled(model, "FRICTIONLOSS"):
        model.dof_frictionloss[:] = 0
        model.tendon_frictionloss[:file_tendons] = 0
    if is_disabled(model, "CONSTRAINT"):
        model.opt.disableflags |= int(flags.mjDSBL_CONTACT) | int(flags.mjDSBL_EQUALITY) | int(flags.mjDSBL_LIMIT)
    model.opt.disableflags &= ~(int(flags.mjDSBL_CONSTRAINT) | int(flags.mjDSBL_FRICTIONLOSS))
    model.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON
    model.opt.iterations = max(model.opt.iterations, _PACER_SOLVER_ITERATIONS)
    model.opt.ls_iterations = max(model.opt.ls_iterations, _PACER_SOLVER_ITERATIONS)


def _compile(spec: Any, robot: Description) -> Any:
    try:
        return spec.compile()
    except ValueError as error:
        raise UserError(f"MuJoCo cannot build {robot.path.name}: {' '.join(str(error).split())}") from None


def _add_pacers(spec: Any, joints: list[str], timestep: float) -> None:
    """Emulate motors that track a target speed with a bounded torque, which MuJoCo lacks.

    Dry friction against a moving body acts as such a motor. So each driven joint gets a "pacer", a heavy slider whose
    speed the engine sets, and a tendon whose friction couples the two.
    """
    default_class = spec.add_default(f"{ADDED_PREFIX}plain", None)
    empty_spec = mujoco.MjSpec()
    for kind, names in (
        ("joint", ("stiffness", "damping", "frictionloss", "ref", "springdamper")),
        ("tendon", ("stiffness", "damping", "armature")),
    ):
        for name in names:
            setattr(getattr(default_class, kind), name, getattr(getattr(empty_spec.default, kind), name))
    for index, name in enumerate(joints):
        body = spec.worldbody.add_body(  # as small as a grain, since a fluid's drag follows from mass and inertia
            name=f"{ADDED_PREFIX}pacer {index}", mass=1e-9, inertia=(1e-14,) * 3, explicitinertial=True
        )
        body.ipos = (0, 0, 0)
        pacer = body.add_joint(
            default_class, name=body.name, type=mujoco.mjtJoint.mjJNT_SLIDE, axis=(1, 0, 0), limited=False
        )
        pacer.armature = _PACER_INERTIA
        tendon = spec.add_tendon(default_class, name=body.name, limited=False, frictionloss=1e-9)
        tendon.solref_friction = (0, -1 / timestep)
        tendon.solimp_friction = _HARD
        tendon.wrap_joint(name, 1)
        tendon.wrap_joint(pacer.name, -1)


def _from_description(scene: Scene) -> Any:
    """Build an `MjSpec` from the description of a URDF file."""
    robot = scene.robot
    timestep = scene.timestep
    spec = mujoco.MjSpec()
    spec.compiler.degree = False
    spec.option.gravity = robot.gravity
    spec.compiler.inertiafromgeom = mujoco.mjtInertiaFromGeom.mjINERTIAFROMGEOM_FALSE
    # Damping is explicit, with `steadying_inertia`, so that the constraints see all of it.
    spec.option.disableflags |= mujoco.mjtDisableBit.mjDSBL_EULERDAMP
    stiff_solref = (-scene.limit_erp / timestep**2, -1 / timestep)  # stops a joint in one step, as PyBullet does
    spec.default.geom.conaffinity = int(bool(scene.load_flags & pybullet.URDF_USE_SELF_COLLISION))
    spec.default.geom.solref = (max(0.01, 2 * scene.seconds / scene.substeps), 1)
    default = spec.default.joint
    default.solref_limit = stiff_solref
    default.solimp_limit = _HARD
    default.solref_friction = (0, -1 / timestep)
    default.solimp_friction = _HARD
    bodies = {robot.root.name: _add_body(spec, spec.worldbody, robot.root, robot.origin)}
    if robot.is_free:
        bodies[robot.root.name].add_freejoint(name=f"{ADDED_PREFIX}base")
    for joint in robot.joints.values():
        bodies[joint.child] = body = _add_body(spec, bodies[joint.parent], robot.links[joint.child], joint.origin)
        if joint.kind == "fixed":
            continue
        kind = mujoco.mjtJoint.mjJNT_HINGE if joint.kind == "hinge" else mujoco.mjtJoint.mjJNT_SLIDE
        mj_joint = body.add_joint(name=joint.name, type=kind, axis=joint.axis, frictionloss=joint.friction)
        mj_joint.damping[0] = joint.damping
        if np.isfinite(joint.limits).any():
            mj_joint.range = max(joint.limits[0], -_FAR), min(max(joint.limits[1], joint.limits[0] + 1e-9), _FAR)
        if joint.leader is not None:
            kinds = {"type": mujoco.mjtEq.mjEQ_JOINT, "objtype": mujoco.mjtObj.mjOBJ_JOINT}
            equality = spec.add_equality(
                name1=joint.name, name2=joint.leader, solref=stiff_solref, solimp=_HARD, **kinds
            )
            equality.data[:5] = joint.offset, joint.multiplier, 0, 0, 0
    return spec


def _add_body(spec: Any, parent: Any, link: Link, origin: np.ndarray) -> Any:
    body = (
        parent
        if link.name == "world" and parent.name == "world"
        else parent.add_body(name=link.name, **_pos_and_quat(origin))
    )
    if body is not parent:
        moments, centre = principal(link)
        inertial_pose = _pos_and_quat(centre)
        body.explicitinertial = True
        body.mass = link.mass
        body.ipos = inertial_pose["pos"]
        body.iquat = inertial_pose["quat"]
        body.inertia = np.full(3, moments.max()) if is_lopsided(moments) else moments
    spinning = link.contact.get("spinning_friction", 0)
    rolling = link.contact.get("rolling_friction", 0)
    if rolling:
        condim = 6
    elif spinning:
        condim = 4
    else:
        condim = 3
    surface = {"friction": (link.friction, spinning, rolling), "condim": condim}
    for shape in link.collisions:
        for geometry in _geometries(spec, shape):
            body.add_geom(**_pos_and_quat(shape.origin), **geometry, **surface)
    return body


def _geometries(spec: Any, shape: Shape) -> list[dict[str, Any]]:
    """Return the arguments of `add_geom` for each part of a shape. Meshes are added to `spec`."""
    kind = getattr(mujoco.mjtGeom, f"mjGEOM_{shape.kind.upper()}")
    if not isinstance(shape.mesh, Path):
        halved = np.divide(shape.size, 2) if shape.kind == "box" else [shape.size[0], max(shape.size[-1] / 2, 1e-9), 0]
        return [{"type": kind, "size": halved}]
    names = []
    for vertices, _ in read_mesh(shape.mesh):
        vertices = vertices * shape.size
        _, spread, axes = np.linalg.svd(vertices - vertices.mean(axis=0), full_matrices=False)
        for axis in axes[spread < 1e-3 * spread[0]]:  # MuJoCo refuses the hull of a flat part
            vertices = np.vstack([vertices - 1e-4 * axis, vertices + 1e-4 * axis])
        names.append(f"{shape.mesh.name} {len(spec.meshes)}")
        spec.add_mesh(name=names[-1], uservert=vertices.ravel())
    return [{"type": kind, "meshname": name} for name in names]


def _pos_and_quat(transform: np.ndarray) -> dict[str, np.ndarray]:
    """Convert a 4 by 4 transform to MuJoCo's `pos` and `quat`."""
    quaternion = np.zeros(4)
    mujoco.mju_mat2Quat(quaternion, transform[:3, :3].ravel())
    return {"pos": transform[:3, 3], "quat": quaternion}
