"""The MuJoCo model of a scene: the file's own, or one built from a URDF's description, with floor and motors."""

from pathlib import Path
from typing import Any

import numpy as np

from curvrl.envs.robots.bullet import pybullet
from curvrl.envs.robots.engines.base import Scene
from curvrl.envs.robots.files.description import Description, Link, Shape
from curvrl.envs.robots.files.inertia import is_lopsided, principal
from curvrl.envs.robots.files.meshes import read_mesh
from curvrl.envs.robots.files.mjcf_parts import mujoco, name_of, solid_geoms
from curvrl.errors import UserError

OURS = "curvrl "  # starts the name of whatever is added
_HARD = (0.9999, 0.9999, 0.001, 0.5, 2)  # the impedance of a constraint that does not give
_PACER_INERTIA = 1e7
_FORCE_ONLY = 1 << int(mujoco.mjtConDataField.mjCONDATA_FORCE)
_NET_FORCE = 3
_FAR = 1e9


def build_model(scene: Scene) -> Any:
    robot = scene.robot
    motors = scene.motors
    timestep = scene.seconds / scene.substeps
    spec = _from_description(scene, timestep) if robot.spec is None else robot.spec.copy()
    spec.option.timestep = timestep
    plain = _compile(spec, robot)
    for kind, items in (("body", spec.bodies), ("joint", spec.joints)):
        for item in items:
            item.name = item.name or name_of(plain, kind, item.id)
    if scene.floor and robot.floor_height is None:
        floor = spec.worldbody.add_geom(name=f"{OURS}floor", type=mujoco.mjtGeom.mjGEOM_PLANE, size=(0, 0, 1))
        floor.contype = floor.conaffinity = 1  # whatever the file's defaults
        floor.pos = (0, 0, 0)
        floor.margin = 0
        floor.gap = 0
        floor.priority = -1 if robot.spec is None else 0  # a URDF's links have their own friction, however low
        floor.condim = 3
        floor.friction = (0, 0, 0)
    for body in np.unique(plain.geom_bodyid[solid_geoms(plain)]):
        name = name_of(plain, "body", body)
        kinds = {"type": mujoco.mjtSensor.mjSENS_CONTACT, "objtype": mujoco.mjtObj.mjOBJ_BODY}
        spec.add_sensor(name=OURS + name, objname=name, intprm=(_FORCE_ONLY, _NET_FORCE, 1), **kinds)
    if motors.is_limited:
        _add_pacers(spec, motors.names, timestep)
    model = _compile(spec, robot)

    # The solver's tolerance is relative to the mean inertia, which the pacers raise.
    model.opt.tolerance *= plain.stat.meaninertia / model.stat.meaninertia
    if not motors.is_native:
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ACTUATION
    for link in robot.links.values() if robot.spec is None else ():
        if is_lopsided(moments := principal(link)[0]) and link.name != "world":
            model.body(link.name).inertia = moments
    if not motors.is_native:  # an MJCF file's integrator sees to its own damping
        dofs = [model.joint(name).dofadr[0] for name in robot.movable]
        model.dof_armature[dofs] += motors.steadying(timestep if robot.spec is None else 0)
    mujoco.mj_setConst(model, mujoco.MjData(model))
    return model


def _compile(spec: Any, robot: Description) -> Any:
    try:
        return spec.compile()
    except ValueError as error:
        raise UserError(f"MuJoCo cannot build {robot.path.name}: {' '.join(str(error).split())}") from None


def _add_pacers(spec: Any, joints: list[str], timestep: float) -> None:
    """MuJoCo has no motor that holds a speed with a bounded torque, but dry friction against a moving thing is one.

    So each driven joint gets a pacer, a heavy slider whose speed is set, and a tendon whose friction ties the two.
    """
    plain = spec.add_default(f"{OURS}plain", None)
    fresh = mujoco.MjSpec()
    for kind, names in (
        ("joint", ("stiffness", "damping", "frictionloss", "ref")),
        ("tendon", ("stiffness", "damping")),
    ):
        for name in names:
            setattr(getattr(plain, kind), name, getattr(getattr(fresh.default, kind), name))
    for index, name in enumerate(joints):
        body = spec.worldbody.add_body(name=f"{OURS}pacer {index}", mass=1e-9, inertia=(1, 1, 1), explicitinertial=True)
        body.ipos = (0, 0, 0)
        pacer = body.add_joint(plain, name=body.name, type=mujoco.mjtJoint.mjJNT_SLIDE, axis=(1, 0, 0), limited=False)
        pacer.armature = _PACER_INERTIA
        tendon = spec.add_tendon(plain, name=body.name, limited=False, frictionloss=1e-9)
        tendon.solref_friction = (0, -1 / timestep)
        tendon.solimp_friction = _HARD
        tendon.wrap_joint(name, 1)
        tendon.wrap_joint(pacer.name, -1)


