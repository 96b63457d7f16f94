"""The names of the built-in providers, and small custom providers for tests."""

import torch

from curvrl.providers import CG, Direction, Provider

#: The providers that solve for the natural direction. The others normalise the gradient by its running size.
SOLVERS = ["cg", "adacurv-adam", "adacurv-amsgrad", "adacurv-adagrad", "shp", "kfac"]
NAMES = [*SOLVERS, "ekfac", "adam"]


class Spy(CG):
    """A CG provider that records its last gradient and curvature."""

    def direction(self, gradient, curvature):
        self.gradient = gradient.clone()
        self.curvature = curvature
        return super().direction(gradient, curvature)


class Counting(Provider):
    """A user's provider with an option and state."""

    def __init__(self, scale=1.0):
        self.scale = scale
        self.calls = 0

    def direction(self, gradient, curvature):
        self.calls += 1
        return Direction(self.scale * gradient, damping=0.1, stats={"calls": self.calls})

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Faulty(Provider):
    """A provider that raises, returns the negated gradient ("downhill"), or fills its vector with `float(fault)`."""

    def __init__(self, fault="raises"):
        self.fault = fault

    def direction(self, gradient, curvature):
        if self.fault == "raises":
            raise KeyError("no idea")
        if self.fault == "downhill":
            return Direction(-gradient)
        return Direction(torch.full_like(gradient, float(self.fault)))
