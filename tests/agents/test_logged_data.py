"""Logged steps in the formats of other libraries, and teachers."""

import pickle
import warnings
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import SAC, HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from toy_envs import Anything, Cards, Order, Point

from curvrl.agents import TRPO
from curvrl.agents.files.documents import load_for_inference
from curvrl.agents.imitation.sources import logged_steps, opened
from curvrl.agents.imitation.teachers import teacher
from curvrl.envs import make_vec_env
from curvrl.errors import UserError
from curvrl.runs.run.given import new_settings

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::UserWarning:minari")
SMALL = {"actor_layers": (8,), "critic_layers": (8,), "seed": 0}
VECTOR = spaces.Box(-1, 1, (2,))


def tiny():
    """Arguments for SB3's models. SAC writes into its `policy_kwargs`, so each gets new ones."""
    return {"policy_kwargs": {"net_arch": [2]}, "seed": 0}


class Walk(gym.Env):
    """Adds each action to its position, and pays the action. Odd episodes terminate after 2 steps.

    The observation is the position, the step and the episode's number, so a transition can be checked by itself.
    """

    observation_space = spaces.Box(0, 1000, (3,))
    action_space = spaces.Box(10, 30, (1,))
    spec = gym.envs.registration.EnvSpec("Walk-v0", max_episode_steps=3)
    episode = -1

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        self.obs = np.float32([0, 0, self.episode])
        return self.obs, {}

    def step(self, action):
        self.obs = self.obs + np.float32([action[0], 1, 0])
        terminated = bool(self.episode % 2 and self.obs[1] == 2)
        return self.obs, float(action[0]), terminated, bool(self.obs[1] == 3), {"cost": 2 * float(action[0])}


def walked():
    """Ten steps of `Walk`. Rows 2 and 7 are truncated, and rows 4 and 9 terminated."""
    env = Walk()
    obs = env.reset()[0]
    steps = []
    for action in np.float32(11 + np.arange(10))[:, None]:
        next_obs, reward, terminated, truncated, _ = env.step(action)
        steps.append((obs, action, reward, terminated, truncated, next_obs))
        obs = env.reset()[0] if terminated or truncated else next_obs
    names = "observations", "actions", "rewards", "terminations", "truncations", "next_observations"
    return dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True))


LOG = walked()
STEPS = {name: LOG[name] for name in ("observations", "actions", "rewards")}
FLAGS = {name: LOG[name] for name in ("terminations", "truncations")}
DONES = LOG["terminations"] | LOG["truncations"]
EPISODES = np.split(np.arange(10), [3, 5, 8])
EPISODE_OBSERVATIONS = [np.vstack([LOG["observations"][rows], LOG["next_observations"][rows[-1]]]) for rows in EPISODES]


def assert_true_to_walk(data, count, has_last_observations=True):
    """Checks each row against the rules of `Walk`."""
    obs = data.observations
    terminations = (obs[:, 2] % 2 == 1) & (obs[:, 1] == 1)
    dones = terminations | (obs[:, 1] == 2)
    next_obs = obs + np.column_stack([data.actions, np.ones(count), np.zeros(count)])
    is_continued = np.append(np.isclose(next_obs[:-1], obs[1:]).all(1), False)
    np.testing.assert_allclose(data.rewards, data.actions[:, 0], rtol=1e-5)
    np.testing.assert_allclose(data.next_observations[data.has_next], next_obs[data.has_next], rtol=1e-5)
    np.testing.assert_array_equal(data.terminations, terminations)
    np.testing.assert_array_equal(data.truncations, ~is_continued & ~terminations)
    np.testing.assert_array_equal(data.has_next, has_last_observations | ~dones)


@pytest.fixture(scope="module")
def agent():
    return TRPO("MlpPolicy", Walk(), **SMALL)


@pytest.fixture(autouse=True)
def short_cloning(monkeypatch):
    monkeypatch.setattr("curvrl.agents.imitation.cloning._MOST_CHECKS", 2)