def _from_description(scene: Scene, timestep: float) -> Any:
    robot = scene.robot
    spec = mujoco.MjSpec()
    spec.compiler.degree = False
    spec.option.gravity = robot.gravity
    spec.compiler.inertiafromgeom = mujoco.mjtInertiaFromGeom.mjINERTIAFROMGEOM_FALSE
    # Damping is explicit, with `steadying_inertia`, so that the constraints see all of it.
    spec.option.disableflags |= mujoco.mjtDisableBit.mjDSBL_EULERDAMP
    stiff = (2 * timestep, 1)
    spec.default.geom.conaffinity = int(bool(scene.load_flags & pybullet.URDF_USE_SELF_COLLISION))
    spec.default.geom.solref = (max(0.01, 2 * timestep), 1)
    default = spec.default.joint
    default.solref_limit = stiff
    default.solimp_limit = (0.99, 0.999, 0.001, 0.5, 2)
    default.solref_friction = (0, -1 / timestep)
    default.solimp_friction = _HARD
    bodies = {robot.root.name: _add_body(spec, spec.worldbody, robot.root, robot.origin)}
    if robot.is_free:
        bodies[robot.root.name].add_freejoint(name=f"{OURS}base")
    for joint in robot.joints.values():
        bodies[joint.child] = body = _add_body(spec, bodies[joint.parent], robot.links[joint.child], joint.origin)
        if joint.kind == "fixed":
            continue
        kind = mujoco.mjtJoint.mjJNT_HINGE if joint.kind == "hinge" else mujoco.mjtJoint.mjJNT_SLIDE
        own = body.add_joint(name=joint.name, type=kind, axis=joint.axis, frictionloss=joint.friction)
        own.damping[0] = joint.damping
        if np.isfinite(joint.limits).any():
            own.range = max(joint.limits[0], -_FAR), min(max(joint.limits[1], joint.limits[0] + 1e-9), _FAR)
        if joint.leader is not None:
            kinds = {"type": mujoco.mjtEq.mjEQ_JOINT, "objtype": mujoco.mjtObj.mjOBJ_JOINT}
            tie = spec.add_equality(name1=joint.name, name2=joint.leader, solref=stiff, solimp=_HARD, **kinds)
            tie.data[:5] = joint.offset, joint.multiplier, 0, 0, 0
    return spec


def _add_body(spec: Any, parent: Any, link: Link, origin: np.ndarray) -> Any:
    body = parent if link.name == "world" and parent.name == "world" else parent.add_body(name=link.name, **_at(origin))
    if body is not parent:
        moments, centre = principal(link)
        body.explicitinertial, body.mass, body.ipos, body.iquat = True, link.mass, *_at(centre).values()
        body.inertia = np.full(3, moments.max()) if is_lopsided(moments) else moments
    spinning, rolling = (link.contact.get(f"{own}_friction", 0) for own in ("spinning", "rolling"))
    surface = {"friction": (link.friction, spinning, rolling), "condim": 6 if rolling else 4 if spinning else 3}
    for shape in link.collisions:
        for geometry in _geometries(spec, shape):
            body.add_geom(**_at(shape.origin), **geometry, **surface)
    return body


def _geometries(spec: Any, shape: Shape) -> list[dict[str, Any]]:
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


def _at(place: np.ndarray) -> dict[str, np.ndarray]:
    quaternion = np.zeros(4)
    mujoco.mju_mat2Quat(quaternion, place[:3, :3].ravel())
    return {"pos": place[:3, 3], "quat": quaternion}
