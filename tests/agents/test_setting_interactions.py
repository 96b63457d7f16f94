"""Settings, callbacks and wrappers have their stated effect and no side effects."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from driving import AtRolloutEnd
from gymnasium import spaces
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch.testing import assert_close
from toy_envs import OBSERVATION_SPACES, Anything, Cards, Clock, Point, Points

from curvrl.agents import TRPO
from curvrl.envs import make_vec_env
from curvrl.runs.policy import open_model
from curvrl.runs.run.config_file import read_settings
from curvrl.runs.sweep.grid import plan

PATHWISE = {"gradient": "pathwise", "replay_size": 1000, "batch_size": 32, "critic_layers": (16,), "actor_layers": (8,)}
TINY = "--n-envs 2 --n-steps 8 --workers 1 --eval-episodes 0"


def env_with_many_actions():
    return Anything(OBSERVATION_SPACES["vector"], spaces.Box(-1, 1, (17,)))


@pytest.mark.parametrize(
    "settings",
    [
        {"target_kl": 0.3},
        {"ent_coef": 0.1},
        {"n_steps": 512},
        {"gae_lambda": 0.5},
        {"batch_size": 9},
        {"policy_kwargs": {"net_arch": [8]}},
        {"critic_provider": "adam"},
    ],
    ids=str,
)
def test_a_shared_setting_does_not_select_a_learner(settings, capsys):
    assert (
        TRPO("MlpPolicy", env_with_many_actions(), **settings).gradient
        == TRPO("MlpPolicy", env_with_many_actions()).gradient
        == "pathwise"
    )
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("settings", [{"use_sde": True}, {"reused_rollouts": 1}], ids=str)
def test_a_setting_of_one_learner_selects_it_and_is_reported_once(settings, capsys):
    assert TRPO("MlpPolicy", env_with_many_actions(), n_steps=8, **settings).learn(8).learn(8).gradient == "score"
    assert capsys.readouterr().err == f"The gradient is score, not pathwise, since you give {next(iter(settings))}.\n"


def test_a_setting_that_the_requested_learner_lacks_is_refused():
    for settings in ({"gradient": "pathwise", "use_sde": True}, {"gradient": "score", "replay_size": 5000}):
        with pytest.raises(ValueError, match="gradient has no"):
            TRPO("MlpPolicy", Point(), **settings)


def test_a_setting_that_the_learner_lacks_is_refused_on_assignment_and_on_load(tmp_path):
    agent = TRPO("MlpPolicy", Point())
    agent.save(tmp_path / "model")
    with pytest.raises(ValueError, match="pathwise gradient has no final_std_ratio"):
        agent.final_std_ratio = 0.1
    with pytest.raises(ValueError, match="pathwise gradient has no reused_rollouts"):
        TRPO.load(tmp_path / "model", reused_rollouts=5)


def test_no_actor_step_is_logged_while_the_replay_buffer_fills():
    agent = TRPO("MlpPolicy", Point(), seed=0)
    tag = "train/is_line_search_success"
    successes = [agent.learn(steps, reset_num_timesteps=False).logger.name_to_value[tag] for steps in (256, 1024)]
    assert successes == [0, 1]


def test_a_sweep_uses_one_learner_unless_it_varies_the_gradient(tmp_path):
    def gradients(name, **grid):
        return [job.settings.get("gradient") for job in plan({"env": "A-v0"}, grid, tmp_path / name)]

    assert gradients("a", reused_rollouts=[0, 1]) == ["score"] * 2
    assert gradients("b", target_kl=[None, 0.1]) == [None] * 2
    assert gradients("c", gradient=["score", "pathwise"]) == ["score", "pathwise"]
    assert gradients("d", bound_coef=[0, 1]) == ["score"] * 2
    assert gradients("e", memory=[0, 8]) == [None] * 2


class Summing(BaseCallback):
    """Adds `bonus` to each reward and sums each episode's rewards. Like many SB3 callbacks, it assumes one env."""

    def __init__(self, bonus=0):
        super().__init__()
        self.bonus = bonus
        self.total = 0
        self.sums = []
        self.reported = []

    def _on_step(self):
        self.locals["rewards"] += self.bonus
        self.total += self.locals["rewards"][0]
        if self.locals["dones"][0]:
            if episode := self.locals["infos"][0].get("episode"):
                self.sums.append(self.total)
                self.reported.append(episode["r"])
            self.total = 0
        return True


class Counting(BaseCallback):
    """Stops the run unless it is called once per timestep, before the trainer has counted that step."""

    def _on_step(self):
        return self.n_calls == self.num_timesteps > self.model.trainer.steps[0]