@pytest.mark.parametrize("next_name", [None, "next_observations", "next_obs"])
@pytest.mark.parametrize(
    "flags",
    [
        FLAGS,
        {"terminals": LOG["terminations"] * 1.0, "timeouts": LOG["truncations"][:, None]},
        {"Terminated": LOG["terminations"], "Truncated": DONES},
        {"dones": DONES, "timeouts": LOG["truncations"]},
        {"done": DONES, "terminated": LOG["terminations"]},
        {"dones": DONES, "infos": [{"TimeLimit.truncated": True} if flag else {} for flag in LOG["truncations"]]},
    ],
    ids="+".join,
)
def test_the_usual_names_give_the_same_episode_ends(agent, flags, next_name):
    next_obs = {next_name: LOG["next_observations"]} if next_name else {}
    assert_true_to_walk(opened(STEPS | flags | next_obs, agent), 10, bool(next_name))


@pytest.mark.parametrize("flags", [{"dones": DONES}, {"episode_starts": np.roll(DONES, 1)}], ids="".join)
def test_an_unexplained_end_is_a_truncation_only_at_the_time_limit(agent, flags):
    with pytest.warns(UserWarning, match="not at the time limit of 3 steps counts as a termination"):
        data = opened(STEPS | flags, agent)
    assert data.terminations[:9].nonzero()[0].tolist() == [4] and data.truncations[[2, 7]].all()


@pytest.mark.parametrize("name", ["terminals", "terminated", "dones"])
def test_truncations_that_have_no_flag_are_found(agent, name):
    warnings.filterwarnings("ignore", "The data does not say why")
    log = STEPS | {name: LOG["terminations"]}
    assert_true_to_walk(opened(log | {"next_obs": LOG["next_observations"]}, agent), 10)
    with pytest.warns(UserWarning, match="cut at the time limit of 3 steps"):
        assert_true_to_walk(opened(log, agent), 10, has_last_observations=False)


def test_an_npz_gives_the_same_agent_whatever_its_flags_are_called(tmp_path):
    warnings.filterwarnings("ignore", "The data (does not say why|marks no truncations)")

    def learned(**flags):
        np.savez(tmp_path / "log.npz", **STEPS, **flags)
        agent = TRPO("MlpPolicy", Walk(), gradient="pathwise", n_steps=8, learning_starts=0, **SMALL)
        agent.imitate(tmp_path / "log.npz").learn(16)
        return torch.nn.utils.parameters_to_vector(agent.policy.parameters())

    expected = learned(**FLAGS)
    assert torch.equal(learned(terminals=LOG["terminations"], timeouts=LOG["truncations"]), expected)
    assert torch.equal(learned(dones=DONES), expected)
    assert torch.equal(learned(terminated=LOG["terminations"]), expected)
    assert not torch.equal(learned(truncations=DONES), expected)


def test_under_a_cost_limit_only_steps_with_costs_are_replayed():
    limited = TRPO("MlpPolicy", Walk(), gradient="pathwise", cost_limit=50, **SMALL)
    with pytest.warns(UserWarning, match="no costs"):
        assert not len(limited.imitate(LOG).trainer.buffer)
    buffer = limited.imitate(LOG | {"costs": 2 * LOG["rewards"]}).trainer.buffer
    np.testing.assert_array_equal(buffer.read("costs", np.arange(10)), 2 * LOG["rewards"])


def test_the_time_limit_counts_repeated_actions():
    agent = TRPO("MlpPolicy", make_vec_env("Pendulum-v1", 1, action_repeat=100), **SMALL)
    log = {"obs": np.zeros((4, 3)), "acts": np.zeros(4), "rews": np.zeros(4), "dones": [0, 1, 0, 1]}
    assert opened(log, agent).truncations.tolist() == [False, True] * 2


