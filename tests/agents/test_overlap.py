"""Collection that overlaps with the update, and environments whose episodes are staggered."""

import dense
import gymnasium as gym
import numpy as np
import pytest
import torch
from driving import AtRolloutEnd, RecordRewards
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecMonitor
from toy_envs import Clock

from curvrl.agents import TRPO
from curvrl.envs import make_vec_env
from curvrl.errors import TrainingError

STEPS = 8


class Odometer(Clock):
    """The observation is the total number of steps over all episodes. Only a time limit ends an episode."""

    observation_space = gym.spaces.Box(0, 999, (1,))

    def reset(self, *, seed=None, options=None):
        return np.float32([self.steps]), {}

    def step(self, action):
        self.steps += 1
        return np.float32([self.steps]), 1.0, False, False, {}


def first_env_observations(callback):
    return callback.locals["rollout_buffer"].observations[:, 0, 0].copy()


def test_the_first_half_of_a_rollout_has_the_previous_policys_actions_and_log_probs():
    def shift_mean_and_record(callback):
        policy = callback.model.policy
        buffer = callback.locals["rollout_buffer"]
        policy.action_net.bias.data += 1
        return buffer.actions[..., 0].copy(), buffer.log_probs.copy()

    settings = {"n_steps": STEPS, "target_kl": lambda _: 0, "normalize": False, "log_std_init": -2}
    agent = TRPO("MlpPolicy", make_vec_env(Clock, 2, workers=1), gradient="score", seed=0, **settings)
    agent.policy.action_net.weight.data[:] = 0
    recorder = AtRolloutEnd(shift_mean_and_record)
    agent.learn(3 * 2 * STEPS, recorder)
    actions, log_probs = (torch.tensor(np.concatenate(arrays)) for arrays in zip(*recorder.results, strict=True))
    means = torch.tensor([0.0] * 12 + [1] * 8 + [2] * 4)[:, None]
    torch.testing.assert_close(log_probs, torch.distributions.Normal(means, np.exp(-2)).log_prob(actions).float())


def test_no_step_is_lost_or_wasted():
    env = make_vec_env(Odometer, 2, workers=1)
    TRPO("MlpPolicy", env, gradient="score", n_steps=STEPS).learn(
        4 * 2 * STEPS, recorder := AtRolloutEnd(first_env_observations)
    )
    assert np.concatenate(recorder.results).tolist() == list(range(4 * STEPS))
    assert env.get_attr("steps") == [4 * STEPS] * 2


def test_a_callback_added_later_sees_the_steps_that_were_collected_ahead():
    agent = TRPO(
        "MlpPolicy", make_vec_env(Odometer, 2, workers=1), gradient="score", n_steps=STEPS, planned_steps=999
    ).learn(1)
    agent.learn(
        1, [watching := RecordRewards(), recorder := AtRolloutEnd(first_env_observations)], reset_num_timesteps=False
    )
    assert recorder.results[0].tolist() == list(range(STEPS, 2 * STEPS)) and len(watching.rewards) == STEPS


def test_a_reset_between_rollouts_drops_the_steps_collected_ahead():
    env = make_vec_env(Odometer, 2, workers=1)
    recorder = AtRolloutEnd(lambda callback: (first_env_observations(callback), env.reset())[0])
    TRPO("MlpPolicy", env, gradient="score", n_steps=STEPS).learn(2 * 2 * STEPS, recorder)
    assert recorder.results[1].tolist() == list(range(12, 12 + STEPS))


def test_a_failure_in_the_steps_collected_ahead_stops_the_run():
    env = make_vec_env(Clock, 2, workers=1, env_kwargs={"fault": "raise", "fail_at": STEPS + 1})
    with pytest.raises(TrainingError, match="the clock broke"):
        TRPO("MlpPolicy", env, gradient="score", n_steps=STEPS).learn(999)


def test_a_seeded_run_repeats_with_any_number_of_workers_and_get_attr_calls():
    def weights(workers, callback):
        env = make_vec_env("HopperBulletEnv-v0", 3, 0, workers=workers, env_kwargs={"max_episode_steps": 15})
        agent = TRPO("MlpPolicy", env, gradient="score", n_steps=STEPS, seed=0).learn(5 * 3 * STEPS, callback)
        env.close()
        return dense.flat_parameters(agent.policy)

    calls_get_attr = AtRolloutEnd(lambda callback: callback.training_env.get_attr("max_episode_steps"))
    assert torch.equal(weights(1, None), weights(2, calls_get_attr))


@pytest.mark.parametrize("outer", [lambda env: env, VecMonitor], ids=["bare", "VecMonitor"])
@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
def test_staggered_envs_spread_over_the_time_limit_and_count_only_whole_episodes(outer):
    env = outer(make_vec_env(Odometer, 4, workers=1, env_kwargs={"max_episode_steps": 20}))
    recorder = AtRolloutEnd(lambda callback: callback.locals["rollout_buffer"].episode_starts.copy())
    agent = TRPO("MlpPolicy", env, gradient="score", n_steps=STEPS).learn(5 * 4 * STEPS, recorder)
    starts = [column.nonzero()[0].tolist() for column in np.concatenate(recorder.results).T]
    assert starts == [[0, 20], [0, 5, 25], [0, 10, 30], [0, 15, 35]]
    assert [(episode["r"], episode["l"]) for episode in agent.ep_info_buffer] == [(20, 20)] * 5


def test_a_monitor_that_forbids_early_resets_is_not_staggered():
    def make():
        return Monitor(gym.wrappers.TimeLimit(Odometer(), 20), allow_early_resets=False)

    agent = TRPO("MlpPolicy", make_vec_env(make, 4, workers=1), gradient="score", n_steps=STEPS).learn(3 * 4 * STEPS)
    assert [episode["l"] for episode in agent.ep_info_buffer] == [20] * 4


def test_gymnasium_envs_do_not_render_during_training(monkeypatch):
    env_class = gym.make("Pendulum-v1").unwrapped.__class__
    modes = set()
    step = env_class.step
    monkeypatch.setattr(env_class, "step", lambda self, action: (modes.add(self.render_mode), step(self, action))[1])
    env = make_vec_env("Pendulum-v1", 2, workers=1)
    TRPO("MlpPolicy", env, gradient="score", n_steps=STEPS).learn(1)
    assert modes == {None} and env.get_attr("render_mode") == ["rgb_array"] * 2
