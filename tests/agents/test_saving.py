import os
import subprocess
import sys

import numpy as np
import pytest
import sb3_contrib
import torch
import toy_envs
from toy_providers import Counting

from curvrl.agents import NPG, TRPO
from curvrl.providers import CG, AdaCurv


def trained(algorithm=TRPO, **settings):
    return algorithm("MlpPolicy", toy_envs.Echo(), n_steps=16, seed=0, **settings).learn(32)


def test_the_provider_returns_in_a_new_process(tmp_path):
    agent = trained(provider=AdaCurv(form="amsgrad", beta1=0.3))
    agent.save(tmp_path / "model")
    script = (
        "import torch; from curvrl.agents import TRPO; provider = TRPO.load('model').provider;"
        "torch.save([provider.form, provider.beta1, provider.state_dict()], 'seen')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    form, beta1, state = torch.load(tmp_path / "seen")
    assert (form, beta1) == ("amsgrad", 0.3)
    torch.testing.assert_close(state, agent.provider.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [{"provider": Counting(2.0)}, {"provider": "toy_providers:Counting", "provider_options": {"scale": 2.0}}],
    ids=["instance", "path"],
)
def test_a_users_provider_is_saved_and_goes_on(tmp_path, settings):
    agent = trained(NPG, **settings)
    agent.save(tmp_path / "model.zip")
    loaded = NPG.load(tmp_path / "model.zip", toy_envs.Echo())
    np.testing.assert_array_equal(*(own.predict(np.ones(2), deterministic=True)[0] for own in (agent, loaded)))
    loaded.learn(16, reset_num_timesteps=False)
    assert (loaded.provider.scale, loaded.provider.calls, loaded.num_timesteps) == (2.0, 3, 48)


def test_a_full_disk_spares_the_previous_file(tmp_path, monkeypatch):
    def fail(_):
        raise OSError("No space left on device")

    agent = trained()
    agent.save(tmp_path / "model")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        agent.learn(16).save(tmp_path / "model")
    assert TRPO.load(tmp_path / "model").num_timesteps == 32
    assert [path.name for path in tmp_path.iterdir()] == ["model.zip"]


def test_a_newer_format_is_refused(tmp_path):
    agent = trained()
    agent._format_version += 1
    agent.save(tmp_path / "model")
    with pytest.raises(ValueError, match="newer curvrl"):
        TRPO.load(tmp_path / "model")


def test_a_model_of_sb3_contribs_acts_the_same_and_goes_on(tmp_path):
    peer = sb3_contrib.TRPO("MlpPolicy", toy_envs.Echo(), n_steps=16, batch_size=16, cg_damping=0.7).learn(16)
    peer.save(tmp_path / "peer")
    loaded, filled = TRPO.load(tmp_path / "peer", toy_envs.Echo()), trained()
    filled.set_parameters(tmp_path / "peer")
    expected, _ = peer.predict(np.ones(2), deterministic=True)
    for agent in (loaded, filled):
        np.testing.assert_array_equal(agent.predict(np.ones(2), deterministic=True)[0], expected)
    provider = loaded.learn(16).provider
    assert (provider.damping, provider.max_steps, provider.state_dict()["step"]) == (0.7, 15, 1)


def test_arguments_of_load_replace_the_saved_settings(tmp_path):
    trained(final_gamma=0.999).save(tmp_path / "model")
    agent = TRPO.load(tmp_path / "model", toy_envs.Echo(), cg_damping=5.0, gamma=0.5).learn(16)
    assert (agent.provider.damping, agent.provider.state_dict()["step"], agent.gamma) == (5.0, 3, 0.5)
    agent = TRPO.load(tmp_path / "model", provider="cg", cg_max_steps=3)
    assert (type(agent.provider), agent.provider.max_steps, agent.provider.state_dict()) == (CG, 3, {})