@pytest.mark.parametrize("with_next", [False, True])
def test_the_replay_buffer_gets_just_the_steps_whose_outcome_is_known(with_next):
    log = STEPS | {"terminals": LOG["terminations"], "timeouts": LOG["truncations"]}
    log |= {"next_observations": LOG["next_observations"]} if with_next else {}
    buffer = TRPO("MlpPolicy", Walk(), **SMALL).imitate(log, 9).trainer.buffer
    rows = np.arange(buffer.total)
    rows = rows[buffer.after(rows) > rows]
    steps = np.arange(9) if with_next else np.array([0, 1, 3, 4, 5, 6, 8])
    assert buffer.read("rewards", rows).tolist() == LOG["rewards"][steps].tolist()
    assert buffer.read("terminated", rows).tolist() == (steps == 4).tolist()
    next_obs = buffer.read("observations", buffer.after(rows))
    np.testing.assert_array_equal(next_obs[steps != 4], LOG["next_observations"][steps[steps != 4]])


@pytest.mark.parametrize("suffix", [".npz", ".hdf5"])
def test_a_d4rl_file_is_read_and_its_other_arrays_are_named(agent, suffix, tmp_path):
    log = STEPS | {"terminals": LOG["terminations"], "timeouts": LOG["truncations"], "infos/cost": 2 * LOG["rewards"]}
    log |= {"infos/qpos": np.zeros((10, 4)), "metadata/algorithm": "SAC", "weights": np.ones(10)}
    path = tmp_path / f"log{suffix}"
    if suffix == ".npz":
        np.savez(path, **log)
    else:
        with h5py.File(path, "w") as file:
            file.update(log)
    with pytest.warns(UserWarning, match="not used: infos/qpos, metadata/algorithm, weights"):
        data = opened(path, agent)
    assert_true_to_walk(data, 10, has_last_observations=False)
    np.testing.assert_array_equal(data.costs, 2 * LOG["rewards"])
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(UserError, match="is damaged"):
        opened(path, agent)


def test_the_first_observation_after_an_automatic_reset_is_no_outcome(agent):
    with pytest.warns(UserWarning, match="next episode's first"):
        data = opened(LOG | {"next_observations": np.roll(LOG["observations"], -1, 0)}, agent)
    assert_true_to_walk(data, 10, has_last_observations=False)


def test_rows_that_do_not_follow_each_other_are_separate_episodes(agent):
    shuffled = {name: array[::-1] for name, array in LOG.items()}
    assert_true_to_walk(opened(shuffled, agent), 10)
    with pytest.raises(UserError, match="steps in order"):
        opened({name: array[[0, 3, 1, 5, 8, 6]] for name, array in LOG.items()}, TRPO("MlpLstmPolicy", Walk()))


def test_data_without_flags_is_refused_where_they_matter(agent):
    pairs = {"obs": LOG["observations"], "acts": LOG["actions"]}
    assert opened(pairs, agent).rewards is None
    with pytest.raises(UserError, match="which a recurrent policy must know"):
        TRPO("MlpLstmPolicy", Walk()).imitate(pairs)
    with pytest.raises(UserError, match="unless the array 'is_over' does"):
        opened(STEPS | {"is_over": DONES}, agent)
    with pytest.warns(UserWarning, match="no step counts as a termination|cut at the time limit") as record:
        opened(STEPS, agent)
    assert len(record) == 2


@pytest.mark.parametrize(("n_envs", "size"), [(1, 100), (1, 9), (2, 100), (2, 18), (2, 24)])
@pytest.mark.parametrize("saves_memory", [False, True])
def test_sb3s_replay_buffer_is_read_in_order_and_in_the_environments_units(agent, n_envs, size, saves_memory):
    options = {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}
    env = DummyVecEnv([Walk] * n_envs)
    model = SAC("MlpPolicy", env, buffer_size=size, **(options if saves_memory else {}), **tiny()).learn(12 * n_envs)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The data does not say why")
        data = opened(model.replay_buffer, agent)
    if saves_memory and size <= 12 * n_envs:  # nothing says why the oldest, partial episode ended
        steps_per_env = size // n_envs - 1
        assert data.truncations.reshape(n_envs, -1)[:, {8: 0, 11: 1}[steps_per_env]].all()
        terminations = (data.observations[:, 2] % 2 == 1) & (data.observations[:, 1] == 1)
        assert (terminations != data.terminations).sum() == (n_envs if steps_per_env == 8 else 0)
        assert not (data.has_outcome & (terminations != data.terminations)).any()
        data = data._replace(terminations=terminations, truncations=data.truncations & ~terminations)
        assert_true_to_walk(data, n_envs * steps_per_env, has_last_observations=False)
    else:
        assert_true_to_walk(data, min(size, 12 * n_envs), not saves_memory)


