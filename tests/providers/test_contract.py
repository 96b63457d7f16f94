"""What every provider must do."""

import dense
import pytest
import torch
from driving import linearised
from launch import read_checkpoint, write_checkpoint
from stable_baselines3.common.policies import ActorCriticPolicy
from toy_envs import Echo
from toy_providers import NAMES, SOLVERS

from curvrl.agents.policy.policy import Policy
from curvrl.providers import make_provider
from curvrl.providers.base import checked_direction

VARIANTS = [
    *((name, {}) for name in NAMES),
    ("cg", {"warm_start": 0.5}),
    ("cg", {"reorthogonalise": True, "tolerance": 0.01}),
    ("adacurv-adam", {"lag_rule": "optimal", "shrinkage": "lanczos", "lanczos_every": 2}),
    ("adacurv-adam", {"beta1": 0, "shrinkage": "off", "precondition": False}),
    ("adacurv-amsgrad", {"block_diagonal": True}),
    ("ekfac", {"refresh_every": 2, "dense_width": 4}),
]


@pytest.fixture(params=VARIANTS, ids=str)
def make(request):
    name, options = request.param
    return lambda: make_provider(name, {"damping": 0.1, **options})


@pytest.fixture
def problem():
    """Makes a gradient and a policy's Fisher matrix, at parameters that differ with `step`."""
    policy = ActorCriticPolicy(Echo().observation_space, Echo().action_space, lambda _: 0, [5], ortho_init=False)
    fisher = linearised(
        Policy(policy, policy.observation_space, policy.action_space, False), torch.randn(512, 2)
    ).fisher
    gradients, offsets = torch.randn(2, 6, len(fisher.params))
    return lambda step=0: (gradients[0] + 0.2 * gradients[step], fisher.at(fisher.params + 0.05 * offsets[step]))


@pytest.mark.parametrize(("name", "options"), [variant for variant in VARIANTS if variant[0] in SOLVERS], ids=str)
def test_a_solvers_direction_is_near_the_damped_solution(name, options, problem):
    gradient, fisher = problem()
    provider = make_provider(name, {"damping": 0.1, **options})
    direction = provider.direction(gradient, fisher)
    matrix = dense.as_matrix(fisher, len(gradient))
    if getattr(provider, "block_diagonal", False):
        matrix = torch.block_diag(*(matrix[block, block] for block in fisher.blocks))
    expected = torch.linalg.solve(matrix + direction.damping * torch.eye(len(gradient)), gradient)
    assert direction.vector.dtype == gradient.dtype and direction.damping >= 0.1
    assert dense.cosine(direction.vector, expected) > 0.95


def test_direction_does_not_modify_its_arguments_or_the_global_rng(make, problem):
    provider = make()
    for step in range(3):
        gradient, fisher = problem(step)
        before = gradient.clone(), fisher.params.clone(), torch.get_rng_state()
        provider.direction(gradient, fisher)
        assert all(map(torch.equal, before, (gradient, fisher.params, torch.get_rng_state())))


def test_the_vanishing_gradient_of_a_saturated_policy_is_no_failure(make, problem):
    gradient, fisher = problem()
    for scale in (1e-30, 1e-39, 1e-44):
        assert checked_direction(make(), scale * gradient, fisher).vector.isfinite().all()


def test_a_zero_gradient_gives_a_zero_direction_and_the_next_one_is_valid(make, problem):
    provider = make()
    gradient, fisher = problem()
    assert not provider.direction(0 * gradient, fisher).vector.any()
    assert provider.direction(gradient, fisher).vector.dot(gradient) > 0


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_direction_is_invariant_to_the_scale_of_the_gradient(make, problem, scale):
    gradient, fisher = problem()
    plain, scaled = (make().direction(factor * gradient, fisher).vector for factor in (1, scale))
    assert dense.cosine(plain, scaled) > 0.99


def test_a_saved_state_continues_identically(make, problem, tmp_path):
    first = make()
    second = make()
    for step in range(3):
        first.direction(*problem(step))
    write_checkpoint(tmp_path / "state", first.state_dict())
    second.load_state_dict(read_checkpoint(tmp_path / "state"))
    for step in range(3, 6):
        assert torch.equal(first.direction(*problem(step)).vector, second.direction(*problem(step)).vector)


@pytest.mark.parametrize(
    "name, options, message",
    [
        ("adacurv-adma", {}, "Nearest: adacurv-adam"),
        ("cg", {"dampng": 1}, "Nearest: damping"),
        ("cg", {"damping": "much"}, "must be a number"),
        ("cg", {"damping": -1}, "must not be negative"),
        ("adacurv-adam", {"shrinkage": "lancos"}, "Nearest: lanczos"),
        ("nowhere:Solver", {}, "Cannot load"),
        ("toy_envs:Echo", {}, "must be a subclass"),
    ],
)
def test_invalid_names_and_options_raise_clear_errors(name, options, message):
    with pytest.raises(ValueError, match=message):
        make_provider(name, options)