def test_with_an_env_id_a_callback_sees_whole_episodes_and_changes_no_weight(monkeypatch):
    monkeypatch.setattr("curvrl.envs.factory.usable_cores", lambda: 1)
    summing = Summing()
    counting = Counting()
    plain, watched = (
        TRPO("MlpPolicy", "CartPole-v1", gradient="score", n_steps=512, seed=0).learn(1024, callbacks)
        for callbacks in (None, [summing, counting])
    )
    assert_close(watched.policy.state_dict(), plain.policy.state_dict(), atol=0, rtol=0)
    assert watched.recipe.n_envs == 4 and summing.n_calls == counting.n_calls == 1024
    assert summing.sums == summing.reported
    assert sorted(summing.sums) == sorted(episode["r"] for episode in plain.ep_info_buffer)


def test_with_an_env_id_a_callback_can_edit_each_reward(monkeypatch):
    monkeypatch.setattr("curvrl.envs.factory.usable_cores", lambda: 1)
    agent = TRPO("MlpPolicy", "CartPole-v1", gradient="score", n_steps=256, stagger=False).learn(256, Summing(bonus=2))
    assert (agent.rollout_buffer.rewards == 3).all()


@pytest.mark.filterwarnings("ignore:A zip holds no replay")
def test_weights_of_another_learner_are_loaded_or_refused_with_a_message(tmp_path):
    PPO("MlpPolicy", Point()).save(tmp_path / "ppo")
    SAC("MlpPolicy", Point(), buffer_size=1).save(tmp_path / "sac")
    for name, message in (("ppo", 'gradient="score"'), ("sac", "no on-policy model")):
        with pytest.raises(ValueError, match=message):
            TRPO("MlpPolicy", Point(), gradient="pathwise").set_parameters(tmp_path / name)
    source = TRPO("MlpPolicy", Point(), **PATHWISE)
    source.save(tmp_path / "ours")
    agent = TRPO("MlpPolicy", Point())
    agent.set_parameters(tmp_path / "ours")
    assert_close(agent.policy.state_dict(), source.policy.state_dict())
    fresh = TRPO("MlpPolicy", Point(), gradient="pathwise", provider="cg")
    assert TRPO.load(tmp_path / "ours", provider="cg").provider_options == fresh.provider_options


def test_a_line_deleted_from_a_config_takes_the_current_default(curvrl, tmp_path):
    curvrl(f"train --env toy_envs:Point {TINY} --steps 1 --out first")
    lines = (tmp_path / "first/config.yaml").read_text().splitlines()
    (tmp_path / "a.yaml").write_text(
        "\n".join(line for line in lines if not line.startswith(("anneal", "overlap", "gradient")))
    )
    curvrl("train --config a.yaml --out second")
    assert read_settings(tmp_path / "second/config.yaml") == read_settings(tmp_path / "first/config.yaml")


@pytest.mark.parametrize("settings", [{"gradient": "score"}, PATHWISE], ids=["score", "pathwise"])
def test_a_setting_assigned_as_an_attribute_takes_effect(settings):
    agent = TRPO("MlpPolicy", Point(), n_steps=16, **settings).learn(16)
    agent.gamma = 0.5
    agent.gae_lambda = 0.25
    agent.lr_schedule = lambda _: 0.125
    logged = agent.learn(32).logger.name_to_value
    assert [logged[f"train/{name}"] for name in ("gamma", "gae_lambda", "learning_rate")] == [0.5, 0.25, 0.125]
    with pytest.raises(ValueError, match="keeps its actor_layers"):
        agent.actor_layers = (3,)


def test_reset_noise_widens_a_pathwise_policy(curvrl, tmp_path):
    agent = TRPO("MlpPolicy", Point(), **PATHWISE)
    agent.policy.set_noise(-3)
    agent.save(tmp_path / "narrow")
    flags = f"--reset-noise --log-std-init -0.5 {TINY} --steps 1"
    curvrl(f"train --env toy_envs:Point --init-from narrow.zip {flags} --out run")
    normal = TRPO.load(tmp_path / "run").policy.get_distribution(torch.zeros(1, 2)).distribution
    assert normal.scale.log().flatten().tolist() == pytest.approx([-0.5] * 2)


def test_longer_rollouts_keep_the_update_to_data_ratio_and_effort_multiplies_it():
    def step_counts(**settings):
        """Returns the numbers of actor steps and of critic steps in one update."""
        agent = TRPO("MlpPolicy", make_vec_env(Points, 16), update_ratio=0.375, **PATHWISE, **settings)
        schedule = agent.learn(1).trainer.schedule()
        return np.array([schedule.actor_steps, schedule.actor_steps * schedule.critic_steps])

    assert (
        step_counts(n_steps=64).tolist()
        == (2 * step_counts(n_steps=32)).tolist()
        == step_counts(n_steps=32, effort=2).tolist()
    )