def test_sb3s_buffers_of_dicts_and_of_images_are_read(tmp_path):
    env = BitFlippingEnv(3, continuous=True)
    model = SAC("MultiInputPolicy", env, buffer_size=20, replay_buffer_class=HerReplayBuffer, **tiny()).learn(9)
    model.save_replay_buffer(tmp_path / "goals.pkl")
    data = opened(tmp_path / "goals.pkl", TRPO("MultiInputPolicy", env, **SMALL))
    for key, expected in model.replay_buffer.next_observations.items():
        np.testing.assert_array_equal(data.next_observations[key], expected[:9, 0])

    images = np.random.default_rng(0).integers(256, size=(3, 1, 5, 4), dtype=np.uint8)
    buffer = ReplayBuffer(5, spaces.Box(0, 255, (1, 5, 4), np.uint8), spaces.Discrete(3))
    for step in range(2):
        buffer.add(images[step], images[step + 1], np.array([step + 1]), 0, False, [{}])
    agent = TRPO("MlpPolicy", Anything(spaces.Box(0, 255, (5, 4, 1), np.uint8), spaces.Discrete(3)), **SMALL)
    channels_last = {"obs": images[:2].transpose(0, 2, 3, 1), "acts": [1, 2]}
    for data in (opened(buffer, agent), opened(channels_last, agent)):
        assert np.array_equal(data.observations, images[:2]) and data.actions.tolist() == [1, 2]
    with pytest.raises(UserError, match="uint8 cannot hold"):
        opened(channels_last | {"obs": channels_last["obs"] / 255}, agent)


@pytest.mark.parametrize("n_steps", [1, 2])
def test_sb3s_saved_replay_buffer_is_read_if_its_name_is_given_in_full(agent, n_steps, tmp_path):
    model = SAC("MlpPolicy", Walk(), buffer_size=20, n_steps=n_steps, **tiny())
    model.learn(10).save_replay_buffer(tmp_path / "buffer")
    assert_true_to_walk(logged_steps(tmp_path / "buffer.pkl", agent), 10)
    with pytest.raises(UserError, match=r"buffer\.pkl, give its full name"):
        opened(tmp_path / "buffer", agent)
    with pytest.raises(UserError, match="logged steps are needed"):
        logged_steps(model, agent)


def test_the_command_opens_a_pickle_only_if_a_flag_names_it(tmp_path):
    flags = {"imitate": str(tmp_path / "buffer.pkl")}
    config = tmp_path / "config.yaml"
    config.write_text(f"env: Pendulum-v1\nimitate: {flags['imitate']}\n")
    with pytest.raises(UserError, match="names the pickle"):
        new_settings(config, {})
    assert new_settings(config, flags)["imitate"] == flags["imitate"]


class TouchesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_of_episodes_is_read_but_runs_no_code(agent, tmp_path):
    path = tmp_path / "episodes.pkl"
    episodes = [{name: array[rows] for name, array in LOG.items()} for rows in EPISODES]
    path.write_bytes(pickle.dumps(episodes))
    assert_true_to_walk(opened(path, agent), 10)
    path.write_bytes(pickle.dumps(episodes)[:-30])
    with pytest.raises(UserError, match="is damaged"):
        opened(path, agent)
    path.write_bytes(pickle.dumps([*episodes, TouchesFile(tmp_path / "touched")]))
    with pytest.raises(UserError, match=r"holds more than data.*pickle\.load"):
        opened(path, agent)
    assert not (tmp_path / "touched").exists()


