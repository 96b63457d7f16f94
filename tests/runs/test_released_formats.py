"""Files that released versions wrote. Never remake them: a new format gets a folder of its own."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_providers  # noqa: F401  (a file may name the classes of an imported module)
from fixtures.freeze import ENVS, SWEEP, answers, observations, played
from fixtures.freeze_models import MODELS, model_answers
from launch import read_checkpoint
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.vec_env import VecNormalize
from toy_envs import Cards, Echo, Point

from curvrl.agents import NPG, TRPO
from curvrl.common.events import read_scalars
from curvrl.common.settings import flat_settings
from curvrl.envs import make_vec_env
from curvrl.runs.policy import load_policy
from curvrl.runs.run.config_file import read_settings
from curvrl.runs.sweep.grid import plan

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
FORMAT_1 = FIXTURES / "format1"
FORMATS = sorted(path.parent.name for path in FIXTURES.glob("*/answers.json"))
STORED = {
    f"{folder}/{name}": stored
    for folder in FORMATS
    for name, stored in json.loads((FIXTURES / folder / "answers.json").read_bytes()).items()
}
MORE = json.loads((FIXTURES / "format2" / "more-answers.json").read_bytes())
PLAYED = {
    f"{path.parent.name}/{name}": stored
    for path in sorted(FIXTURES.glob("*/played.json"))
    for name, stored in json.loads(path.read_bytes()).items()
}
OBSERVATIONS = np.array([[1, 0, 0.5], [0, -1, -3], [-0.6, 0.8, 7]], np.float32)
ACTIONS_WHEN_SAVED = {
    "model.zip": [0.00980534, -0.01571846, 0.27852648],
    "run/latest.ckpt": [0.04146022, -0.00946023, 0.16668126],
    "run/best.ckpt": [0.04175428, -0.00838237, 0.16539884],
}


def assert_has_all(settings, wanted):
    settings = flat_settings(settings)
    wanted = flat_settings(wanted)
    assert {name: settings[name] for name in wanted} == wanted


@pytest.mark.parametrize("name", ACTIONS_WHEN_SAVED)
def test_the_smallest_files_act_as_when_saved(name):
    for read in (TRPO.load, load_policy):
        actions, _ = read(FORMAT_1 / name).predict(OBSERVATIONS, deterministic=True)
        assert actions.ravel() == pytest.approx(ACTIONS_WHEN_SAVED[name], abs=1e-6)


@pytest.mark.parametrize("name", STORED)
def test_a_file_gives_its_stored_actions_values_and_probabilities(name):
    agent = TRPO.load(FIXTURES / name)
    for part, values in answers(agent, agent.policy, lambda raw: raw).items():
        # Format 2 took a pathwise policy's actions to lie between -1 and 1. Its noise is checked below.
        if (name, part) != ("format2/pathwise/latest.ckpt", "log_probs"):
            np.testing.assert_allclose(values, STORED[name][part], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", sorted(MORE.keys() - {"policy.pth"}))
@torch.no_grad()
def test_masks_noise_q_and_the_replay_are_as_stored(name):
    agent = TRPO.load(FIXTURES / "format2" / name)
    stored = MORE[name]
    raw = observations(agent.observation_space)
    policy = agent.policy
    buffer = agent.trainer.buffer
    seen = torch.tensor(raw)
    if "masks" in name:
        masks = np.tile([True, False, True, False, False, True, True, False], (3, 1))
        found = {"masked_actions": agent.predict(raw, deterministic=True, action_masks=masks)[0]}
        found["values"] = policy.predict_values(seen).ravel()
    else:
        chances = policy.get_distribution(seen)
        features = policy.extract_features(seen)
        found = {"actions": agent.predict(raw, deterministic=True)[0], "stds": chances.distribution.scale}
        found["q"] = policy.value_units(torch.stack([q(features, chances.mode())["q"] for q in policy.critic.active]))
        found["replayed"] = len(buffer) and np.count_nonzero(buffer.read("gaps", np.arange(buffer.first, buffer.total)))
    for part, values in stored.items():
        np.testing.assert_allclose(found[part], values, rtol=1e-4, atol=1e-5, err_msg=part)


@pytest.mark.filterwarnings("ignore:A zip holds no replay")
@pytest.mark.parametrize("ending", ["", ".zip"])
@pytest.mark.parametrize("name", PLAYED)
def test_a_memory_masks_goals_and_a_limit_play_as_stored(name, ending):
    found = played(TRPO.load(FIXTURES / f"{name}{ending}"), ENVS[Path(name).name]())
    assert found.keys() == PLAYED[name].keys() - ({"q", "replay"} if ending else set())
    for part, values in found.items():
        np.testing.assert_allclose(values, PLAYED[name][part], rtol=1e-4, atol=1e-5, err_msg=part)


@pytest.mark.filterwarnings("ignore:.*(limit|not learned)")
@pytest.mark.parametrize("name", PLAYED)
def test_those_runs_go_on(curvrl, tmp_path, name):
    run = shutil.copytree(FIXTURES / name, tmp_path / "run")
    before = TRPO.load(run)
    curvrl(f"train --resume run --steps {before.num_timesteps + 64}")
    after = TRPO.load(run)
    assert (after.trainer.updates, after.recipe) == (PLAYED[name]["updates"] + 1, before.recipe)
    assert len(after.trainer.buffer) >= len(before.trainer.buffer)


@pytest.mark.filterwarnings("ignore:A zip holds no replay")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("*/models")), ids=lambda path: path.parent.name)
def test_models_with_other_networks_give_their_answers_and_go_on(folder, name):
    stored = json.loads((folder / "answers.json").read_bytes())[name]
    make_env, _ = MODELS[name]
    agent = TRPO.load(folder / f"{name}.zip", make_env())
    for part, values in model_answers(agent.policy).items():
        np.testing.assert_allclose(values, stored[part], rtol=1e-4, atol=1e-5, err_msg=part)

    agent.learn(768, reset_num_timesteps=False)
    new_values = model_answers(agent.policy)["values"]
    assert np.isfinite(new_values).all() and new_values != pytest.approx(stored["values"], abs=1e-4)


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("*/models")), ids=lambda path: path.parent.name)
def test_a_policy_that_sb3_saved_gives_its_answers(folder):
    stored = json.loads((folder / "answers.json").read_bytes())["on-policy"]
    for part, values in model_answers(ActorCriticPolicy.load(folder / "on-policy.pth")).items():
        np.testing.assert_allclose(values, stored[part], rtol=1e-4, atol=1e-5, err_msg=part)


def test_a_search_with_the_off_policy_learner_goes_on(curvrl, tmp_path):
    shutil.copytree(FIXTURES / "format3" / "tuning", tmp_path / "tuning")
    flags = "--n-envs 2 --steps 128 --n-steps 32 --actor-layers 4 --critic-layers 4 --eval-episodes 1"
    curvrl(f"tune --env CartPole-v1 {flags} --finalists 1 --final-seeds 1 --out tuning --trials 3")
    configs = [read_settings(path) for path in tmp_path.glob("tuning/trials/*/config.yaml")]
    assert [config["gradient"] for config in configs] == ["pathwise"] * 3


def test_a_run_finds_its_own_file_after_a_move(curvrl, tmp_path):
    shutil.copytree(FIXTURES / "format3" / "project", tmp_path, dirs_exist_ok=True)
    assert "type it: --env ./swing.py:Swing" in curvrl("train --resume run --steps 320", status=2)
    curvrl("train --resume run --steps 320 --env ./swing.py:Swing")
    assert read_checkpoint(tmp_path / "run/latest.ckpt")["steps"] == 320


def test_the_rewards_of_single_steps_come_back_from_a_replay_of_sums():
    buffer = TRPO.load(FIXTURES / "format2" / "falling").trainer.buffer
    rows = np.arange(buffer.first, buffer.total)
    rows = rows[buffer.after(rows) > rows]
    ages = buffer.read("observations", rows).reshape(len(rows), -1)[:, -1]
    later = buffer.read("observations", buffer.after(rows)).reshape(len(rows), -1)[:, -1]
    has_ended = buffer.read("terminated", rows)
    np.testing.assert_allclose(buffer.read("rewards", rows), 1, atol=1e-4)
    assert has_ended.tolist() == (ages == 3).tolist() and (later == ages + 1)[~has_ended].all()


def test_a_file_of_policy_save_gives_its_answers():
    policy = MultiInputActorCriticPolicy.load(FIXTURES / "format2" / "policy.pth")
    for part, values in answers(policy, policy, lambda raw: raw).items():
        np.testing.assert_allclose(values, MORE["policy.pth"][part], rtol=1e-4, atol=1e-5)


def test_a_run_folder_resumes_with_its_provider_and_its_curve(curvrl, tmp_path):
    run = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    curvrl("train --resume run")
    assert [step for step, _, _ in read_scalars(run, "train/std")] == [256, 512, 768, 1024, 1280]
    checkpoint = read_checkpoint(run / "latest.ckpt")
    assert checkpoint["config"]["provider_options"]["beta1"] == 0.3
    assert checkpoint["agent"]["provider"]["state"]["step"] == 5


@pytest.mark.parametrize("name", ["robot", "dict", "sde"])
@pytest.mark.parametrize("folder", FORMATS)
def test_a_run_goes_on_with_all_its_state_and_settings(curvrl, tmp_path, folder, name):
    run = shutil.copytree(FIXTURES / folder / name, tmp_path / "run")
    before = read_checkpoint(run / "latest.ckpt")
    curvrl("train --resume run --steps 320")
    after = read_checkpoint(run / "latest.ckpt")
    kept = json.loads(json.dumps(before["config"])) | {"steps": 320}
    if folder == "format3":  # where None meant 10
        kept["n_critic_updates"] = 10
    assert_has_all(after["config"], kept)
    assert [step for step, _, _ in read_scalars(run, "train/value_loss")] == [64, 128, 192, 256, 320]
    old = before["agent"]
    new = after["agent"]
    adam_steps = [
        max(moments["step"] for moments in state["critic_optimizer"]["state"].values()) for state in (old, new)
    ]
    epochs = after["config"]["n_critic_updates"] or 3
    assert (new["updates"], *adam_steps) == (5, 4 * epochs, 5 * epochs)
    if name == "sde":
        assert new["provider"]["state"] == {"calls": 5}
    else:
        assert TRPO.load(run).trainer.learner.scale.sums.count == pytest.approx(320)
        assert new["policy"]["features_extractor.normaliser.count"] >= 320


@pytest.mark.parametrize(("name", "steps"), [("pathwise", 640), ("falling", 1280)])
def test_a_pathwise_run_goes_on_with_its_replay_and_its_critic(curvrl, tmp_path, name, steps):
    run = shutil.copytree(FIXTURES / "format2" / name, tmp_path / "run")
    stored = read_checkpoint(run / "latest.ckpt")["agent"]["critic"]
    curvrl(f"train --resume run --steps {steps + 64}")
    after = TRPO.load(run)
    assert after.trainer.buffer.total > stored["replayed"] and len(after.trainer.buffer) >= min(
        stored["replayed"], 1000
    )
    assert after.state_dict()["critic_optimizer"]["state"][0]["step"] > stored["optimizer"]["state"][0]["step"]


def test_a_run_with_masks_and_a_search_go_on(curvrl, tmp_path):
    for name in ("masks", "tuning"):
        shutil.copytree(FIXTURES / "format2" / name, tmp_path / name)
    curvrl("train --resume masks --steps 320")
    assert TRPO.load(tmp_path / "masks").trainer.updates == 5
    best = read_settings(tmp_path / "tuning/best.yaml")
    flags = "--n-envs 2 --steps 128 --n-steps 32 --actor-layers 4 --critic-layers 4 --eval-episodes 1"
    times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("tuning/**/latest.ckpt")}
    tune = f"tune --env CartPole-v1 {flags} --finalists 1 --final-seeds 1 --out tuning"
    curvrl(f"{tune} --trials 2")
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("tuning/**/latest.ckpt")} == times
    assert read_settings(tmp_path / "tuning/best.yaml") == best | {"gradient": "score"}
    curvrl(f"{tune} --trials 3")
    assert {read_settings(path)["gradient"] for path in tmp_path.glob("tuning/**/config.yaml")} == {"score"}
    curvrl(f"{tune} --trials 3 --gradient score")
    assert "another gradient" in curvrl(f"{tune} --trials 3 --gradient pathwise", status=2)


@pytest.mark.filterwarnings("ignore:A zip holds no replay")
@pytest.mark.parametrize(
    ("name", "env"), [("pathwise.zip", Point(0, 10)), ("masks.zip", Cards(2, True)), ("function.zip", Point())]
)
def test_the_other_saved_models_go_on(name, env):
    agent = TRPO.load(FIXTURES / "format2" / name, env)
    before = agent.trainer.updates
    assert agent.learn(32, reset_num_timesteps=False).trainer.updates == before + 1 > 1


@pytest.mark.parametrize("folder", FORMATS)
def test_a_sweep_goes_on(curvrl, tmp_path, folder):
    shutil.copytree(FIXTURES / folder / "sweep", tmp_path / "sweep")
    assert "2 skipped" in curvrl(f"{SWEEP} --out sweep")
    assert "trpo cg" in curvrl("compare sweep --out comparison")
    curvrl(f"train --resume {next(tmp_path.glob('sweep/*/*/seed1'))} --steps 320")
    assert sorted(read_checkpoint(path)["steps"] for path in tmp_path.glob("sweep/*/*/*/latest.ckpt")) == [256, 320]


@pytest.mark.parametrize("folder", ["format1", "format2"])
def test_more_runs_of_a_sweep_take_the_gradient_that_was_the_default_then(curvrl, tmp_path, folder):
    shutil.copytree(FIXTURES / folder / "sweep", tmp_path / "sweep")
    assert "2 skipped" in curvrl(f"{SWEEP} --gradient score --out sweep")
    assert "another gradient" in curvrl(f"{SWEEP} --gradient pathwise --out sweep", status=2)
    fixed = read_settings(next(tmp_path.glob("sweep/*/*/settings.json")))
    jobs = plan(fixed | {"env": "CartPole-v1"}, {"seed": [1, 2], "target_kl": [0.02, 0.03]}, tmp_path / "sweep")
    assert [job.settings["gradient"] for job in jobs] == ["score"] * 4


def test_a_run_folders_config_means_what_it_meant(curvrl, tmp_path):
    old = read_settings(FORMAT_1 / "run" / "config.yaml")
    curvrl(f"train --config {FORMAT_1 / 'run' / 'config.yaml'} --out again")
    new = read_settings(tmp_path / "again/config.yaml")
    absent = {
        "final_gamma": None,
        "final_std_ratio": None,
        "bound_coef": 0,
        "reused_rollouts": 0,
        "scale_actions": False,
    }
    assert_has_all(new, old | absent)
    assert new["normalize_observations"] and "final_gamma" not in old


def test_a_new_run_from_old_weights_refuses_what_their_gradient_lacks(curvrl):
    refused = curvrl(f"train --env Pendulum-v1 --init-from {FIXTURES}/format2/pathwise --bound-coef 3", status=2)
    assert "has no bound_coef" in refused and "--imitate" in refused


def test_a_saved_model_goes_on_with_its_provider():
    provider = TRPO.load(FORMAT_1 / "model.zip", gym.make("Pendulum-v1")).learn(64, reset_num_timesteps=False).provider
    assert (provider.form, provider.beta1, provider.state_dict()["step"]) == ("amsgrad", 0.3, 3)


@pytest.mark.parametrize("folder", FORMATS)
def test_saved_models_go_on_with_their_settings(folder):
    agent = TRPO.load(FIXTURES / folder / "schedules.zip", VecNormalize(make_vec_env("Pendulum-v1", 2, workers=1)))
    recipe = agent.learn(64, reset_num_timesteps=False).recipe
    assert (recipe.gamma, recipe.final_gamma, recipe.final_std_ratio, recipe.reused_rollouts) == (0.9, 0.99, 0.5, 2)
    assert (agent.num_timesteps, agent.provider.state_dict()["step"], agent.trainer.policy.normaliser) == (192, 3, None)
    agent = NPG.load(FIXTURES / folder / "dict.zip", Echo("box", "dict")).learn(32, reset_num_timesteps=False)
    assert (agent.num_timesteps, agent.provider.damping, agent.anneal) == (160, 0.4, folder != "format1")