def test_it_trains_with_more_envs_than_the_replay_buffer_has_transitions():
    agent = TRPO("MlpPolicy", make_vec_env(Points, 1024, workers=1), n_critic_updates=2, **PATHWISE).learn(2048)
    assert agent.policy.is_fitted


def test_a_model_that_is_opened_to_act_allocates_no_replay_buffer(curvrl, tmp_path):
    curvrl(f"train --env toy_envs:Point --gradient pathwise {TINY} --steps 32 --out run")
    assert not open_model(tmp_path / "run")[0].trainer.buffer.capacity


def test_random_parameters_give_the_same_actions_after_saving_and_loading(tmp_path):
    agent = TRPO("MlpPolicy", Point(), gradient="score", n_steps=16).learn(16)
    obs = np.ones((1, 2))
    random_weights = {name: torch.rand_like(tensor) for name, tensor in agent.policy.state_dict().items()}
    agent.set_parameters({"policy": random_weights}, False)
    before = agent.predict(obs, deterministic=True)[0]
    agent.save(tmp_path / "model")
    for model in (agent, TRPO.load(tmp_path / "model")):
        np.testing.assert_array_equal(model.predict(obs, deterministic=True)[0], before)


@pytest.mark.filterwarnings("ignore:Every reward")
@pytest.mark.parametrize("reward", [1, 1000])
@pytest.mark.parametrize(
    "settings",
    [{"gradient": "score", "n_steps": 8, "n_critic_updates": 20}, PATHWISE | {"n_steps": 32}],
    ids=["score", "pathwise"],
)
def test_values_and_the_buffer_are_in_the_rewards_units(settings, reward):
    def make_env():
        constant_obs = gym.wrappers.TransformObservation(Clock(), np.zeros_like, None)
        return gym.wrappers.TransformReward(constant_obs, lambda _: reward)

    is_on_policy = settings["gradient"] == "score"
    env = make_vec_env(make_env, 1 if is_on_policy else 4, workers=1)
    steps = 600 if is_on_policy else 2000
    agent = TRPO("MlpPolicy", env, gamma=0.9, learning_rate=0.02, seed=0, **settings).learn(steps)
    assert agent.policy.predict_values(torch.zeros(1, 1)).item() == pytest.approx(10 * reward, rel=0.05)
    assert agent.rollout_buffer.rewards[0, 0] == reward


def test_a_vec_env_may_give_no_infos_until_an_episode_ends():
    class Terse(DummyVecEnv):
        def step_wait(self):
            *results, infos = super().step_wait()
            return *results, infos if results[2].any() else []

    assert TRPO("MlpPolicy", Terse([Point] * 2), n_steps=16).learn(32).num_timesteps == 32


@pytest.mark.parametrize("needs_each_step", [False, True])
def test_an_evaluations_vec_normalize_ends_with_the_same_statistics(needs_each_step):
    env, eval_env = (VecNormalize(make_vec_env(Point, workers=1), training=training) for training in (True, False))
    callbacks = [EvalCallback(eval_env, eval_freq=16, n_eval_episodes=1, verbose=0), AtRolloutEnd(id, needs_each_step)]
    TRPO("MlpPolicy", env, n_steps=16).learn(32, callbacks)
    np.testing.assert_array_equal(eval_env.obs_rms.mean, env.obs_rms.mean)


def test_with_action_masks_an_evaluation_that_ignores_them_is_refused():
    agent = TRPO("MlpPolicy", Cards(), n_steps=8)
    with pytest.raises(ValueError, match="MaskableEvalCallback"):
        agent.learn(8, EvalCallback(DummyVecEnv([Cards])))
    with pytest.raises(ValueError, match="maskable evaluate_policy"):
        agent.predict(np.zeros(1, int), None, np.ones(1, bool))
    agent.learn(8, MaskableEvalCallback(DummyVecEnv([lambda: Monitor(Cards())]), eval_freq=8, verbose=0))


def test_a_compiled_policy_trains_and_is_saved(tmp_path):
    plain, agent = (TRPO("MlpPolicy", Point(), n_steps=16, gradient="score", seed=0) for _ in range(2))
    agent.policy = compiled = torch.compile(agent.policy, backend="eager")
    agent.learn(32).save(tmp_path / "model")
    agent.set_parameters(agent.get_parameters())
    assert agent.policy is compiled
    assert_close(TRPO.load(tmp_path / "model").policy.state_dict(), plain.learn(32).policy.state_dict())