def test_a_pickle_inside_an_npz_is_not_opened_and_the_advice_works(agent, tmp_path):
    np.savez(tmp_path / "rows.npz", **LOG | {"observations": LOG["observations"].astype(object)})
    with np.load(tmp_path / "rows.npz") as open_file:
        for source in (tmp_path / "rows.npz", open_file):
            with pytest.raises(UserError, match=r"'observations' is a pickle.*allow_pickle=True"):
                opened(source, agent)
    assert_true_to_walk(opened(dict(np.load(tmp_path / "rows.npz", allow_pickle=True)), agent), 10)


def test_a_table_is_refused_with_a_remedy(agent, tmp_path):
    (tmp_path / "log.csv").write_text("obs,act\n0,11\n")
    with pytest.raises(UserError, match=r"does not read \.csv files.*np\.savez"):
        opened(tmp_path / "log.csv", agent)


def test_the_imitation_packages_transitions_trajectories_and_npz_are_read(agent, tmp_path):
    infos = np.array([{"TimeLimit.truncated": flag} for flag in LOG["truncations"]])
    steps = {"acts": LOG["actions"], "rews": LOG["rewards"], "infos": infos}
    transitions = SimpleNamespace(obs=LOG["observations"], next_obs=LOG["next_observations"], dones=DONES, **steps)
    assert_true_to_walk(opened(transitions, agent), 10)

    trajectories = [
        SimpleNamespace(obs=episode_obs, terminal=True, **{name: array[rows] for name, array in steps.items()})
        for episode_obs, rows in zip(EPISODE_OBSERVATIONS, EPISODES, strict=True)
    ]
    assert_true_to_walk(opened(trajectories, agent), 10)

    np.savez_compressed(
        tmp_path / "rollouts", obs=np.vstack(EPISODE_OBSERVATIONS), terminal=[True] * 4, indices=[3, 5, 8], **steps
    )
    with pytest.warns(UserWarning, match="not used: infos"), pytest.warns(UserWarning, match="does not say why"):
        assert_true_to_walk(opened(tmp_path / "rollouts.npz", agent), 10)

    trajectories[2].rews[1] = np.nan
    with pytest.raises(UserError, match="In episode 2: Row 1 of the array 'rews' holds nan"):
        opened(trajectories, agent)


