"""The tasks of docs/robots.md, so that what is measured is what the page shows."""

import re
from pathlib import Path

from curvrl.envs.pool.rollout import Plan

PAGE = Path(__file__).resolve().parents[1] / "docs" / "robots.md"


class RandomActor:
    def act(self, observations, state, noise, masks):
        return noise, noise, noise.clip(-1, 1), state

    def log_probs(self, outputs, sampled, noise):
        return noise[..., 0]


def play_at_random(env, noise):
    """A rollout in the workers, whose actions are the noise."""
    return env.play(noise[0, :, :0], Plan(RandomActor(), noise))


def example(name):
    """The class, its source without the training, and the steps that the page trains it for."""
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    block = next(own for own in blocks if f"class {name}(" in own)
    source = re.split(r"\n(?:env|model) = ", block)[0].replace("from curvrl.agents import TRPO\n", "")
    names = {"__name__": "__main__"}
    exec(source, names)
    return names[name], source, int(re.search(r"learn\(([\d_]+)\)", block)[1])
