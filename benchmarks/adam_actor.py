"""The control for the pathwise gradient: the same critic and objective, with Adam's steps for the natural one."""

from contextlib import contextmanager
from unittest import mock

import torch

from curvrl.agents.update import Outcome

STEPS = 4  # in an update, which take about as long as one natural step


@contextmanager
def adam_actor(rate):
    """For one run. The rate falls as the length of the natural step does."""
    optimizers = []

    def update(policy, critic, experience, solver, step_rule, terms):
        if not critic.take_in(experience, terms):
            return Outcome()
        for _ in range(STEPS):
            objective = critic.objective(policy, experience, terms)
            layout = objective.actor.layout
            if not optimizers:
                optimizers.append(torch.optim.Adam(layout.parameters, maximize=True, fused=True))
            optimizers[0].param_groups[0]["lr"] = rate * (step_rule.bound / terms.recipe.target_kl) ** 0.5
            for parameter, slope in zip(layout.parameters, layout.split(objective.gradient), strict=True):
                parameter.grad = slope
            optimizers[0].step()
        critic.fit(policy, terms)
        return Outcome()

    with mock.patch("curvrl.agents.agent.update", update):
        yield
