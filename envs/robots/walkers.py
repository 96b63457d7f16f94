"""The four walking robots, with the parameters of PyBullet's locomotion benchmark."""

import math
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Robot:
    """The parameters of one benchmark walker.

    Attributes:
        model: its MJCF file in `pybullet_data`.
        power: the torque of a full action is `power` times the joint's gear.
        gears: the driven joints, in the order of the actions, and the gear of each.
        feet: the links whose contact with the floor is observed.
        min_height, max_pitch, keep_off_floor: the conditions for the alive bonus.
        falls: whether losing that bonus terminates the episode.
    """

    model: str
    power: float
    feet: tuple[str, ...]
    gears: Mapping[str, float]
    min_height: float = -math.inf
    max_pitch: float = math.inf
    keep_off_floor: tuple[str, ...] = ()
    falls: bool = True


ROBOTS = {
    "HopperBulletEnv-v0": Robot(
        "hopper.xml",
        0.75,
        ("foot",),
        gears={"thigh_joint": 100, "leg_joint": 100, "foot_joint": 100},
        min_height=0.8,
        max_pitch=1.0,
    ),
    "Walker2DBulletEnv-v0": Robot(
        "walker2d.xml",
        0.40,
        ("foot", "foot_left"),
        gears={
            f"{part}{side}_joint": gear
            for side in ("", "_left")
            for part, gear in (("thigh", 100), ("leg", 100), ("foot", 30))
        },
        min_height=0.8,
        max_pitch=1.0,
    ),
    "HalfCheetahBulletEnv-v0": Robot(
        "half_cheetah.xml",
        0.90,
        ("ffoot", "fshin", "fthigh", "bfoot", "bshin", "bthigh"),
        gears={"bthigh": 120, "bshin": 90, "bfoot": 60, "fthigh": 140, "fshin": 60, "ffoot": 30},
        max_pitch=1.0,
        keep_off_floor=("fshin", "fthigh", "bshin", "bthigh"),
        falls=False,
    ),
    "AntBulletEnv-v0": Robot(
        "ant.xml",
        2.5,
        ("front_left_foot", "front_right_foot", "left_back_foot", "right_back_foot"),
        gears={f"{joint}_{leg}": 100 for leg in (1, 2, 3, 4) for joint in ("hip", "ankle")},
        min_height=0.26,
    ),
}
