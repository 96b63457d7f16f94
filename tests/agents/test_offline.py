"""`add_transitions` and `learn_offline`, on tasks whose answers are known."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from toy_envs import Cards, Clock, Costly, Echo, Point, Reach

from curvrl.agents import TRPO
from curvrl.envs.worlds.batches import map_arrays
from curvrl.errors import UserError

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Every reward", "ignore:The return")
SMALL = {"actor_layers": (8,), "critic_layers": (16,), "batch_size": 64, "n_steps": 32, "seed": 0}
PROBE = np.linspace(-0.8, 0.8, 9, dtype=np.float32)[:, None]


class Untouched(gym.Env):
    """Has spaces, and fails if it is used."""

    def __init__(self, action_space=None, observation_space=None):
        self.action_space = action_space or spaces.Box(-1, 1, (1,))
        self.observation_space = observation_space or spaces.Box(-np.inf, np.inf, (1,))

    def reset(self, **_):
        raise AssertionError("reset")

    def step(self, action):
        raise AssertionError("step")


class Records(KVWriter):
    def __init__(self, agent):
        self.by_step = {}
        agent.set_logger(Logger(None, [self]))

    def write(self, key_values, key_excluded, step=0):
        self.by_step[step] = dict(key_values)


def small(env, **settings):
    return TRPO(
        "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy", env, **SMALL | settings
    )


def act(agent, obs=PROBE, **arguments):
    return agent.predict(obs, deterministic=True, **arguments)[0]


def one_step_episodes(observations, actions, rewards):
    return {"obs": observations, "actions": actions, "rewards": rewards, "terminations": np.ones(len(rewards), bool)}


def slope_log(mean=-0.2, std=0.15, count=1000):
    """A bandit that pays its action, played with Gaussian noise. Its observation does not matter."""
    rng = np.random.default_rng(0)
    actions = rng.normal(mean, std, (count, 1))
    return one_step_episodes(rng.uniform(-1, 1, (count, 1)), actions, actions[:, 0])


def random_log(env, count):
    """Uniformly random legal steps of `env`."""
    env.action_space.seed(0)
    obs = env.reset(seed=0)[0]
    steps = []
    for _ in range(count):
        mask = {"action_masks": env.action_masks()} if hasattr(env, "action_masks") else {}
        action = env.action_space.sample(*map(np.int8, mask.values()))
        next_obs, reward, terminated, truncated, info = env.step(action)
        step = {"obs": obs, "actions": action, "rewards": reward, "next_obs": next_obs, **mask}
        step |= {"terminations": terminated, "truncations": truncated}
        steps.append(step | ({"costs": info["cost"]} if "cost" in info else {}))
        obs = env.reset()[0] if terminated or truncated else next_obs
    return map_arrays(lambda *rows: np.array(rows), *steps)


def stored_rewards(agent):
    buffer = agent.replay_buffer
    rows = np.arange(buffer.first, buffer.total)
    return buffer.read("rewards", rows[buffer.after(rows) > rows])


@pytest.mark.parametrize(("low", "high", "kl"), [pytest.param(-1, 1, 0.5, marks=pytest.mark.slow), (10, 30, 2.0)])
@pytest.mark.slow
def test_a_bandits_actor_goes_as_far_as_the_kl_bound_allows(low, high, kl):
    """Between Gaussians of one std, a KL of δ is a distance of √(2δ) stds. The environment is never used."""
    mean = low + 0.4 * (high - low)
    std = 0.075 * (high - low)
    agent = small(Untouched(spaces.Box(low, high, (1,))), offline_kl=kl).add_transitions(slope_log(mean, std))
    agent.learn_offline(2000)
    assert (act(agent).mean() - mean) / std == pytest.approx(np.sqrt(2 * kl), rel=0.2)
    assert agent.num_timesteps == 0


@pytest.mark.slow
def test_a_second_call_keeps_the_bound_about_the_log_and_not_about_the_first_result():
    agent = small(Untouched()).add_transitions(slope_log()).learn_offline(500).learn_offline(1500)
    assert act(agent).mean() == pytest.approx(-0.2 + 0.15, abs=0.04)


def test_the_best_logged_discrete_action_is_chosen_and_never_one_that_the_log_lacks():
    rng = np.random.default_rng(0)
    obs = rng.uniform(-1, 1, (600, 1))
    actions = rng.choice([2, 5], 600)
    rewards = np.where((actions == 5) == (obs[:, 0] > 0), -1.0, -2.0)
    agent = small(Untouched(spaces.Discrete(8))).add_transitions(one_step_episodes(obs, actions, rewards))
    probe = np.linspace(-1, 1, 200, dtype=np.float32)[:, None]
    # After few steps the critic's values of the other actions are still as they were initialised.
    assert set(act(agent.learn_offline(20), probe)) <= {2, 5}
    assert set(act(agent.learn_offline(500), probe)) <= {2, 5}
    assert act(agent, np.float32([[-0.9], [-0.4], [0.4], [0.9]])).tolist() == [2, 2, 5, 5]


@pytest.mark.parametrize(("ending", "values"), [("terminated", [1.875, 1.75, 1.5, 1]), ("truncated", [2, 2, 2, 2])])
def test_the_logged_episode_ends_give_the_right_values(ending, values):
    log = random_log(Clock(ending), 200)
    agent = small(Untouched(), gamma=0.5).add_transitions(log).learn_offline(500)
    with torch.no_grad():
        predicted = agent.policy.predict_values(torch.arange(4.0)[:, None])
    assert predicted.ravel().tolist() == pytest.approx(values, abs=0.06)


def test_masks_in_the_log_hold():
    agent = small(Cards(vector=True)).add_transitions(random_log(Cards(vector=True), 500)).learn_offline(500)
    masks = np.array([[1, 1, 0, 0], [1, 0, 1, 0], [0, 1, 1, 0], [0, 0, 1, 1]], bool)
    assert act(agent, np.zeros((4, 1), np.float32), action_masks=masks).tolist() == [6, 7, 7, 8]


def test_dict_observations():
    env = Echo("discrete", "dict")
    agent = small(env).add_transitions(random_log(env, 300)).learn_offline(250)
    assert act(agent, {"cue": np.array([0, 1]), "rest": np.zeros((2, 2), np.float32)}).tolist() == [0, 1]


@pytest.mark.parametrize("has_wrapper", [False, True])
def test_a_loaded_replay_buffer_gives_the_statistics_of_observations_and_rewards(has_wrapper, tmp_path):
    """Without them, a VecNormalize would clip all of these observations and rewards to 10."""
    rng = np.random.default_rng(0)
    obs = rng.uniform(500, 700, (400, 1))
    actions = rng.integers(2, size=400)
    log = one_step_episodes(obs, actions, np.where(actions == (obs[:, 0] > 600), 200.0, 100.0))
    env = DummyVecEnv([lambda: Untouched(spaces.Discrete(2))])
    small(env).add_transitions(log).save_replay_buffer(tmp_path / "buffer")
    agent = small(wrapper := VecNormalize(env)) if has_wrapper else small(env)
    agent.load_replay_buffer(tmp_path / "buffer")
    agent.learn_offline(250)
    probe = np.float32([[510], [550], [650], [690]])
    assert act(agent, wrapper.normalize_obs(probe) if has_wrapper else probe).tolist() == [0, 0, 1, 1]
    if has_wrapper:
        assert wrapper.ret_rms.var == pytest.approx(50**2, rel=0.05)
        agent.save(tmp_path / "agent")
        for method in ("add_transitions", "imitate"):
            with pytest.raises(UserError, match="inside a VecNormalize"):
                getattr(TRPO.load(tmp_path / "agent"), method)(log)


def test_an_agent_that_is_loaded_without_an_environment_learns_saves_and_exports(tmp_path):
    small(Untouched()).save(tmp_path / "new")
    agent = TRPO.load(tmp_path / "new").add_transitions(slope_log()).learn_offline(250)
    assert act(agent).mean() > -0.2 + 0.05
    agent.save(tmp_path / "trained")
    np.testing.assert_array_equal(act(TRPO.load(tmp_path / "trained")), act(agent))
    agent.export(tmp_path / "policy.onnx")
    exported = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"observation": PROBE})[0]
    np.testing.assert_allclose(exported, act(agent), atol=1e-5)


def test_live_training_starts_from_the_offline_actor_which_waits_for_its_critic():
    agent = small(Point(), planned_steps=10_000).add_transitions(random_log(Point(), 400)).learn_offline(500)
    probe = np.float32([[0.7, -0.7], [-0.7, 0.7]])
    offline_actions = act(agent, probe)
    assert (offline_actions * probe < -0.1).all()  # toward the origin
    agent.learn(64)
    np.testing.assert_allclose(act(agent, probe), offline_actions, atol=1e-4)
    assert len(stored_rewards(agent)) == 400 + 64


@pytest.mark.parametrize("resets", [False, True])
def test_steps_added_between_two_calls_of_learn_change_no_action_and_join_no_episode(resets):
    agent = small(Clock(), n_steps=10, learning_starts=0).learn(10)
    actions = act(agent)
    agent.add_transitions(slope_log(count=50) | {"obs": np.linspace(-9, -5, 50)[:, None]})
    np.testing.assert_allclose(act(agent), actions, atol=1e-5)
    buffer = agent.learn(10, reset_num_timesteps=resets).replay_buffer
    rows = np.arange(buffer.first, buffer.total)
    live_rows = rows[(buffer.after(rows) > rows) & ~buffer.read("terminated", rows)]
    assert (len(stored_rewards(agent)), len(live_rows)) == (70, 20)
    assert (buffer.read("observations", buffer.after(live_rows)) == buffer.read("observations", live_rows) + 1).all()


def test_added_steps_leave_weights_that_the_user_set_acting_as_before():
    agent = small(Untouched())
    torch.nn.init.normal_(agent.policy.action_net.weight)
    actions = act(agent)
    agent.add_transitions(slope_log() | {"obs": np.linspace(3, 9, 1000)[:, None]})
    np.testing.assert_allclose(act(agent), actions, atol=1e-5)


def test_a_few_rewarded_steps_count_after_many_without_a_reward():
    rng = np.random.default_rng(0)
    unrewarded = one_step_episodes(rng.uniform(-1, 0, (1000, 1)), rng.integers(2, size=1000), np.zeros(1000))
    agent = small(Untouched(spaces.Discrete(2))).add_transitions(unrewarded).learn_offline(10)
    records = Records(agent)
    agent.add_transitions(one_step_episodes(np.ones((16, 1)), np.arange(16) % 2, np.arange(16) % 2)).learn_offline(250)
    # A tenth of the rewards' range. With the earlier scale of 0, every reward would be learned as 0.
    assert records.by_step[250]["offline/value_scale"] == pytest.approx(0.1)
    assert act(agent, np.ones(1)) == 1


def test_a_log_beyond_the_replay_size_is_kept_whole_with_a_warning():
    agent = small(Untouched(), replay_size=1000)
    log = slope_log(count=600)
    with pytest.warns(UserWarning, match="1,201 rows.*meant for 1,000.*Raise replay_size"):
        agent.add_transitions(log)
    np.testing.assert_allclose(stored_rewards(agent), log["rewards"], rtol=1e-6)


def test_goals_are_relabelled_live_and_not_offline(monkeypatch):
    agent = small(Reach(), learning_starts=0).add_transitions(random_log(Reach(), 100)).learn(32)
    assert agent.logger.name_to_value["train/relabels_goals"] == 1
    with monkeypatch.context() as patch:
        patch.setattr(agent.trainer.learner.relabeller, "draw_goals", lambda *_: pytest.fail("relabelled"))
        agent.learn_offline(20)
    assert agent.learn(32, reset_num_timesteps=False).logger.name_to_value["train/relabels_goals"] == 1


def test_the_metrics_count_gradient_steps_under_tags_of_their_own():
    agent = small(Point(), learning_starts=0, actor_starts=10**6)
    records = Records(agent)
    agent.learn(32)
    records.by_step.clear()
    agent.learn_offline(3e2)
    assert list(records.by_step) == [250, 300]
    assert {tag.partition("/")[0] for values in records.by_step.values() for tag in values} == {"offline"}
    assert records.by_step[300]["offline/behavior_kl"] > 0


def test_an_interruption_while_the_log_is_cloned_leaves_a_trained_actor_as_it_was(monkeypatch):
    def interrupted_clone(trainer, *_):
        torch.nn.init.normal_(trainer.policy.network.action_net.weight)
        raise KeyboardInterrupt

    agent = small(Clock()).learn(32)
    actions = act(agent)
    monkeypatch.setattr("curvrl.agents.imitation.offline.clone", interrupted_clone)
    with pytest.raises(KeyboardInterrupt):
        agent.learn_offline(10)
    np.testing.assert_array_equal(act(agent), actions)


def test_a_cost_limit_takes_logged_costs_but_is_not_kept_offline():
    agent = small(Costly(), cost_limit=1.0, learning_starts=0)
    log = random_log(Costly(), 16)
    with pytest.raises(UserError, match="needs an array of costs"):
        agent.add_transitions({name: array for name, array in log.items() if name != "costs"})
    with pytest.raises(UserError, match="cannot keep a cost_limit"):
        agent.add_transitions(log).learn_offline(10)
    costs = agent.learn(32).replay_buffer.read("costs", np.arange(16))
    np.testing.assert_allclose(costs, np.abs(log["actions"]).sum(1), rtol=1e-6)


def test_refusals_name_their_cause(tmp_path):
    agent = small(Untouched())
    log = slope_log(count=2)
    (tmp_path / "maker.py").write_text("raise SystemExit('It ran.')")
    unfinished = log | {"terminations": [False, False], "truncations": [True, True]}
    refused_sources = {
        "needs rewards": {name: array for name, array in log.items() if name != "rewards"},
        "No step of the data has a next observation": unfinished,
        "This is a policy": agent,
        "never from code": f"{tmp_path / 'maker.py'}:make",
        "no file or folder": tmp_path / "absent.npz",
    }
    for message, source in refused_sources.items():
        with pytest.raises(UserError, match=message):
            agent.add_transitions(source)
    with pytest.raises(UserError, match="replay buffer has 0"):
        agent.learn_offline(10)
    agent.add_transitions(unfinished | {"truncations": [False, True]})
    with pytest.raises(UserError, match="replay buffer has 1"):
        agent.learn_offline(10)
    for steps in (0, -1, 2.5, np.inf, "10", None):
        with pytest.raises(UserError, match="positive whole number"):
            agent.learn_offline(steps)
    on_policy = small(Untouched(), gradient="score")
    for call in (lambda: on_policy.add_transitions(log), lambda: on_policy.learn_offline(10)):
        with pytest.raises(UserError, match="needs the off-policy learner"):
            call()


def test_two_transitions_are_enough():
    log = one_step_episodes(np.zeros((2, 1)), [1, 1], np.ones(2))
    agent = small(Untouched(spaces.Discrete(3))).add_transitions(log).learn_offline(10)
    assert act(agent, np.zeros(1)) == 1
