"""Where a run stands on its schedules, however `learn` is called."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium import spaces

from curvrl.agents.objective import Bonus
from curvrl.agents.policy import Policy
from curvrl.agents.recipe import Recipe

# A run of unknown length sets off as one of this length would, and levels off short of the end.
_OPEN_UPDATES, _OPEN_STEPS, _OPEN_END = 180, 360_000, 0.9
_STEERING = 0.6  # the entropy's weight for each unit that the log std lies below its path


@dataclass
class Course:
    """
    Attributes:
        steps, shares: the progress, from 0 to 1, at the first and the last step of this call of `learn`.
        earlier_steps: those made before the count was last reset.
        noise_target: the log std that the last update steered to; None for weights that are new.
        noise_ceiling: the highest that it may steer to.
        noise_cut: how far below its planned path the log std is steered.
    """

    steps: tuple[int, int] = (0, 0)
    shares: tuple[float, float] = (0.0, 0.0)
    earlier_steps: int = 0
    noise_target: float | None = None
    noise_ceiling: float = math.inf
    noise_cut: float = 0.0
    has_new_call: bool = True

    def begin(self, steps: tuple[int, int], samples: int, is_whole: bool, planned: int | None) -> None:
        """A call goes through `steps`, with `samples` an update. It `is_whole` if the run has no other."""
        lifetime = [self.earlier_steps + own for own in steps]
        if planned and lifetime[0] < planned:
            self.steps, self.shares = (-self.earlier_steps, planned - self.earlier_steps), (0.0, 1.0)
        elif is_whole:
            self.steps, self.shares = steps, (0.0, 1.0)
        elif not (0 < steps[0] < self.steps[1] == steps[1]):  # or else it finishes a call that was stopped
            length = max(_OPEN_UPDATES * samples, _OPEN_STEPS)
            first, last = (_OPEN_END * math.tanh(count / (_OPEN_END * length)) for count in lifetime)
            self.steps, self.shares = steps, (first, last)
        self.has_new_call = True

    def progress(self, steps: int) -> float:
        return float(np.interp(steps, self.steps, self.shares))

    def bonus(self, recipe: Recipe, policy: Policy, progress: float) -> Bonus:
        space, network, scale = policy.action_space, policy.network, policy.action_scale
        ent_coef = recipe.annealed(recipe.ent_coef, progress)
        if not isinstance(space, spaces.Box):
            return Bonus(ent_coef)
        if recipe.final_std_ratio is not None and not recipe.use_sde and hasattr(network, "log_std"):
            log_std = float((network.log_std.detach() - (0 if scale is None else scale.log())).mean())
            target = network.log_std_init - self.noise_cut + progress * math.log(recipe.final_std_ratio)
            if recipe.final_std_ratio <= 1:  # a longer run, or weights from elsewhere, must not widen the noise again
                if self.noise_target is None:
                    self.noise_ceiling = log_std
                elif self.has_new_call:  # not down to the noise itself, which the rewards keep below its target
                    self.noise_ceiling = min(self.noise_ceiling, max(log_std, self.noise_target))
                target = min(target, self.noise_ceiling)
            self.noise_target, self.has_new_call = target, False
            ent_coef += _STEERING * (target - log_std)
        if not recipe.bound_coef or network.squash_output:
            return Bonus(ent_coef)
        low, high = (torch.tensor(end.ravel()).float().to(network.device) for end in (space.low, space.high))
        return Bonus(ent_coef, recipe.bound_coef, (low, high), 1.0 if scale is None else scale)
