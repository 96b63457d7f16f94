"""The options that a provider given by name gets from the optimizer, under each step rule."""

from typing import Any

# Shrinkage's damping fades with the loss, and under the thesis's floor the steps then grow too long.
_ADAGRAD = {"damping": 0.01}
_ADAM = {**_ADAGRAD, "beta1": 0.1, "beta2": 0.1}
# A full step needs a fuller solve, and no damping but the line search's own.
_FULL_SOLVE = {"max_steps": 100, "tolerance": 1e-3, "reorthogonalise": True, "warm_start": 0.0}
_NEWTON = {**_FULL_SOLVE, "beta1": 0.0, "beta2": 0.1, "shrinkage": "off", "precondition": False}

PROVIDER_OPTIONS: dict[str, dict[str, dict[str, Any]]] = {
    "rate": {
        "cg": {"damping": 1e-4, "warm_start": 0.5},
        "adacurv-adam": _ADAM,
        "adacurv-amsgrad": _ADAM,
        "adacurv-adagrad": _ADAGRAD,
        "shp": {"damping": 0.01, "steps": 32},
        "kfac": {"damping": 1e-6, "input_damping": 0.025, "output_damping": 0.003, "refresh_every": 40},
    },
    "line-search": {
        "cg": _FULL_SOLVE,
        "adacurv-adam": _NEWTON,
        "adacurv-amsgrad": _NEWTON,
        "adacurv-adagrad": _NEWTON,
        "kfac": {"refresh_every": 1},
        "ekfac": {"beta1": 0.0},  # momentum may point uphill, where no length is accepted
        "adam": {"beta1": 0.0},
    },
}
