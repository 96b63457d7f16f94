"""An engine-independent description of a robot's file."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from curvrl.envs.robots.files.frames import frame

UNLIMITED = (-math.inf, math.inf)


@dataclass
class Shape:
    """A collision or visual shape.

    `size` is a box's sides, a sphere's radius, a cylinder's or capsule's radius and length, or a mesh's scale.
    """

    kind: Literal["box", "sphere", "cylinder", "capsule", "mesh"]
    size: tuple[float, ...]
    origin: np.ndarray
    mesh: Path | tuple[np.ndarray, np.ndarray] | None = None  # a file, or vertices and faces
    colour: tuple[float, ...] | None = None
    texture: Path | None = None


@dataclass
class Link:
    """A rigid body. `inertia` is about the centre of mass, along the axes of the frame `centre`."""

    name: str
    mass: float = 0.0
    centre: np.ndarray = field(default_factory=frame)
    inertia: np.ndarray = field(default_factory=lambda: np.zeros((3, 3)))
    collisions: list[Shape] = field(default_factory=list)
    visuals: list[Shape] = field(default_factory=list)
    contact: dict[str, float] = field(default_factory=dict)  # keyed by the tags of PyBullet's <contact>

    @property
    def friction(self) -> float:
        return self.contact.get("lateral_friction", 0.5)


@dataclass
class Joint:
    """A joint between two links.

    For a slide joint, `torques` are forces. A joint with a `leader` mimics it: it is held at `multiplier * leader +
    offset`. Without `has_stops`, its `limits` are only the range that position control spans.
    """

    name: str
    kind: Literal["hinge", "slide", "fixed"]
    parent: str
    child: str
    origin: np.ndarray = field(default_factory=frame)
    axis: np.ndarray = field(default_factory=lambda: np.array([1.0, 0, 0]))
    limits: tuple[float, float] = UNLIMITED
    torques: tuple[float, float] = UNLIMITED
    speed: float = math.inf
    damping: float = 0.0
    friction: float = 0.0
    armature: float = 0.0
    start: float = 0.0
    leader: str | None = None
    multiplier: float = 1.0
    offset: float = 0.0
    has_stops: bool = True

    @property
    def stops(self) -> tuple[float, float]:
        """The positions that the joint cannot pass."""
        return self.limits if self.has_stops else UNLIMITED


@dataclass
class Actuator:
    """One control of an MJCF file.

    Attributes:
        span: the lowest and highest control value.
        joints: the joints that it moves, where the file names them.
        law: a, b, c, d, where its torque on one joint is `a * control + b - c * angle - d * speed`.
        index: the id of its actuator in MuJoCo. One actuator may have several controls.
        is_enabled: false if the file disables it, so that it gives no force.
    """

    name: str
    span: tuple[float, float]
    joints: list[str]
    law: tuple[float, float, float, float] | None
    index: int
    is_enabled: bool


@dataclass
class Keyframe:
    """A keyframe of an MJCF file, as far as it concerns the robot.

    Attributes:
        index: its id in MuJoCo.
        angles, speeds: those of the movable joints.
        controls: a value for each of the robot's `actuators`.
        origin: the frame of a free base, or None if the keyframe leaves the base where the file has it.
        velocity: a free base's linear and angular velocity along the global axes.
    """

    index: int
    angles: dict[str, float]
    speeds: dict[str, float]
    controls: np.ndarray
    origin: np.ndarray | None = None
    velocity: np.ndarray = field(default_factory=lambda: np.zeros(6))


@dataclass
class Description:
    """A robot as its file defines it.

    Attributes:
        links, joints: depth first, from the root.
        base: the link that sensors read when they are given no name.
        origin: the root's frame at the start.
        other_free_roots: the roots of an MJCF robot's other kinematic trees that have a free joint.
        floor_height, has_floor: the height of an MJCF file's horizontal plane, and whether the robot collides with it.
        colliding: the pairs of links that collide, with None for the floor. If None, links hit only the floor.
        faults, doubts, notes: messages. Faults prevent simulation, doubts become warnings, and notes only inform.
        only_in_mujoco: the parts of an MJCF file that PyBullet lacks.
        spec: MuJoCo's reading of an MJCF file.
    """

    path: Path
    links: dict[str, Link]
    joints: dict[str, Joint]
    base: str
    is_free: bool
    origin: np.ndarray = field(default_factory=frame)
    other_free_roots: list[str] = field(default_factory=list)
    gravity: tuple[float, ...] = (0, 0, -9.8)
    timestep: float | None = None
    floor_height: float | None = None
    has_floor: bool = False
    actuators: list[Actuator] = field(default_factory=list)
    keyframes: dict[str, Keyframe] = field(default_factory=dict)
    colliding: set[frozenset[str | None]] | None = None
    faults: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    only_in_mujoco: list[str] = field(default_factory=list)
    spec: Any = None

    @property
    def root(self) -> Link:
        return next(iter(self.links.values()))

    @property
    def free_roots(self) -> list[str]:
        """The links that have a free joint."""
        return [self.root.name, *self.other_free_roots] if self.is_free else self.other_free_roots

    @property
    def mass(self) -> float:
        return sum(link.mass for link in self.links.values())

    @property
    def movable(self) -> dict[str, Joint]:
        return {name: joint for name, joint in self.joints.items() if joint.kind != "fixed"}

    @property
    def followers(self) -> list[Joint]:
        """The mimic joints."""
        return [joint for joint in self.joints.values() if joint.leader is not None]

    @property
    def self_colliding(self) -> set[frozenset[str | None]]:
        """The pairs of links that an MJCF file lets collide with each other."""
        return {pair for pair in self.colliding or () if None not in pair}

    @property
    def can_touch_floor(self) -> bool:
        return self.colliding is None or any(None in pair for pair in self.colliding)

    def below(self, link: str, only_welded: bool = False) -> Iterator[tuple[Link, np.ndarray]]:
        """Yield a link and its descendants, each with its transform relative to `link` at joint positions of 0.

        With `only_welded`, only fixed joints are followed.
        """
        yield self.links[link], frame()
        for joint in self.joints.values():
            if joint.parent == link and (joint.kind == "fixed" or not only_welded):
                for descendant, transform in self.below(joint.child, only_welded):
                    yield descendant, joint.origin @ transform

    def with_followers(self, angles: dict[str, float]) -> dict[str, float]:
        """Return `angles` with the positions of the joints that mimic them added."""
        mimics = (joint for joint in self.followers if joint.leader in angles)
        return angles | {joint.name: joint.multiplier * angles[joint.leader or ""] + joint.offset for joint in mimics}