def test_minaris_last_observations_and_costs_are_read_by_id_or_by_path(agent, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes = [
        EpisodeBuffer(
            observations=obs,
            infos={"cost": np.append(0, 2 * LOG["rewards"][rows])},  # the first is the reset's
            **{name: LOG[name][rows] for name in ("actions", "rewards", *FLAGS)},
        )
        for obs, rows in zip(EPISODE_OBSERVATIONS, EPISODES, strict=True)
    ]
    walk_spaces = {"observation_space": Walk.observation_space, "action_space": Walk.action_space}
    dataset = minari.create_dataset_from_buffers("walk-v0", episodes, **walk_spaces)
    for source in ("walk-v0", list(dataset), tmp_path / "walk-v0", tmp_path / "walk-v0/data/main_data.hdf5"):
        data = opened(source, agent)
        assert_true_to_walk(data, 10)
        np.testing.assert_array_equal(data.costs, 2 * data.rewards)


def test_our_own_saved_replay_buffer_is_read(agent, tmp_path):
    env = make_vec_env(Walk, 2, workers=1)
    settings = {"gradient": "pathwise", "n_steps": 4, "stagger": False, "cost_limit": 1000}
    TRPO("MlpPolicy", env, **settings, **SMALL).learn(24).save_replay_buffer(tmp_path / "buffer.pkl")
    data = opened(tmp_path / "buffer.pkl", agent)
    assert_true_to_walk(data, 24)
    assert (data.terminations | data.truncations).sum() == 10
    np.testing.assert_allclose(data.costs, 2 * data.rewards)
    with pytest.raises(UserError, match="actions are not of the space"):
        opened(tmp_path / "buffer.pkl", TRPO("MlpPolicy", "CartPole-v1"))


def test_nested_values_may_be_lists_of_rows():
    observations = [{"market": (0, 0.5)}, {"market": (2, 0.25)}]
    actions = ({"supplier": 1, "quantity": [5]}, {"supplier": 3, "quantity": [4]})
    data = opened({"obs": observations, "acts": actions}, TRPO("MlpPolicy", Order(), **SMALL))
    assert np.array_equal(data.observations["market"], [[0, 2], [0.5, 0.25]])
    assert data.actions["supplier"].tolist() == [1, 3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": LOG["actions"] - 20}, "'actions' holds -9, which is far outside"),
        ({"actions": [[11], [12, 13]]}, "'actions' differ in shape"),
        ({"rewards": LOG["rewards"][:9]}, r"'rewards' has the shape \(9,\)"),
        ({"rewards": LOG["rewards"] * 1e300}, "'rewards' .* not a finite number"),
        ({"rewards": ["1"] * 10}, "'rewards' holds .*, not numbers"),
        ({"truncations": np.full(10, 0.99)}, "'truncations' holds 0.99, which is neither 0 nor 1"),
        ({"next_observations": LOG["observations"] * np.nan}, "Row 0 of the array 'next_observations' holds nan"),
        ({"observations": np.zeros((11, 3)), "next_observations": None}, "11 rows, but there are 10 actions"),
        ({"observations": None}, "no array 'observations', but actions"),
    ],
)
def test_bad_arrays_are_refused_by_name(agent, change, message):
    with pytest.raises(UserError, match=message):
        opened(LOG | change, agent)


def test_actions_are_not_changed_without_a_message(agent):
    with pytest.warns(UserWarning, match="'actions' lie outside .* clipped"):
        assert opened(LOG | {"actions": LOG["actions"] + 11}, agent).actions.max() == 30
    log = {"obs": np.zeros((2, 2))}
    chooser = TRPO("MlpPolicy", Anything(VECTOR, spaces.Discrete(3)), **SMALL)
    for actions, message in (([0, 1.5], "1.5, which is not a whole number"), ([0, 3], "3, which is outside")):
        with pytest.raises(UserError, match=f"Row 1 of the array 'acts' holds {message}"):
            opened(log | {"acts": actions}, chooser)
    counter = TRPO("MlpPolicy", Anything(VECTOR, spaces.Box(0, 5, (1,), int)), **SMALL)
    with pytest.warns(UserWarning, match="are rounded"):
        assert opened(log | {"acts": [0.2, 1.7]}, counter).actions.tolist() == [[0], [2]]


@pytest.mark.parametrize("name", [r"C:\runs\clone", "C:/runs/clone", r"D:\logs\walk.npz", "runs/12:30", "clone"])
def test_a_missing_path_is_not_taken_for_a_module(agent, name):
    with pytest.raises(UserError, match="There is no file or folder"):
        agent.imitate(name)


class HighestCard:
    def predict(self, observation, action_masks):
        return 5 + np.flatnonzero(action_masks).max(), None


HANDS = np.array([hand for hand in np.ndindex(2, 2, 2, 2) if sum(hand) == 2], bool)
HIGHEST = 8 - HANDS[:, ::-1].argmax(1)


def played(agent):
    return agent.predict(np.zeros((6, 1)), deterministic=True, action_masks=HANDS)[0].tolist()


def card_player(**settings):
    return TRPO("MlpPolicy", make_vec_env(lambda: Cards(vector=True), 4, 0, workers=1), **SMALL, **settings)


