"""Saving and loading agents, and loading the models of SB3 and sb3-contrib."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import sb3_contrib
import torch
import toy_envs
from launch import write_checkpoint
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecNormalize
from toy_providers import Counting

from curvrl.agents import NPG, TRPO
from curvrl.envs import make_vec_env
from curvrl.providers import CG, AdaCurv


def trained(algorithm=TRPO, **settings):
    return algorithm("MlpPolicy", toy_envs.Echo(), gradient="score", n_steps=16, seed=0, **settings).learn(32)


def test_the_provider_is_restored_in_a_new_process(tmp_path):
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
def test_a_users_provider_is_saved_and_training_continues(tmp_path, settings):
    agent = trained(NPG, **settings)
    agent.save(tmp_path / "model.zip")
    loaded = NPG.load(tmp_path / "model.zip", toy_envs.Echo())
    np.testing.assert_array_equal(*(model.predict(np.ones(2), deterministic=True)[0] for model in (agent, loaded)))
    loaded.learn(16, reset_num_timesteps=False)
    assert (loaded.provider.scale, loaded.provider.calls, loaded.num_timesteps) == (2.0, 3, 48)


def test_a_full_disk_leaves_the_previous_file_intact(tmp_path, monkeypatch):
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
    write_checkpoint(tmp_path / "model.zip", {}, version=99)
    with pytest.raises(ValueError, match="newer curvrl"):
        TRPO.load(tmp_path / "model")


def test_an_sb3_contrib_model_acts_the_same_and_training_continues(tmp_path):
    sb3_model = sb3_contrib.TRPO("MlpPolicy", toy_envs.Echo(), n_steps=16, batch_size=16, cg_damping=0.7).learn(16)
    sb3_model.save(tmp_path / "peer")
    loaded = TRPO.load(tmp_path / "peer", toy_envs.Echo())
    recipient = trained()
    recipient.set_parameters(tmp_path / "peer")
    expected, _ = sb3_model.predict(np.ones(2), deterministic=True)
    for agent in (loaded, recipient):
        np.testing.assert_array_equal(agent.policy.predict(np.ones(2), deterministic=True)[0], expected)
        np.testing.assert_allclose(agent.predict(np.ones(2), deterministic=True)[0], expected, atol=1e-6)  # in NumPy
    provider = loaded.learn(16).provider
    assert (provider.damping, provider.max_steps, provider.state_dict()["step"]) == (0.7, 15, 1)


def test_arguments_of_load_replace_the_saved_settings(tmp_path):
    trained(final_gamma=0.999).save(tmp_path / "model")
    agent = TRPO.load(tmp_path / "model", toy_envs.Echo(), cg_damping=5.0, gamma=0.5).learn(16)
    assert (agent.provider.damping, agent.provider.state_dict()["step"], agent.gamma) == (5.0, 3, 0.5)
    agent = TRPO.load(tmp_path / "model", provider="cg", cg_max_steps=3)
    assert (type(agent.provider), agent.provider.max_steps, agent.provider.state_dict()) == (CG, 3, {})


PROBE = np.random.default_rng(0).normal(size=(6, 2)).astype(np.float32)


def actions_of(agent):
    return agent.predict(PROBE, deterministic=True)[0]


def test_a_relu_critic_with_a_tanh_actor_and_all_statistics_are_restored(tmp_path):
    agent = trained(critic_activation="relu")
    agent.save(tmp_path / "model")
    loaded = TRPO.load(tmp_path / "model")
    assert torch.equal(*(model.policy.predict_values(torch.tensor(PROBE)) for model in (agent, loaded)))
    before = agent.state_dict()
    after = loaded.state_dict()
    for part in ("policy", "learner", "observations", "steps", "updates", "successes"):
        torch.testing.assert_close(after[part], before[part], atol=0, rtol=0)
    assert (after["scheduler"], loaded.recipe) == (before["scheduler"], agent.recipe)


def test_a_policy_saved_alone_opens_with_sb3s_class(tmp_path):
    agent = trained()
    agent.policy.save(tmp_path / "policy")
    np.testing.assert_array_equal(actions_of(ActorCriticPolicy.load(tmp_path / "policy")), actions_of(agent.policy))


def test_get_and_set_parameters_behave_as_in_sb3():
    agent = trained()
    recipient = trained(target_kl=0.5)
    parameters = agent.get_parameters()
    weights = {name: tensor.clone() for name, tensor in parameters["policy"].items()}
    assert parameters.keys() == {"policy", "policy.optimizer"}
    with pytest.raises(ValueError, match="do not match"):
        recipient.set_parameters({"policy": weights})
    with pytest.raises(RuntimeError, match="Missing"):
        recipient.set_parameters({**parameters, "policy": dict(list(weights.items())[:-1])})
    recipient.set_parameters({"policy": weights}, exact_match=False)
    recipient.set_parameters({"policy": {"log_std": torch.zeros(2)}}, exact_match=False)
    np.testing.assert_array_equal(actions_of(recipient), actions_of(agent))
    assert not recipient.policy.log_std.any()


@pytest.mark.parametrize("algorithm", [PPO, A2C])
def test_ppo_and_a2c_models_act_the_same_and_training_continues(algorithm, tmp_path):
    sb3_model = algorithm("MlpPolicy", toy_envs.Point(0, 100), n_steps=64, seed=0).learn(64)
    sb3_model.policy.action_net.bias.data += 40
    sb3_model.save(tmp_path / "peer")
    loaded = TRPO.load(tmp_path / "peer", toy_envs.Point(0, 100))
    recipient = TRPO("MlpPolicy", toy_envs.Point(0, 100), gradient="score", n_steps=64)
    recipient.policy.load_state_dict(sb3_model.policy.state_dict())
    for agent in (loaded, recipient):
        np.testing.assert_array_equal(actions_of(agent.policy), actions_of(sb3_model))
        np.testing.assert_allclose(actions_of(agent), actions_of(sb3_model), rtol=1e-6)  # in NumPy
        assert 0 < np.abs(actions_of(agent.learn(64)) - actions_of(sb3_model)).max() < 3
    assert recipient.policy.log_std.max() < 0.2  # the schedule did not raise the noise to that of a new policy
    DQN("MlpPolicy", toy_envs.Echo("discrete"), buffer_size=1).save(tmp_path / "dqn")
    with pytest.raises(ValueError, match="on-policy"):
        TRPO.load(tmp_path / "dqn")


def test_a_run_folder_loads_as_an_agent_that_continues_training(curvrl, tmp_path):
    flags = "--gradient score --n-envs 2 --n-steps 16 --steps 64 --workers 1"
    curvrl(f"train --env toy_envs:Point --env-options low=0 {flags} --out run")
    for env in (None, toy_envs.Point(0)):
        agent = TRPO.load(tmp_path / "run", env, target_kl=0.5)
        np.testing.assert_array_equal(actions_of(agent), actions_of(TRPO.load(tmp_path / "run/best.ckpt")))
        agent.learn(32, reset_num_timesteps=False)
        assert (agent.num_timesteps, agent.provider.state_dict()["step"], agent.recipe.target_kl) == (96, 3, 0.5)
    fresh = TRPO("MlpPolicy", toy_envs.Point(0))
    fresh.set_parameters(tmp_path / "run")
    np.testing.assert_array_equal(
        actions_of(fresh), actions_of(TRPO.load(tmp_path / "run", custom_objects={"clip_range": 0}))
    )
    with pytest.raises(ValueError, match="without a normaliser"):
        TRPO.load(tmp_path / "run", VecNormalize(make_vec_env(lambda: toy_envs.Point(0))))


def test_the_command_evaluates_a_zip_with_the_statistics_that_it_was_trained_in(curvrl, tmp_path):
    def score(path):
        return json.loads(curvrl(f"evaluate {path} --env toy_envs:Point --json"))["mean_return"]

    env = VecNormalize(make_vec_env(toy_envs.Point, workers=1), training=False)
    env.obs_rms.mean[:] = 0.5
    for name, agent in (
        ("ours", TRPO("MlpPolicy", env, gradient="score", actor_layers=())),
        ("ppo", PPO("MlpPolicy", env)),
    ):
        if name == "ours":  # goes straight to where the normalised observation is 0
            agent.policy.action_net.weight.data = -100 * torch.eye(2) / 50
        agent.learn(0).save(tmp_path / name)
    assert score("ours.zip") == pytest.approx(8 * (1 - 0.5**0.5), abs=0.5)
    assert "--env" in curvrl("evaluate ours.zip", status=2)
    assert "(2,), float32), but this environment's space is Box(" in curvrl("evaluate ours --env Pendulum-v1", status=2)
    assert "VecNormalize.load" in curvrl("evaluate ppo.zip --env toy_envs:Point", status=2)
    TRPO.load(tmp_path / "ppo", env).save(tmp_path / "ppo")
    assert np.isfinite(score("ppo.zip"))


def test_cloned_weights_survive_the_first_rollout(tmp_path):
    agent = TRPO("MlpPolicy", toy_envs.Point(), gradient="score", n_steps=16, target_kl=1e-12)
    agent.policy.action_net.weight.data.normal_(0, 0.1)
    before = actions_of(agent)
    agent.save(tmp_path / "model")
    for model in (agent, TRPO.load(tmp_path / "model", toy_envs.Point())):
        np.testing.assert_allclose(actions_of(model.learn(32)), before, atol=1e-4)
    TRPO("MlpPolicy", toy_envs.Point(), n_steps=16).save(tmp_path / "untrained")
    loaded = TRPO.load(tmp_path / "untrained", toy_envs.Point()).learn(16)
    assert loaded.trainer.policy.normaliser.count == pytest.approx(16, 1e-3)


def test_a_critic_keeps_the_activation_that_it_was_trained_with(tmp_path):
    agent = trained(critic_activation="relu")
    ppo = PPO("MlpPolicy", toy_envs.Echo())
    agent.policy.save(tmp_path / "policy")
    ppo.save(tmp_path / "ppo")
    loaded_policy = ActorCriticPolicy.load(tmp_path / "policy")
    probe = torch.tensor(PROBE)
    assert torch.equal(loaded_policy.predict_values(probe), agent.policy.predict_values(probe))
    agent.set_parameters(tmp_path / "ppo")
    agent.save(tmp_path / "model")
    torch.testing.assert_close(*(model.policy.predict_values(probe) for model in (ppo, TRPO.load(tmp_path / "model"))))


def test_arguments_of_load_override_the_file_or_are_refused(curvrl, tmp_path):
    agent = TRPO(
        "MlpPolicy",
        make_vec_env(toy_envs.Echo, 2, workers=1),
        gradient="score",
        n_steps=8,
        planned_steps=32,
        provider=Counting(),
    )
    agent.learn(32).provider.calls = {0: (1, 2)}
    agent.save(tmp_path / "model")
    assert TRPO.load(tmp_path / "model").provider.calls == {0: (1, 2)}
    logged = TRPO.load(tmp_path / "model", toy_envs.Echo(), gamma=0.9, provider="cg").learn(8).logger.name_to_value
    assert logged["train/gamma"] == 0.9 and logged["train/target_kl"] > 0.01  # planned_steps is used up
    assert TRPO.load(tmp_path / "model", "toy_envs:Echo-v0").recipe.n_envs == 2
    with pytest.raises(ValueError, match="keeps its normalize"):
        TRPO.load(tmp_path / "model", normalize=False)
    (tmp_path / "cut.zip").write_bytes((tmp_path / "model.zip").read_bytes()[:-100])
    assert "damaged" in curvrl("evaluate cut.zip --env toy_envs:Echo-v0", status=2)
