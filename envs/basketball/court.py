"""The robot, the ball and the hoop in PyBullet."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from curvrl.envs.basketball.flight import BALL_RADIUS, CONTROL_HZ, GRAVITY, SUBSTEPS, TUBE_RADIUS, Vector
from curvrl.envs.robots.bullet import Client, pybullet

_BALL_START = (0.42, 0.0, 1.09)
_BALL_MASS = 0.6
_RIM_SEGMENTS = 16  # the most that one compound shape takes. A mesh would collide as a solid lid.
_CLEARANCE = 0.05
_UPRIGHT = (0, 0, 0, 1)


class Court:
    def __init__(self, rim_radius: float, hoop_height: float, window: bool = False) -> None:
        self.client = Client(window)
        self._joint_states: list[float] | None = None  # as last read, until the robot moves
        world = self.client.id
        pybullet.setGravity(0, 0, -GRAVITY, world)
        pybullet.setPhysicsEngineParameter(
            fixedTimeStep=1 / CONTROL_HZ,
            numSubSteps=SUBSTEPS,
            numSolverIterations=15,
            deterministicOverlappingPairs=1,
            physicsClientId=world,
        )
        self._robot = pybullet.loadURDF(
            str(Path(__file__).with_name("robot.urdf")),
            useFixedBase=True,
            flags=pybullet.URDF_USE_INERTIA_FROM_FILE,
            physicsClientId=world,
        )
        self._joints = list(range(pybullet.getNumJoints(self._robot, world)))
        infos = [pybullet.getJointInfo(self._robot, joint, world) for joint in self._joints]
        self._limits = np.array([info[8:10] for info in infos]).T
        self._torques = [info[10] for info in infos]
        self._top_speeds = np.array([info[11] for info in infos])
        for joint in self._joints:
            pybullet.changeDynamics(self._robot, joint, lateralFriction=1.0, physicsClientId=world)

        box = {"shapeType": pybullet.GEOM_BOX}
        self._body(0, (0, 0, -0.5), (0.8, 0.68, 0.5), **box, halfExtents=(15, 15, 0.5))
        self._ball = self._body(
            _BALL_MASS, _BALL_START, (0.95, 0.45, 0.1), shapeType=pybullet.GEOM_SPHERE, radius=BALL_RADIUS
        )
        self._post = self._body(0, (5, 0, 0), (0.4, 0.4, 0.42), **box, halfExtents=(0.015, 0.015, hoop_height / 2))
        self._rim = self._ring(rim_radius)
        self._rim_radius = rim_radius
        self._start = pybullet.saveState(world)

    def reset(self, centre: Vector) -> None:
        world = self.client.id
        # Pairs that were near each other outlive a restore, and would set the order of the next contacts.
        pybullet.resetBasePositionAndOrientation(self._ball, (0, 0, 20), _UPRIGHT, world)
        pybullet.performCollisionDetection(world)
        pybullet.restoreState(self._start, physicsClientId=world)
        self._joint_states = None
        x, y, z = centre
        behind = 1 + (self._rim_radius + TUBE_RADIUS) / math.hypot(x, y)
        turned = pybullet.getQuaternionFromEuler((0, 0, math.atan2(y, x)))
        pybullet.resetBasePositionAndOrientation(self._rim, centre, turned, world)
        pybullet.resetBasePositionAndOrientation(self._post, (behind * x, behind * y, z / 2), turned, world)

    def drive(self, shares: np.ndarray | float) -> None:
        """Set each joint's target velocity, as a share of its top speed."""
        # PyBullet's limits give way to a motor at full torque, so the motors brake before them.
        lowest, highest = (self._limits - self.joints()[: len(self._joints)]) * CONTROL_HZ
        speeds = np.minimum(np.maximum(self._top_speeds * shares, lowest), highest)
        pybullet.setJointMotorControlArray(
            self._robot,
            self._joints,
            pybullet.VELOCITY_CONTROL,
            targetVelocities=speeds.tolist(),
            forces=self._torques,
            physicsClientId=self.client.id,
        )

    def advance(self) -> None:
        pybullet.stepSimulation(self.client.id)
        self._joint_states = None

    def joints(self) -> list[float]:
        """All angles, then all speeds."""
        if self._joint_states is None:
            states = pybullet.getJointStates(self._robot, self._joints, self.client.id)
            self._joint_states = [state[0] for state in states] + [state[1] for state in states]
        return self._joint_states

    def ball(self) -> tuple[Vector, Vector]:
        position = pybullet.getBasePositionAndOrientation(self._ball, self.client.id)[0]
        return position, pybullet.getBaseVelocity(self._ball, self.client.id)[0]

    def ball_is_clear(self) -> bool:
        return not pybullet.getClosestPoints(self._ball, self._robot, _CLEARANCE, physicsClientId=self.client.id)

    def move_ball(self, position: Vector, velocity: Vector) -> None:
        """Put a ball in free flight further along, with the spin that it has."""
        world = self.client.id
        spin = pybullet.getBaseVelocity(self._ball, world)[1]
        pybullet.resetBasePositionAndOrientation(self._ball, position, _UPRIGHT, world)
        pybullet.resetBaseVelocity(self._ball, velocity, spin, world)

    def _body(self, mass: float, position: Vector, colour: Sequence[float], **shape: object) -> int:
        world = self.client.id
        collision = pybullet.createCollisionShape(**shape, physicsClientId=world)
        visual = pybullet.createVisualShape(**shape, physicsClientId=world)
        return self._place(mass, position, colour, collision, visual)

    def _ring(self, radius: float) -> int:
        angles = [math.tau * segment / _RIM_SEGMENTS for segment in range(_RIM_SEGMENTS)]
        shapes = {
            "shapeTypes": [pybullet.GEOM_CAPSULE] * _RIM_SEGMENTS,
            "radii": [TUBE_RADIUS] * _RIM_SEGMENTS,
            "lengths": [2 * radius * math.tan(math.pi / _RIM_SEGMENTS)] * _RIM_SEGMENTS,
            "physicsClientId": self.client.id,
        }
        places = [(radius * math.cos(angle), radius * math.sin(angle), 0) for angle in angles]
        turns = [pybullet.getQuaternionFromEuler((math.pi / 2, 0, angle)) for angle in angles]
        collision = pybullet.createCollisionShapeArray(
            **shapes, collisionFramePositions=places, collisionFrameOrientations=turns
        )
        visual = pybullet.createVisualShapeArray(**shapes, visualFramePositions=places, visualFrameOrientations=turns)
        return self._place(0, (5, 0, 1), (0.85, 0.1, 0.1), collision, visual)

    def _place(self, mass: float, position: Vector, colour: Sequence[float], collision: int, visual: int) -> int:
        world = self.client.id
        # Maximal coordinates are cheaper, but a ball in them keeps a trace of its last spin through a restore.
        body = pybullet.createMultiBody(
            mass, collision, visual, position, useMaximalCoordinates=mass == 0, physicsClientId=world
        )
        # The default damping shortens a throw by a tenth, and a bounce needs restitution on both bodies.
        pybullet.changeDynamics(
            body, -1, lateralFriction=1.0, restitution=0.7, linearDamping=0, angularDamping=0, physicsClientId=world
        )
        pybullet.changeVisualShape(body, -1, rgbaColor=(*colour, 1), physicsClientId=world)
        return body
