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
_LONGEST_FLIGHT = 4 * CONTROL_HZ  # in steps. A limit is needed, since a ball can come to rest on the rim or the robot


@dataclass(frozen=True)
class Hoop:
    centre: Vector
    radius: float

    def offset(self, point: Vector) -> float:
        """Return the horizontal distance of a point from the hoop's centre."""
        return math.hypot(point[0] - self.centre[0], point[1] - self.centre[1])

    def gap(self, ball: Vector) -> float:
        """Return the distance between the ball's surface and the rim."""
        return math.hypot(self.offset(ball) - self.radius, ball[2] - self.centre[2]) - BALL_RADIUS - TUBE_RADIUS

    def ideal_velocity(self, ball: Vector) -> Vector:
        """Return the velocity that carries the ball to the centre: at 55°, or steeper if the ball is far below."""
        east, north, rise = (goal - start for goal, start in zip(self.centre, ball, strict=True))
        # How far the ball falls below its line of launch. At twice the rise or more it arrives descending.
        fall = max(math.hypot(east, north) * _LAUNCH_SLOPE - rise, 2 * rise, 0.01)
        seconds = math.sqrt(2 * fall / GRAVITY)
        return east / seconds, north / seconds, (rise + fall) / seconds

    def miss(self, ball: Vector, velocity: Vector) -> float:
        """Return how far from the centre a free ball descends to the rim's height, or peaks if it stays below."""
        discriminant = velocity[2] ** 2 + 2 * GRAVITY * (ball[2] - self.centre[2])
        seconds = max((velocity[2] + math.sqrt(max(discriminant, 0))) / GRAVITY, 0)
        x, y, z = (start + speed * seconds for start, speed in zip(ball, velocity, strict=True))
        return math.dist((x, y, z - GRAVITY * seconds**2 / 2), self.centre)


def free_step(ball: Vector, velocity: Vector) -> tuple[Vector, Vector]:
    """Return the position and velocity after one control step, exactly as PyBullet's semi-implicit Euler gives them."""
    seconds = 1 / CONTROL_HZ
    x, y, z = ball
    vx, vy, vz = velocity
    drop = GRAVITY * seconds**2 * (SUBSTEPS + 1) / (2 * SUBSTEPS)
    return (x + vx * seconds, y + vy * seconds, z + vz * seconds - drop), (vx, vy, vz - GRAVITY * seconds)


class Shot:
    """Tracks a released ball. `scored` is None until the ball is below the rim and falling."""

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
        """Record the ball's next state, and set `scored` once the shot is decided."""
        previous = self._ball
        self._ball = ball
        self._steps += 1
        if self.scored is not None:
            return
        height = self._hoop.centre[2]
        through = False
        if (previous[2] < height) != (ball[2] < height):
            fraction = (height - previous[2]) / (ball[2] - previous[2])
            x, y, _ = (start + fraction * (end - start) for start, end in zip(previous, ball, strict=True))
            through = self._hoop.offset((x, y, height)) < self._hoop.radius
        if ball[2] >= height:
            self._came_from_below |= through
        if self.timed_out or (ball[2] < height and (through or velocity[2] < 0)):
            self.scored = through and ball[2] < height and not self._came_from_below
