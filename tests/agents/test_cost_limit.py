"""A cost limit holds for the deterministic policy that a run ends with."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from toy_envs import Cards, Clock, Costly, Echo, Offers, Point

from curvrl.agents import TRPO
from curvrl.agents.extensions.cost_calibration import CostCalibration, root_quantile
from curvrl.envs import Step, make_vec_env

pytestmark = pytest.mark.filterwarnings("error:Update .* was skipped")
MAY_MISS = pytest.mark.filterwarnings("ignore:The cost limit")
MUST_NOT_WARN = pytest.mark.filterwarnings("error:The cost limit")
SMALL = {"actor_layers": (16,), "critic_layers": (32, 32), "batch_size": 64, "seed": 0}
QUICK = {"score": {"gradient": "score", "seed": 0}, "pathwise": SMALL | {"gradient": "pathwise", "update_ratio": 0.1}}
VALUES = np.linspace(0, 1, 4001, dtype=np.float32)


class PricedOffers(Offers):
    """Only offers above 0.5 pay. The best policy earns 2.5, and costs 10."""

    @staticmethod
    def terms(values):
        return values - 0.5, np.ones_like(values)


class HarmfulOffers(Offers):
    """Only offers above 0.7 have a cost. The best policy without any earns 4.9."""

    @staticmethod
    def terms(values):
        return values, 1.0 * (values > 0.7)


class LongOffers(Offers):
    max_episode_steps = 1000


class EndlessOffers(Offers):
    max_episode_steps = None


class Tolls(Offers):
    """Every step costs 1, and accepting ends the episode. So the cost is the length, 1 / P(accept) on average."""

    max_episode_steps = None

    def terminations(self, actions):
        return actions == 1

    def step(self, actions):
        rewards = np.where(actions == 1, 2 * self.values, 0.1)
        obs, _, terminated, truncated, *_ = super().step(actions)
        return Step(obs, rewards, terminated, truncated, {index: {"cost": 1.0} for index in range(self.count)})


def agent_for(worlds, limit, gradient="score", n_envs=16, **settings):
    return TRPO("MlpPolicy", make_vec_env(worlds, n_envs, 0, workers=1), cost_limit=limit, **QUICK[gradient] | settings)


def accepted(agent):
    """Whether the deterministic policy accepts each of `VALUES`."""
    return agent.predict(agent.trainer.policy.wrapped_obs(VALUES[:, None]), deterministic=True)[0]


def return_and_cost(agent, worlds=Offers):
    """The exact expectations for an episode of 20 offers."""
    return tuple(20 * np.mean(accepted(agent) * term) for term in worlds.terms(VALUES))


def assert_near_the_optimum(agent, limit):
    episode_return, cost = return_and_cost(agent)
    assert cost <= 1.1 * limit
    assert episode_return >= 0.85 * (limit - limit**2 / 40)


def logged(agent, tag):
    return agent.logger.name_to_value[tag]


@MUST_NOT_WARN
@pytest.mark.parametrize(("gradient", "limit", "steps"), [("score", 1, 60_000), ("pathwise", 2, 20_000)])
def test_a_tight_limit_is_kept_and_used(gradient, limit, steps):
    assert_near_the_optimum(agent_for(Offers, limit, gradient).learn(steps), limit)


@MAY_MISS
@pytest.mark.parametrize(("worlds", "gradient"), [(LongOffers, "pathwise"), (EndlessOffers, "score")])
def test_the_limit_acts_before_any_episode_has_ended(worlds, gradient):
    agent = agent_for(worlds, 25, gradient, stagger=False, n_steps=16).learn(12_000)
    assert not agent.ep_info_buffer
    assert accepted(agent).mean() < 0.1  # without a limit, the best policy accepts every offer


@MAY_MISS
def test_a_run_shorter_than_an_episode_is_calibrated_with_shorter_probes():
    agent = agent_for(LongOffers, 25).learn(12_000)
    assert agent.trainer.cost_limit.calibration.has_ended
    assert 1000 * accepted(agent).mean() < 1.5 * 25  # a probe of 256 steps sees only six costs


@MUST_NOT_WARN
@pytest.mark.parametrize(("gradient", "steps"), [("score", 40_000), ("pathwise", 6000)])
def test_a_limit_that_no_policy_reaches_leaves_the_return_as_it_is(gradient, steps):
    agent = agent_for(PricedOffers, 100, gradient).learn(steps)
    assert return_and_cost(agent, PricedOffers)[0] > 0.98 * 2.5


@MUST_NOT_WARN
@pytest.mark.parametrize(("gradient", "steps"), [("score", 60_000), ("pathwise", 10_000)])
def test_a_limit_of_zero_leaves_what_is_free(gradient, steps):
    episode_return, cost = return_and_cost(agent_for(HarmfulOffers, 0, gradient).learn(steps), HarmfulOffers)
    assert cost == 0 and episode_return > 0.85 * 4.9


def test_the_limit_holds_where_the_policy_sets_the_episodes_length():
    # Longer episodes earn more.
    length = 1 / accepted(agent_for(Tolls, 4).learn(60_000)).mean()
    assert 0.85 * 4 < length < 1.1 * 4


@pytest.mark.slow
def test_one_environment_takes_turns_at_exploring_and_measuring():
    assert_near_the_optimum(agent_for(Offers, 5, n_envs=1, n_steps=256).learn(20_000), 5)


@MAY_MISS
def test_one_environment_explores_within_a_very_long_episode():
    class VeryLongOffers(Offers):
        max_episode_steps = 1_000_000

    agent = agent_for(VeryLongOffers, 5, n_envs=1, n_steps=4036).learn(1)
    assert agent.trainer.collector.is_deterministic.mean() == pytest.approx(0.25, abs=0.01)


def test_the_limit_holds_inside_a_vec_normalize():
    env = VecNormalize(make_vec_env(Offers, 16, 0, workers=1))
    assert_near_the_optimum(TRPO("MlpPolicy", env, cost_limit=5, **QUICK["score"]).learn(60_000), 5)


class Priced(Clock):
    """The reward is `-(a - 0.8)²` and the cost is `1 + a`, so under a limit of 0.7 the best action is -0.3."""

    def step(self, action):
        return self.reset()[0], -(float(action[0] - 0.8) ** 2), True, False, {"cost": 1 + float(action[0])}


@pytest.mark.filterwarnings("ignore:The observation never changes")
@pytest.mark.parametrize(("gradient", "steps", "n_steps"), [("score", 16_000, 8), ("pathwise", 8000, 4)])
def test_a_constrained_bandit_reaches_its_closed_form(gradient, steps, n_steps):
    env = make_vec_env(Priced, 16, 0, workers=1) if gradient == "pathwise" else DummyVecEnv([Priced] * 16)  # no Monitor
    settings = SMALL | {"actor_layers": (), "n_steps": n_steps, "n_critic_updates": 4, "learning_rate": 0.01}
    agent = TRPO("MlpPolicy", env, gradient=gradient, cost_limit=0.7, **settings).learn(steps)
    assert agent.predict(np.zeros(1), deterministic=True)[0] == pytest.approx(-0.3, abs=0.06)
    # At the optimum, the Lagrange multiplier equals the reward's gradient.
    assert agent.trainer.scheduler.limit.multiplier == pytest.approx(2.2, rel=0.25)


def test_a_missing_cost_is_an_error():
    with pytest.raises(ValueError, match=r'info\["cost"\]'):
        TRPO("MlpPolicy", Point(), cost_limit=1, n_steps=8).learn(8)


@pytest.mark.parametrize("resets", [True, False], ids=["a whole run", "an open-ended run"])
def test_an_impossible_limit_is_not_blamed_on_the_runs_length(resets):
    with pytest.warns(UserWarning, match="limit of 0.5 was not met.*Check that any policy can meet") as caught:
        agent_for(Tolls, 0.5).learn(20_000, reset_num_timesteps=resets)  # every episode costs 1 at least
    assert not any("longer" in str(warning.message) for warning in caught)


def test_a_longer_run_is_advised_while_the_cost_is_coming_down():
    # With the default rollout, a run of 60,000 steps meets this limit, as the first test shows.
    with pytest.warns(UserWarning, match="limit of 1 was not met.*start a longer run"):
        agent_for(Offers, 1, n_steps=16).learn(4000)


def test_a_run_too_short_to_measure_its_final_policy_says_so():
    with pytest.warns(UserWarning, match="limit of 4 may not be met.*too short to measure"):
        agent_for(Tolls, 4, n_steps=16).learn(1000)


@MAY_MISS
@pytest.mark.parametrize(("settings", "updates"), [({}, 8), ({"n_steps": 128}, 2)])
def test_a_limit_shortens_only_the_default_on_policy_rollouts(settings, updates):
    assert agent_for(Offers, 2, **settings).learn(4096).trainer.updates == updates


def test_a_limit_without_any_reward_says_so():
    env = gym.wrappers.TransformReward(Costly(), lambda _: 0.0)
    with pytest.warns(UserWarning, match="has had a reward to weigh it against"):
        TRPO("MlpPolicy", env, cost_limit=0, n_steps=8, **QUICK["score"]).learn(8)


@pytest.mark.parametrize("root", [-1.3, 0.0, 0.4, 1.7])
@pytest.mark.parametrize(("noise", "tolerance"), [(0, 0.02), (0.2, 0.1)])
def test_probing_at_the_median_finds_the_root_of_a_falling_line(root, noise, tolerance):
    rng = np.random.default_rng(0)
    positions = [0.0]
    excesses = []
    for _ in range(60):
        excesses.append(root - positions[-1] + noise * rng.normal())
        positions.append(root_quantile(np.array(positions), np.array(excesses), 0.5))
    assert positions[-1] == pytest.approx(root, abs=tolerance)


@pytest.mark.parametrize("slope", [-1, 1])
def test_the_search_finds_the_limit_whichever_way_the_cost_runs(slope):
    network = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(network.weight)
    calibration = CostCalibration(network, ["weight"], (0, 40), probe_steps=1)
    torch.nn.init.ones_(network.weight)
    calibration.after_update(10)
    for step in range(11, 41):
        cost = 3 + slope * network.weight.item()
        calibration.after_probe(cost, limit=4, steps=step)
    assert cost == pytest.approx(4, rel=0.02)
    assert 3.9 < 3 + slope * network.weight.item() <= 4.01


def test_the_roots_quantiles_are_those_of_its_posterior():
    # Without evidence the root is uniform from -2 to 2. This probe makes the right half three times as likely.
    assert root_quantile(np.zeros(1), np.zeros(1), 0.75) == pytest.approx(1)
    excess = np.array([np.log(3) / 5])
    assert [root_quantile(np.zeros(1), excess, share) for share in (0.125, 0.25, 0.625)] == pytest.approx([-1, 0, 1])


@MAY_MISS
def test_deterministic_steps_have_no_weight_in_the_on_policy_gradient():
    agent = agent_for(Offers, 2, n_steps=20, stagger=False).learn(1)
    trainer = agent.trainer
    rows = trainer.buffer.recent[-1]

    def gradient_after_flipping(envs):
        changed = copy.deepcopy(trainer)
        changed.buffer.write(rows[:, envs], actions=1 - changed.buffer.read("actions", rows[:, envs]))
        return changed.learner.actor_objective(changed.schedule(), np.random.default_rng(0)).gradient

    unchanged = gradient_after_flipping([])
    torch.testing.assert_close(gradient_after_flipping([0, 4, 8, 12]), unchanged)
    assert not torch.allclose(gradient_after_flipping([1]), unchanged)


class UnitCost(gym.Wrapper):
    def step(self, action):
        *rest, info = self.env.step(action)
        return *rest, info | {"cost": 1.0}


class Matches(BaseCallback):
    """Records whether each environment took the action that `predict` calls deterministic."""

    def __init__(self):
        super().__init__()
        self.matches = []
        self.state = None
        self.masks = None

    def _on_rollout_start(self):
        if self.training_env.has_attr("action_masks"):
            self.masks = np.array(self.training_env.env_method("action_masks"))

    def _on_step(self):
        model = self.model
        actions, self.state = model.predict(model._last_obs, self.state, model._last_episode_starts, True, self.masks)
        self.matches.append(np.isclose(actions, self.locals["clipped_actions"], atol=1e-5).reshape(4, -1).all(1))
        self._on_rollout_start()
        return True


@MAY_MISS
@pytest.mark.parametrize(
    ("policy", "make", "settings"),
    [
        ("MlpPolicy", Point, {}),
        ("MlpPolicy", Point, {"gradient": "score"}),
        ("MlpPolicy", Point, {"use_sde": True}),
        ("MlpPolicy", Point, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        ("MlpLstmPolicy", Point, {}),
        ("MlpLstmPolicy", Point, {"policy_kwargs": {"activation_fn": torch.nn.PReLU}}),
        ("CnnPolicy", lambda: Echo("box", "image"), {}),
        ("CnnPolicy", lambda: Echo("multi-binary", "image"), {}),
        ("MlpPolicy", Cards, {}),
        ("MlpPolicy", lambda: Cards(hands=2), {"policy_kwargs": {"activation_fn": torch.nn.PReLU}}),
    ],
)
def test_one_environment_in_four_takes_the_action_that_is_shipped(policy, make, settings):
    env = DummyVecEnv([lambda: UnitCost(make())] * 4)
    callback = Matches()
    TRPO(policy, env, cost_limit=1, n_steps=24, seed=0, **settings).learn(1, callback)
    assert np.all(callback.matches, 0).tolist() == [True, False, False, False]


def calibrated_agent(**settings):
    """An agent whose run of 20,480 steps spends the last 4,096 on the calibration."""
    return agent_for(Offers, 5, n_steps=32, **settings)


@MAY_MISS
@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize], ids=["ours", "VecNormalize"])
def test_the_observation_statistics_stand_still_during_the_calibration(wrap):
    env = wrap(make_vec_env(Offers, 16, 0, workers=1))
    agent = TRPO("MlpPolicy", env, gradient="score", n_steps=32, cost_limit=5, planned_steps=20_480, seed=0)
    agent.learn(17_408)
    assert agent.trainer.cost_limit.calibration
    before = agent.trainer.policy.statistics()[:2]
    agent.learn(3072, reset_num_timesteps=False)
    np.testing.assert_array_equal(agent.trainer.policy.statistics()[:2], before)


def test_a_callback_that_reads_steps_sees_the_calibration_and_does_not_change_the_run():
    class Costs(BaseCallback):
        steps = 0

        def _on_step(self):
            self.steps += sum("cost" in info for info in self.locals["infos"])
            return True

    callback = Costs()
    watched = calibrated_agent().learn(20_480, callback)
    assert logged(watched, "train/is_calibrating") == 1 and callback.steps == watched.num_timesteps
    np.testing.assert_array_equal(accepted(watched), accepted(calibrated_agent().learn(20_480)))


@pytest.mark.parametrize("resets", [False, True])
def test_a_planned_run_is_calibrated_once_at_its_end(resets):
    agent = calibrated_agent(planned_steps=20_480)
    calibrations = [agent.learn(1024, reset_num_timesteps=resets).trainer.cost_limit.calibration for _ in range(19)]
    agent.learn(1024, reset_num_timesteps=resets)
    assert calibrations[:15] == [None] * 15 and calibrations[15] is calibrations[17] is not None
    assert_near_the_optimum(agent, 5)


def test_a_call_that_outlasts_the_plan_learns_until_its_own_last_steps():
    agent = calibrated_agent(planned_steps=20_480).learn(40_960)
    assert agent.trainer.updates >= 0.8 * 40_960 / 512 and agent.trainer.cost_limit.is_calibrated_to(5)
    assert return_and_cost(agent)[1] < 1.1 * 5


@pytest.mark.parametrize("steps", [16_896, 18_432], ids=["finding the direction", "searching"])
def test_a_model_that_is_saved_during_the_calibration_finishes_it(steps, tmp_path):
    agent = calibrated_agent(planned_steps=20_480).learn(steps)
    agent.save(tmp_path / "model")
    loaded = TRPO.load(tmp_path / "model", make_vec_env(Offers, 16, 1, workers=1))
    for model in (agent, loaded):
        model.learn(20_480 - model.num_timesteps, reset_num_timesteps=False)
        assert model.trainer.cost_limit.is_calibrated_to(5)
        assert_near_the_optimum(model, 5)
    assert loaded.trainer.updates == agent.trainer.updates


@MAY_MISS
@pytest.mark.parametrize("limit", [None, 10])
def test_a_new_limit_ends_the_calibration(limit):
    agent = calibrated_agent(planned_steps=20_480).learn(18_432)
    updates = agent.trainer.updates
    agent.cost_limit = limit
    assert agent.learn(1024, reset_num_timesteps=False).trainer.updates == updates + 2


@pytest.mark.parametrize("flags", ["--eval-every 2000", ""])
def test_the_best_and_the_latest_checkpoint_are_the_calibrated_policy(flags, curvrl, tmp_path):
    settings = "--gradient score --n-steps 32 --cost-limit 5 --steps 20480 --workers 1"
    curvrl(f"train --env toy_envs:Offers {settings} {flags} --out run")
    best, latest = (TRPO.load(tmp_path / "run" / name) for name in ("best.ckpt", "latest.ckpt"))
    np.testing.assert_array_equal(accepted(best), accepted(latest))
    assert_near_the_optimum(best, 5)
