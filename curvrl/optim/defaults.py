"""The optimizer's default options for a provider that is given by name, under each step rule."""

from typing import Any

# The damping from shrinkage decays with the loss. With the thesis's minimum damping, the steps then grow too long.
_ADAGRAD = {"damping": 0.01}
_ADAM = {**_ADAGRAD, "beta1": 0.1, "beta2": 0.1}
# A full Newton step needs a more accurate solve, and no damping except what the line search sets.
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
