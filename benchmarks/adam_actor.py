"""The control for the pathwise gradient: the same critic and objective, with Adam's steps for the natural one.

python -m adam_actor train ... --adam-rate RATE
"""

import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch

from curvrl import cli
from curvrl.agents.trainer import Trainer
from curvrl.agents.update.steps import Outcome

STEPS = 4  # for each natural step, each on a batch of its own


@contextmanager
def adam_actor(rate):
    """For one run. The rate falls as the length of the natural step does."""
    optimizers, random = [], np.random.default_rng(0)

    def step(trainer, objective, now, is_logged):
        for count in range(STEPS):
            if count:
                objective = trainer.critic.objective(trainer.policy, trainer.memory, now, random)
            layout = objective.actor.layout
            if not optimizers:
                optimizers.append(torch.optim.Adam(layout.parameters, maximize=True, fused=True))
            optimizers[0].param_groups[0]["lr"] = rate * (now.kl_bound / now.recipe.target_kl) ** 0.5
            for parameter, slope in zip(layout.parameters, layout.split(objective.gradient), strict=True):
                parameter.grad = slope
            optimizers[0].step()
        layout.write(layout.read() + objective.decay)
        return Outcome()

    with mock.patch.object(Trainer, "_step", step):
        yield


if __name__ == "__main__":
    at = sys.argv.index("--adam-rate")
    with adam_actor(float(sys.argv[at + 1])):
        sys.exit(cli.main(sys.argv[1:at] + sys.argv[at + 2 :]))
