import copy

import dense
import pytest
import torch
from torch import nn

from curvrl.optim import SHPScheduler


def descend(scheduler, hessian, noise):
    """Take one SGD step on the quadratic for each row of gradient noise."""
    (params,) = scheduler.optimizer.param_groups[0]["params"]
    for row in noise:
        params.grad = hessian @ params.detach() + row
        scheduler.optimizer.step()
        scheduler.optimizer.zero_grad()
        scheduler.step()


def make_scheduler(start, lr, window, **options):
    return SHPScheduler(torch.optim.SGD([nn.Parameter(start.clone())], lr), window, **options)


@pytest.mark.parametrize("seed", range(3))
def test_recovers_the_top_eigenvalue_of_a_noisy_quadratic(seed):
    torch.manual_seed(seed)
    hessian = dense.spd_matrix(20 * 0.5 ** torch.arange(12.0))
    scheduler = make_scheduler(torch.zeros(12), 5e-3, 1000, rest=0)
    # A minibatch's gradient has a covariance much like the Hessian.
    descend(scheduler, hessian, torch.randn(5000, 12) @ torch.linalg.cholesky(hessian).T)
    assert scheduler.h_max == pytest.approx(20, rel=0.1)
    assert scheduler.get_last_lr()[0] == pytest.approx(1 / (2 * scheduler.h_max))


def test_growth_is_capped_and_groups_keep_their_ratio():
    fast = nn.Parameter(torch.randn(3))
    slow = nn.Parameter(torch.randn(3))
    optimizer = torch.optim.SGD([{"params": [fast]}, {"params": [slow], "lr": 1e-3}], 1e-2)
    scheduler = SHPScheduler(optimizer, 10)
    for _ in range(10):
        optimizer.zero_grad()
        (fast.square().sum() + slow.square().sum()).backward()
        optimizer.step()
        scheduler.step()
    assert scheduler.get_last_lr() == pytest.approx([2e-2, 2e-3])


def test_a_rate_that_keeps_growing_rests_after_ten_windows():
    scheduler = make_scheduler(torch.ones(1, dtype=torch.float64), 1e-6, 4, rank=1, rest=100)
    descend(scheduler, torch.eye(1, dtype=torch.float64), torch.zeros(100, 1))
    assert scheduler.get_last_lr() == pytest.approx([2**11 * 1e-6])


@pytest.mark.parametrize("curvature, gradient", [(0, 1), (-1, 0), (0, 0)], ids=["flat", "negative", "unexplored"])
def test_keeps_the_rate_without_a_positive_curvature_estimate(curvature, gradient):
    scheduler = make_scheduler(torch.randn(5), 0.01, 10)
    descend(scheduler, curvature * torch.eye(5), torch.full((30, 5), gradient))
    assert scheduler.get_last_lr() == [0.01] and scheduler.h_max is None


def test_continues_identically_from_the_middle_of_a_window():
    hessian = dense.spd_matrix([1, 2, 5, 9])
    noise = torch.randn(100, 4)
    first = make_scheduler(torch.randn(4), 0.02, 20, rest=5)
    descend(first, hessian, noise[:33])
    second = make_scheduler(first.optimizer.param_groups[0]["params"][0].detach(), 1.0, 20)
    second.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    second.load_state_dict(first.state_dict())
    for scheduler in (first, second):
        descend(scheduler, hessian, noise[33:])
    assert first.get_last_lr() == second.get_last_lr() != [0.02] and first.h_max == second.h_max


def test_bfloat16_parameters_get_an_estimate():
    scheduler = make_scheduler(torch.full((2,), 8.0).bfloat16(), 0.02, 10, rank=1)
    descend(scheduler, 3 * torch.eye(2).bfloat16(), torch.zeros(10, 2).bfloat16())
    assert scheduler.h_max == pytest.approx(3, rel=0.05)


def test_rejects_an_oversized_window_complex_parameters_and_other_optimizers():
    with pytest.raises(ValueError, match=r"needs 80000\.0 GB"):
        make_scheduler(torch.zeros(10**6), 0.1, 10**7)
    with pytest.raises(ValueError, match="complex"):
        make_scheduler(torch.zeros(2, dtype=torch.complex64), 0.1, 10)
    with pytest.raises(ValueError, match="SGD only"):
        SHPScheduler(torch.optim.Adam([nn.Parameter(torch.zeros(1))]))
