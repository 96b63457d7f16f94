"""The tasks of the docs, so that what is measured is what they show."""

import re
from pathlib import Path

import numpy as np

from curvrl.envs.pool.rollout import Plan
from curvrl.envs.pool.spaces import ActionParts

DOCS = Path(__file__).resolve().parents[1] / "docs"


class RandomActor:
    def __init__(self, space):
        self.parts = ActionParts(space)

    def act(self, observations, state, noise, masks):
        return noise, noise, noise.clip(-1, 1), state

    def log_probs(self, outputs, sampled, noise):
        return noise[..., 0]


def play_at_random(env, noise):
    """A rollout in the workers, whose actions are the noise."""
    return env.collect_rollout(noise[0, :, :0], Plan(RandomActor(env.action_space), noise))


def example(name, page="robots.md"):
    """The class, its source without the training, and the steps that the page trains it for."""
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)
    block = next(code for code in blocks if re.search(rf"class {name}\b", code))
    source = re.split(r"\n(?:env|model|clone) = ", block)[0].replace("from curvrl.agents import TRPO\n", "")
    names = {"__name__": "__main__", "np": np}
    exec(source, names)
    learn_call = re.search(r"learn\(([\d_]+)\)", block)
    steps = int(learn_call[1]) if learn_call else None
    return names[name], source, steps
