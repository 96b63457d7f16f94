"""The control for the pathwise gradient: the same critic and objective, with Adam's steps for the natural one.

python -m adam_actor train ... --adam-rate RATE
"""

import sys
from contextlib import contextmanager
from unittest import mock

import torch

from curvrl import cli
from curvrl.agents.algorithms.off_policy import QCritic
from curvrl.agents.natural_step.steps import Outcome
from curvrl.agents.trainer import Trainer

STEPS = 4  # for each natural step, each on a batch of its own


@contextmanager
def adam_actor(rate):
    """For one run. The rate falls as the length of the natural step does."""
    optimizers, draw = [], QCritic.objective

    def climb(objective, now):
        layout = objective.actor.layout
        if not optimizers:
            optimizers.append(torch.optim.Adam(layout.parameters, maximize=True))
        optimizers[0].param_groups[0]["lr"] = rate * (now.kl_bound / now.recipe.target_kl) ** 0.5
        for parameter, slope in zip(layout.parameters, layout.split(objective.gradient), strict=True):
            parameter.grad = slope
        optimizers[0].step()

    def last_objective(critic, policy, memory, now, random):
        """The others come first, since Q is fitted on another thread during the last step."""
        for _ in range(STEPS - 1):
            climb(draw(critic, policy, memory, now, random), now)
        return draw(critic, policy, memory, now, random)

    def step(_, objective, now, is_logged):
        climb(objective, now)
        objective.actor.layout.write(objective.actor.layout.read() + objective.decay)
        return Outcome()

    with mock.patch.object(QCritic, "objective", last_objective), mock.patch.object(Trainer, "_step", step):
        yield


if __name__ == "__main__":
    at = sys.argv.index("--adam-rate")
    with adam_actor(float(sys.argv[at + 1])):
        sys.exit(cli.main(sys.argv[1:at] + sys.argv[at + 2 :]))
