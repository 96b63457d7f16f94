"""The robot, the ball and the hoop in PyBullet."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from curvrl.envs.basketball.flight import BALL_RADIUS, CONTROL_HZ, GRAVITY, SUBSTEPS, TUBE_RADIUS, Vector
from curvrl.envs.robots.bullet import Client, pybullet

_BALL_START = (0.42, 0.0, 1.09)
_BALL_MASS = 0.6
_RIM_SEGMENTS = 16  # the most parts that a compound shape can have. A mesh would collide as a solid lid.
_CLEARANCE = 0.05
_UPRIGHT = (0, 0, 0, 1)


class Court:
    """The physics of one basketball environment, in a PyBullet client of its own."""

    def __init__(self, rim_radius: float, hoop_height: float, window: bool = False) -> None:
        self.client = Client(window)
        self._joint_states: list[float] | None = None  # cached until the robot moves
        client_id = self.client.id
        pybullet.setGravity(0, 0, -GRAVITY, client_id)
        pybullet.setPhysicsEngineParameter(
            fixedTimeStep=1 / CONTROL_HZ,
            numSubSteps=SUBSTEPS,
            numSolverIterations=15,
            deterministicOverlappingPairs=1,
            physicsClientId=client_id,
        )
        self._robot = pybullet.loadURDF(
            str(Path(__file__).with_name("robot.urdf")),
            useFixedBase=True,
            flags=pybullet.URDF_USE_INERTIA_FROM_FILE,
            physicsClientId=client_id,
        )
        self._joints = list(range(pybullet.getNumJoints(self._robot, client_id)))
        infos = [pybullet.getJointInfo(self._robot, joint, client_id) for joint in self._joints]
        self._limits = np.array([info[8:10] for info in infos]).T
        self._max_torques = [info[10] for info in infos]
        self._top_speeds = np.array([info[11] for info in infos])
        for joint in self._joints:
            pybullet.changeDynamics(self._robot, joint, lateralFriction=1.0, physicsClientId=client_id)

        box = {"shapeType": pybullet.GEOM_BOX}
        self._add_primitive(0, (0, 0, -0.5), (0.8, 0.68, 0.5), **box, halfExtents=(15, 15, 0.5))
        self._ball = self._add_primitive(
            _BALL_MASS, _BALL_START, (0.95, 0.45, 0.1), shapeType=pybullet.GEOM_SPHERE, radius=BALL_RADIUS
        )
        self._post = self._add_primitive(
            0, (5, 0, 0), (0.4, 0.4, 0.42), **box, halfExtents=(0.015, 0.015, hoop_height / 2)
        )
        self._rim = self._add_rim(rim_radius)
        self._rim_radius = rim_radius
        self._initial_state = pybullet.saveState(client_id)

    def reset(self, centre: Vector) -> None:
        """Restore the initial state, and put the hoop's centre at `centre` with its post behind it."""
        client_id = self.client.id
        # Move the ball away first: overlapping pairs survive restoreState and would change the order of contacts.
        pybullet.resetBasePositionAndOrientation(self._ball, (0, 0, 20), _UPRIGHT, client_id)
        pybullet.performCollisionDetection(client_id)
        pybullet.restoreState(self._initial_state, physicsClientId=client_id)
        self._joint_states = None
        x, y, z = centre
        post_scale = 1 + (self._rim_radius + TUBE_RADIUS) / math.hypot(x, y)
        orientation = pybullet.getQuaternionFromEuler((0, 0, math.atan2(y, x)))
        pybullet.resetBasePositionAndOrientation(self._rim, centre, orientation, client_id)
        pybullet.resetBasePositionAndOrientation(
            self._post, (post_scale * x, post_scale * y, z / 2), orientation, client_id
        )

    def drive(self, fractions: np.ndarray | float) -> None:
        """Set each joint's target velocity, as a fraction of its top speed."""
        # A motor at full torque overpowers PyBullet's joint limits, so the speed is capped near them.
        lowest, highest = (self._limits - self.joints()[: len(self._joints)]) * CONTROL_HZ
        speeds = np.minimum(np.maximum(self._top_speeds * fractions, lowest), highest)
        pybullet.setJointMotorControlArray(
            self._robot,
            self._joints,
            pybullet.VELOCITY_CONTROL,
            targetVelocities=speeds.tolist(),
            forces=self._max_torques,
            physicsClientId=self.client.id,
        )

    def advance(self) -> None:
        pybullet.stepSimulation(self.client.id)
        self._joint_states = None

    def joints(self) -> list[float]:
        """Return all joint angles, followed by all joint speeds."""
        if self._joint_states is None:
            states = pybullet.getJointStates(self._robot, self._joints, self.client.id)
            self._joint_states = [state[0] for state in states] + [state[1] for state in states]
        return self._joint_states

    def ball(self) -> tuple[Vector, Vector]:
        """Return the ball's position and linear velocity."""
        position = pybullet.getBasePositionAndOrientation(self._ball, self.client.id)[0]
        return position, pybullet.getBaseVelocity(self._ball, self.client.id)[0]

    def ball_is_clear(self) -> bool:
        """Return whether the ball has left the robot, that is, no link is within `_CLEARANCE` of it."""
        return not pybullet.getClosestPoints(self._ball, self._robot, _CLEARANCE, physicsClientId=self.client.id)

    def move_ball(self, position: Vector, velocity: Vector) -> None:
        """Set the ball's position and linear velocity, and keep its spin."""
        client_id = self.client.id
        spin = pybullet.getBaseVelocity(self._ball, client_id)[1]
        pybullet.resetBasePositionAndOrientation(self._ball, position, _UPRIGHT, client_id)
        pybullet.resetBaseVelocity(self._ball, velocity, spin, client_id)

    def _add_primitive(self, mass: float, position: Vector, colour: Sequence[float], **shape: object) -> int:
        client_id = self.client.id
        collision = pybullet.createCollisionShape(**shape, physicsClientId=client_id)
        visual = pybullet.createVisualShape(**shape, physicsClientId=client_id)
        return self._add_body(mass, position, colour, collision, visual)

    def _add_rim(self, radius: float) -> int:
        """Create the rim from a ring of capsules, and return its body id."""
        angles = [math.tau * segment / _RIM_SEGMENTS for segment in range(_RIM_SEGMENTS)]
        shapes = {
            "shapeTypes": [pybullet.GEOM_CAPSULE] * _RIM_SEGMENTS,
            "radii": [TUBE_RADIUS] * _RIM_SEGMENTS,
            "lengths": [2 * radius * math.tan(math.pi / _RIM_SEGMENTS)] * _RIM_SEGMENTS,
            "physicsClientId": self.client.id,
        }
        positions = [(radius * math.cos(angle), radius * math.sin(angle), 0) for angle in angles]
        orientations = [pybullet.getQuaternionFromEuler((math.pi / 2, 0, angle)) for angle in angles]
        collision = pybullet.createCollisionShapeArray(
            **shapes, collisionFramePositions=positions, collisionFrameOrientations=orientations
        )
        visual = pybullet.createVisualShapeArray(
            **shapes, visualFramePositions=positions, visualFrameOrientations=orientations
        )
        return self._add_body(0, (5, 0, 1), (0.85, 0.1, 0.1), collision, visual)

    def _add_body(self, mass: float, position: Vector, colour: Sequence[float], collision: int, visual: int) -> int:
        """Create a body from a collision and a visual shape, and return its id."""
        client_id = self.client.id
        # Maximal coordinates are cheaper, but a ball in them keeps a trace of its last spin through a restore.
        body = pybullet.createMultiBody(
            mass, collision, visual, position, useMaximalCoordinates=mass == 0, physicsClientId=client_id
        )
        # The default damping shortens a throw by a tenth, and a bounce needs restitution on both bodies.
        pybullet.changeDynamics(
            body, -1, lateralFriction=1.0, restitution=0.7, linearDamping=0, angularDamping=0, physicsClientId=client_id
        )
        pybullet.changeVisualShape(body, -1, rgbaColor=(*colour, 1), physicsClientId=client_id)
        return body
