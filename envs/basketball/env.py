"""The basketball task: observation, reward and episode."""

import math
from typing import Any, Literal

import gymnasium as gym
import numpy as np

from curvrl.envs.basketball.court import Court
from curvrl.envs.basketball.flight import BALL_RADIUS, CONTROL_HZ, TUBE_RADIUS, Hoop, Shot, Vector, free_step
from curvrl.envs.robots.bullet import check_render_mode, lacks_display
from curvrl.errors import require, require_choice

_SHOT_CLOCK = 50  # the most steps for which the robot may hold the ball
_REACH = 0.6  # the least distance from the robot to the rim, in metres
_NEAR_RIM = 0.05  # within this many metres of the rim, PyBullet simulates the flight


class BasketballEnv(gym.Env):
    """Throw the ball through a hoop that stands at a random angle.

    Args:
        distance: from the robot to the hoop's centre, in metres.
        arc: the width of the range of angles, in degrees.
        rim_radius, hoop_height: in metres.
        velocity_weight: the cost of each step, for each m/s between the ball's velocity and the ideal one.
        basket_reward: given at the end for a basket.
        miss_weight: the cost at the end, for each metre by which the throw misses the centre.
        flight: `instant` computes the whole flight in the step of release; `stepped` simulates it in
            steps that ignore the action. The return is the same. The default is `stepped` when rendering.
    """

    metadata = {  # noqa: RUF012
        "render_modes": ["human", "rgb_array"],
        "render_fps": CONTROL_HZ,
        "curvrl_preset": "basketball",
        "curvrl_unwatched_options": {"flight": "instant"},
    }

    def __init__(
        self,
        *,
        distance: float = 1.5,
        arc: float = 30.0,
        rim_radius: float = 0.30,
        hoop_height: float = 1.0,
        velocity_weight: float = 1.0,
        basket_reward: float = 100.0,
        miss_weight: float = 100.0,
        flight: Literal["instant", "stepped"] | None = None,
        render_mode: str | None = None,
    ) -> None:
        check_render_mode(render_mode)
        numbers = (distance, arc, rim_radius, hoop_height, velocity_weight, basket_reward, miss_weight)
        require(
            all(isinstance(number, int | float | np.number) and math.isfinite(number) for number in numbers),
            f"The court's sizes and the reward's weights must be numbers, but are {numbers}.",
        )
        require(0 <= arc <= 360, f"arc must be from 0 to 360 degrees, but is {arc}.")
        require(
            rim_radius > BALL_RADIUS + TUBE_RADIUS,
            f"The ball does not fit through a rim_radius of {rim_radius} m: it needs over 0.132 m.",
        )
        require(hoop_height > 2 * BALL_RADIUS, f"hoop_height must be over 0.24 m, but is {hoop_height}.")
        self.flight = flight or ("stepped" if render_mode else "instant")
        require_choice("flight", self.flight, ("instant", "stepped"))
        self.distance = distance
        self.arc = arc
        self.rim_radius = rim_radius
        self.hoop_height = hoop_height
        self.velocity_weight = velocity_weight
        self.basket_reward = basket_reward
        self.miss_weight = miss_weight
        self.render_mode = render_mode
        if lacks_display():  # Gymnasium's checker tries every mode that an instance lists
            self.metadata = self.metadata | {"render_modes": ["rgb_array"]}
        self.action_space = gym.spaces.Box(-1, 1, (12,), np.float32)
        self.observation_space = gym.spaces.Box(-100, 100, (31,), np.float32)
        self._place_hoop(0.0, distance)
        self.court = Court(rim_radius, hoop_height, window=render_mode == "human")

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Start an episode.

        `options` may place the hoop for this episode: `angle` in degrees to the left, `distance` in metres.
        """
        super().reset(seed=seed)
        options = options or {}
        for name in options:
            require_choice("reset option", name, ("angle", "distance"))
        angle = options.get("angle", self.np_random.uniform(-self.arc / 2, self.arc / 2))
        self._place_hoop(math.radians(angle), options.get("distance", self.distance))
        self.court.reset(self.hoop.centre)
        self._shot: Shot | None = None
        self._steps = 0
        return self._observe(*self.court.ball()), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        court = self.court
        reward = 0.0
        if self._shot is None:
            court.drive(np.minimum(np.maximum(action, -1), 1))
        court.advance()
        if court.client.has_window:
            court.client.show(*self._camera(), 1 / CONTROL_HZ)
        ball, velocity = court.ball()
        if self._shot is not None:
            self._shot.follow(ball, velocity)
        else:
            self._steps += 1
            reward -= self.velocity_weight * math.dist(velocity, self.hoop.ideal_velocity(ball))
            if court.ball_is_clear():
                court.drive(0.0)
                self._shot = Shot(self.hoop, ball, velocity)
            elif self._steps >= _SHOT_CLOCK:
                return self._finish(ball, velocity, reward, False, self.hoop.miss(ball, (0, 0, 0)))

        shot = self._shot
        if shot is not None and self.flight == "instant":
            ball, velocity = self._fly(shot, ball, velocity)
        elif shot is None or not (shot.timed_out or (shot.scored is not None and ball[2] < 2 * BALL_RADIUS)):
            return self._observe(ball, velocity), reward, False, False, {}
        return self._finish(ball, velocity, reward, bool(shot.scored), shot.miss)

    def render(self) -> np.ndarray | None:
        return self.court.client.render_robot(*self._camera(), (480, 368)) if self.render_mode == "rgb_array" else None

    def close(self) -> None:
        self.court.client.close()

    def _camera(self) -> tuple[Vector, Vector]:
        """Return the camera's position and the point that it looks at."""
        middle = self.distance / 2
        setback = 2.1 + middle
        return (middle + 0.3 * setback, -setback, 2.1), (middle, 0, 1.0)

    def _place_hoop(self, angle: float, distance: float) -> None:
        min_distance = _REACH + self.rim_radius
        require(math.isfinite(angle), "The hoop's angle must be a finite number of degrees.")
        require(min_distance <= distance <= 10, f"distance must be from {min_distance:.2f} to 10 m, but is {distance}.")
        self._angle = angle
        self.hoop = Hoop((distance * math.cos(angle), distance * math.sin(angle), self.hoop_height), self.rim_radius)

    def _fly(self, shot: Shot, ball: Vector, velocity: Vector) -> tuple[Vector, Vector]:
        """Run the shot until it is decided: in closed form until the ball nears the rim, and in PyBullet from there."""
        while shot.scored is None:
            next_state = free_step(ball, velocity)
            if self.hoop.gap(next_state[0]) < _NEAR_RIM + math.dist(ball, next_state[0]):
                self.court.move_ball(ball, velocity)
                break
            ball, velocity = next_state
            shot.follow(ball, velocity)
        while shot.scored is None:
            self.court.advance()
            ball, velocity = self.court.ball()
            shot.follow(ball, velocity)
        return ball, velocity

    def _finish(
        self, ball: Vector, velocity: Vector, reward: float, scored: bool, miss: float
    ) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Return the episode's last step, with the basket's reward and the miss's cost added to `reward`."""
        reward += self.basket_reward * scored - self.miss_weight * miss
        return self._observe(ball, velocity), reward, True, False, {"is_success": scored, "miss": miss}

    def _observe(self, ball: Vector, velocity: Vector) -> np.ndarray:
        return np.array([*self.court.joints(), *ball, *velocity, self._angle], np.float32)