def test_a_teacher_gets_the_masks():
    clone = card_player().imitate(HighestCard(), 300)
    assert played(clone) == HIGHEST.tolist()
    assert played(card_player(gradient="score").imitate(clone, 300)) == HIGHEST.tolist()
    with pytest.warns(UserWarning, match="masks forbid"):
        assert played(card_player().imitate(SimpleNamespace(predict=lambda _: (5, None)), 40))[-1] == 5


def test_logged_masks_are_cloned_under_and_must_allow_their_actions(agent):
    log = {"obs": np.zeros(120), "acts": np.tile(HIGHEST, 20), "action_masks": np.tile(HANDS, (20, 1))}
    assert played(card_player().imitate(log)) == HIGHEST.tolist()
    with pytest.raises(UserError, match="of the array 'action_masks' forbids the action"):
        card_player().imitate(log | {"action_masks": ~log["action_masks"]})
    with pytest.warns(UserWarning, match="not used: action_masks"):
        assert opened(LOG | {"action_masks": np.ones((10, 2))}, agent).action_masks is None


def test_a_zip_of_maskable_ppo_teaches_under_masks(tmp_path):
    env = Anything(VECTOR, spaces.MultiBinary(2), [True, False, False, True])
    MaskablePPO("MlpPolicy", env, **tiny()).save(tmp_path / "maskable")
    clone = TRPO("MlpPolicy", env, **SMALL).imitate(tmp_path / "maskable", 40)  # an illegal label would warn
    assert clone.predict(np.zeros(2), action_masks=env.action_masks())[0].tolist() == [0, 1]
    with pytest.raises(UserError, match=r"MaskablePPO's.*imitate\(path\)"):
        TRPO.load(tmp_path / "maskable")


def test_set_parameters_takes_the_weights_of_maskable_ppo(tmp_path):
    model = MaskablePPO("MlpPolicy", "CartPole-v1", seed=0)
    model.save(tmp_path / "maskable")
    agent = TRPO("MlpPolicy", "CartPole-v1", gradient="score", seed=1)
    agent.set_parameters(tmp_path / "maskable")
    assert torch.equal(agent.policy.action_net.weight, model.policy.action_net.weight)


def test_a_zip_of_recurrent_ppo_teaches_as_the_refusal_to_export_it_advises(tmp_path):
    model = RecurrentPPO("MlpLstmPolicy", Point(), policy_kwargs={"net_arch": [2], "lstm_hidden_size": 2}, seed=0)
    model.save(tmp_path / "lstm")
    with pytest.raises(UserError, match=r'RecurrentPPO.*TRPO\("MlpLstmPolicy", env\).imitate\(path\)'):
        load_for_inference(TRPO, tmp_path / "lstm.zip")
    agent = TRPO("MlpLstmPolicy", Point(), memory=2, **SMALL).imitate(tmp_path / "lstm.zip", 20)
    ask = teacher(opened(tmp_path / "lstm.zip", agent))
    state = expected_state = None
    for obs in np.float32([[1, 2], [3, -4], [1, 2]]):
        action, state = ask(obs, state, False, None)
        expected, expected_state = model.predict(obs, expected_state, deterministic=True)
        np.testing.assert_array_equal(action, expected)


def test_a_trained_sac_teaches_from_its_zip_unless_it_needs_a_vec_normalize(agent, tmp_path):
    SAC("MlpPolicy", Walk(), buffer_size=9, **tiny()).learn(5).save(tmp_path / "raw")
    with pytest.warns(UserWarning, match="gets raw observations"):
        assert hasattr(opened(tmp_path / "raw.zip", agent), "predict")
    env = VecNormalize(DummyVecEnv([Walk]))
    SAC("MlpPolicy", env, buffer_size=9, **tiny()).learn(5).save(tmp_path / "normalised")
    with pytest.raises(UserError, match="with that VecNormalize as its env"):
        opened(tmp_path / "normalised.zip", agent)
    model = SAC.load(tmp_path / "normalised", env)
    obs = np.float32([20, 1, 0])
    assert teacher(model)(obs, None, True, None)[0] == model.predict(env.normalize_obs(obs), deterministic=True)[0]
