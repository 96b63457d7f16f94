"""The arguments of SB3's SAC, DQN and PPO, and SB3's methods for saving and loading a replay buffer."""

import io

import numpy as np
import pytest
from stable_baselines3 import SAC
from stable_baselines3.common.callbacks import CheckpointCallback
from torch import nn
from toy_envs import Cards, Clock, Costly, Point, Reach

from curvrl.agents import TRPO
from curvrl.cli import main
from curvrl.envs import make_vec_env
from curvrl.runs.compare.curves import read_curve

SMALL = {"actor_layers": (4,), "critic_layers": (4,), "batch_size": 16, "seed": 0}


def widths(layers):
    return [layer.out_features for layer in layers if isinstance(layer, nn.Linear)]


@pytest.mark.parametrize("key", ["qf", "vf"])
def test_net_arch_sets_the_layers_of_either_learner(key):
    arguments = {"policy_kwargs": {"net_arch": {"pi": [64, 64], key: [400, 300]}}}
    policy = TRPO("MlpPolicy", Point(), **arguments).policy
    assert widths(policy.mlp_extractor.policy_net) == [64, 64]
    assert widths(policy.critic.active[0].layers)[:-1] == [400, 300]
    on_policy_agent = TRPO("MlpPolicy", Point(), gradient="score", **arguments)
    assert widths(on_policy_agent.policy.mlp_extractor.value_net) == [400, 300]


def test_a_key_of_net_arch_that_names_no_network_is_refused():
    with pytest.raises(ValueError, match="key of net_arch 'critic'"):
        TRPO("MlpPolicy", Point(), policy_kwargs={"net_arch": {"pi": [8], "critic": [8]}})


def test_n_critics_may_be_among_the_policys_arguments(tmp_path):
    agent = TRPO("MlpPolicy", Point(), policy_kwargs={"n_critics": 3}, **SMALL).learn(1024)
    agent.save(tmp_path / "model")
    assert len(TRPO.load(tmp_path / "model").policy.critic.active) == 3


def test_an_activation_with_weights_is_trained_by_the_off_policy_learner():
    agent = TRPO("MlpPolicy", Point(), policy_kwargs={"activation_fn": nn.PReLU, "net_arch": [8]}, learning_starts=200)
    slopes = [module.weight for module in agent.learn(512).policy.mlp_extractor.modules() if type(module) is nn.PReLU]
    assert agent.gradient == "pathwise" and slopes[0] != nn.PReLU().weight


@pytest.mark.parametrize(
    ("n_envs", "arguments", "ratio"),
    [
        (1, {"train_freq": 4}, 1 / 4),
        (1, {"train_freq": (64, "step"), "gradient_steps": 32}, 1 / 2),
        (4, {"gradient_steps": 2}, 1 / 2),
        (4, {"gradient_steps": -1}, 1),
    ],
)
def test_sacs_arguments_are_honoured(n_envs, arguments, ratio):
    env = make_vec_env(Point, n_envs, workers=1)
    sac_arguments = {
        "ent_coef": "auto_0.1",
        "target_entropy": "auto",
        "action_noise": None,
        "optimize_memory_usage": False,
    }
    agent = TRPO(
        "MlpPolicy",
        env,
        learning_starts=100,
        tau=0.01,
        buffer_size=5000,
        replay_buffer_kwargs=None,
        **sac_arguments,
        **arguments,
        **SMALL,
    )
    assert agent.learn(256).policy.optimizer.provider.state_dict()["step"] == pytest.approx(256 * ratio, rel=0.05)


def test_one_error_lists_all_unsupported_arguments_with_their_replacements():
    with pytest.raises(ValueError) as raised:
        TRPO("MlpPolicy", Point(), clip_range=0.2, n_epochs=10, exploration_fraction=0.1)
    for text in ("clip_range (target_kl", "n_epochs (n_critic_updates", "exploration_fraction ("):
        assert text in str(raised.value)


def assert_same_transitions(expected, actual):
    rows = np.arange(expected.first, expected.total)
    assert (expected.first, expected.total) == (actual.first, actual.total)
    for name in expected.columns.keys() - {"infos"}:
        np.testing.assert_equal(actual.read(name, rows), expected.read(name, rows))


@pytest.mark.filterwarnings("error:A zip holds no replay", "ignore:The cost limit")
@pytest.mark.parametrize(("make", "settings"), [(Point, {}), (Cards, {}), (Reach, {}), (Costly, {"cost_limit": 1})])
def test_a_replay_buffer_is_saved_and_training_continues_with_it(make, settings, tmp_path):
    agent = TRPO("MlpPolicy", make(), replay_size=1000, **SMALL, **settings).learn(1024)
    agent.save(tmp_path / "model")
    agent.save_replay_buffer(tmp_path / "replay")
    loaded = TRPO.load(tmp_path / "model", make())
    loaded.load_replay_buffer(tmp_path / "replay")
    assert_same_transitions(agent.replay_buffer, loaded.replay_buffer)
    steps_before = loaded.policy.optimizer.provider.state_dict()["step"]
    assert loaded.learn(1, reset_num_timesteps=False).policy.optimizer.provider.state_dict()["step"] > steps_before


def test_the_checkpoint_callback_saves_the_replay_buffer(tmp_path):
    TRPO("MlpPolicy", Point(), **SMALL).learn(768, CheckpointCallback(768, tmp_path, save_replay_buffer=True))
    agent = TRPO("MlpPolicy", Point(), **SMALL)
    agent.load_replay_buffer(tmp_path / "rl_model_replay_buffer_768_steps.pkl")
    assert len(agent.replay_buffer) >= 512


def test_a_replay_buffer_that_does_not_fit_is_refused_and_the_current_one_stays(tmp_path):
    agent = TRPO("MlpPolicy", Point(), **SMALL).learn(256)
    size_before = len(agent.replay_buffer)
    TRPO("MlpPolicy", Clock(), **SMALL).learn(256).save_replay_buffer(other_spaces := io.BytesIO())
    SAC("MlpPolicy", Point(), buffer_size=10).save_replay_buffer(tmp_path / "sac.pkl")
    for source in (other_spaces, tmp_path / "sac.pkl"):
        with pytest.raises(ValueError, match="not a replay buffer that curvrl saved for these spaces"):
            agent.load_replay_buffer(source)
    assert len(agent.replay_buffer) == size_before
    with pytest.raises(ValueError, match="no replay buffer"):
        TRPO("MlpPolicy", Point(), gradient="score").save_replay_buffer(tmp_path / "none")


def test_a_run_without_a_finished_episode_logs_its_reward_per_step_and_adapted_settings(curvrl, tmp_path, capfd):
    flags = "--steps 1280 --workers 1 --eval-episodes 0 --actor-layers 4 --critic-layers 4 --out run"
    assert main(f"train --env Pendulum-v1 {flags}".split()) == 0
    assert "reward per step -" in capfd.readouterr().err
    rewards = read_curve(tmp_path / "run", "rollout/reward_per_step").values
    assert len(rewards) == 5 and -16 < max(rewards) < 0
    for tag in ("n_critics", "gamma", "update_ratio", "novelty_coef", "value_scale", "value_offset", "entropy_weight"):
        assert read_curve(tmp_path / "run", f"train/{tag}").steps[-1] == 1280
