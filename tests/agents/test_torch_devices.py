"""Torch's devices, their random generators, and state that SB3 keeps outside the weights."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import toy_envs
from stable_baselines3 import PPO

from curvrl.agents import TRPO
from curvrl.agents.collect.torch_actor import TorchActor
from curvrl.common.devices import PrivateRandomState
from curvrl.errors import UserError
from curvrl.runs.policy import load_policy


def sde_agent():
    return TRPO("MlpPolicy", toy_envs.Echo(), use_sde=True, n_steps=16, seed=0)


def given_parameters(path):
    agent = sde_agent()
    agent.set_parameters(path)
    return agent


@pytest.mark.parametrize("algorithm", [TRPO, PPO])
@pytest.mark.parametrize("load", [TRPO.load, load_policy, given_parameters])
def test_a_loaded_sde_policy_has_the_trained_noise(tmp_path, algorithm, load):
    agent = algorithm("MlpPolicy", toy_envs.Echo(), use_sde=True, n_steps=64, seed=0)
    agent.policy.log_std.data.fill_(-8)
    agent.save(tmp_path / "model")
    observations = np.random.default_rng(0).uniform(-1, 1, (64, 2)).astype(np.float32)
    expected_std = agent.policy.get_distribution(torch.tensor(observations)).distribution.stddev.mean().item()
    loaded = copy.deepcopy(load(tmp_path / "model"))
    noise = loaded.predict(observations)[0] - loaded.predict(observations, deterministic=True)[0]
    # All observations share one exploration matrix, so the estimate is rough. SB3 adds 1e-6 to the variance.
    assert expected_std / 100 < np.sqrt(np.mean(noise**2)) < 4 * expected_std < 0.01


@pytest.mark.parametrize(("device", "message"), [("mps", "mps has no float64"), ("xpu:99", "no device xpu:99")])
def test_an_unusable_device_is_refused_by_name(tmp_path, device, message):
    with pytest.raises(UserError, match=message):
        TRPO("MlpPolicy", toy_envs.Echo(), device=device)
    sde_agent().save(tmp_path / "model")
    with pytest.raises(UserError, match=message):
        TRPO.load(tmp_path / "model", device=device)


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
def test_the_torch_actor_neither_uses_nor_moves_the_global_generator(device):
    policy = TRPO("MlpPolicy", toy_envs.Echo(), use_sde=True, device=device).trainer.policy

    def actions(global_seed):
        torch.manual_seed(global_seed)
        expected_draw = torch.rand(3, device=device)
        torch.manual_seed(global_seed)
        actor = TorchActor(policy, sde_sample_freq=1, seed=5)
        rows = [actor.act(np.ones((1, 2), np.float32), np.zeros((1, 0)), np.ones((1, 1)), None)[1] for _ in range(2)]
        assert torch.equal(torch.rand(3, device=device), expected_draw)
        return np.array(rows).tolist()

    first, second = actions(1)
    assert first != second and actions(2) == [first, second]


def test_a_private_random_state_covers_the_generator_of_a_simulated_gpu(monkeypatch):
    gpu = torch.Generator().manual_seed(1)
    backend = SimpleNamespace(
        get_rng_state=lambda _: gpu.get_state(), set_rng_state=lambda state, _: gpu.set_state(state)
    )
    with monkeypatch.context() as patch:
        patch.setattr(torch, "Generator", lambda _: type(gpu)())
        private = PrivateRandomState(torch.device("cuda:0"), seed=5)
    monkeypatch.setattr(torch, "get_device_module", lambda _: backend)
    inside = []
    outside = []
    for _ in range(3):
        with private.installed():
            inside.append(torch.rand(1, generator=gpu))
        outside.append(torch.rand(1, generator=gpu))
    assert torch.equal(torch.cat(inside), torch.rand(3, generator=torch.Generator().manual_seed(5)))
    assert torch.equal(torch.cat(outside), torch.rand(3, generator=torch.Generator().manual_seed(1)))
