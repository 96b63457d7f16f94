"""The ball in the air: where it is going, and whether it scores."""

import math
from dataclasses import dataclass

Vector = tuple[float, float, float]

GRAVITY = 9.8
BALL_RADIUS = 0.12
TUBE_RADIUS = 0.012
CONTROL_HZ = 48
SUBSTEPS = 2
_LAUNCH_SLOPE = math.tan(math.radians(55))
_LONGEST_FLIGHT = 4 * CONTROL_HZ  # a ball can come to rest on the rim or the robot


@dataclass(frozen=True)
class Hoop:
    centre: Vector
    radius: float

    def offset(self, point: Vector) -> float:
        """The horizontal distance from the centre."""
        return math.hypot(point[0] - self.centre[0], point[1] - self.centre[1])

    def gap(self, ball: Vector) -> float:
        """The room between the ball's surface and the rim."""
        return math.hypot(self.offset(ball) - self.radius, ball[2] - self.centre[2]) - BALL_RADIUS - TUBE_RADIUS

    def ideal_velocity(self, ball: Vector) -> Vector:
        """The velocity that carries the ball to the centre: at 55°, or steeper from too far below."""
        east, north, rise = (goal - now for goal, now in zip(self.centre, ball, strict=True))
        # How far the ball falls below its line of launch. At twice the rise or more it arrives descending.
        fall = max(math.hypot(east, north) * _LAUNCH_SLOPE - rise, 2 * rise, 0.01)
        seconds = math.sqrt(2 * fall / GRAVITY)
        return east / seconds, north / seconds, (rise + fall) / seconds

    def miss(self, ball: Vector, velocity: Vector) -> float:
        """How far from the centre a free ball comes down to the rim's height, or peaks if it stays below."""
        room = velocity[2] ** 2 + 2 * GRAVITY * (ball[2] - self.centre[2])
        seconds = max((velocity[2] + math.sqrt(max(room, 0))) / GRAVITY, 0)
        x, y, z = (start + speed * seconds for start, speed in zip(ball, velocity, strict=True))
        return math.dist((x, y, z - GRAVITY * seconds**2 / 2), self.centre)


def free_step(ball: Vector, velocity: Vector) -> tuple[Vector, Vector]:
    """One control step of free flight, exactly as PyBullet's semi-implicit Euler substeps take it."""
    seconds = 1 / CONTROL_HZ
    (x, y, z), (vx, vy, vz) = ball, velocity
    drop = GRAVITY * seconds**2 * (SUBSTEPS + 1) / (2 * SUBSTEPS)
    return (x + vx * seconds, y + vy * seconds, z + vz * seconds - drop), (vx, vy, vz - GRAVITY * seconds)


class Shot:
    """Follows a released ball. `scored` is None until the ball is below the rim and falling."""

    def __init__(self, hoop: Hoop, ball: Vector, velocity: Vector) -> None:
        self.miss = hoop.miss(ball, velocity)
        self.scored: bool | None = None
        self._hoop = hoop
        self._ball = ball
        self._came_from_below = False
        self._steps = 0

    @property
    def timed_out(self) -> bool:
        return self._steps >= _LONGEST_FLIGHT

    def follow(self, ball: Vector, velocity: Vector) -> None:
        before = self._ball
        self._ball = ball
        self._steps += 1
        if self.scored is not None:
            return
        height = self._hoop.centre[2]
        through = False
        if (before[2] < height) != (ball[2] < height):
            share = (height - before[2]) / (ball[2] - before[2])
            x, y, _ = (start + share * (end - start) for start, end in zip(before, ball, strict=True))
            through = self._hoop.offset((x, y, height)) < self._hoop.radius
        if ball[2] >= height:
            self._came_from_below |= through
        if self.timed_out or (ball[2] < height and (through or velocity[2] < 0)):
            self.scored = through and ball[2] < height and not self._came_from_below
