import shutil
from collections import Counter
from contextlib import closing

import pytest
from torch.utils.tensorboard import SummaryWriter

from curvrl.common.events import EventWriter
from curvrl.errors import UserError
from curvrl.runs.compare import comparison
from curvrl.runs.compare.curves import EPISODE_TAG, RETURN_TAG
from curvrl.runs.run.config_file import write_settings

UNNAMED = "unnamed environment"


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Return a function that compares runs without plotting, giving the rows by (env, method) and the notes."""
    monkeypatch.chdir(tmp_path)
    for name in ("plot_curves", "write_means"):
        monkeypatch.setattr(comparison, name, lambda *_: None)

    def run(*folders, **flags):
        rows, _, notes = comparison.compare(comparison.Comparison(folders=folders or ["logs"], out="out", **flags))
        return {(row.environment, row.method): row for row in rows}, "\n".join(notes)

    return run


def write(folder, value=1.0, steps=(10, 20, 30), **config):
    with closing(EventWriter(folder)) as events:
        for step in steps:
            events.add(step, {RETURN_TAG: value})
    if config:
        write_settings(folder / "config.yaml", {"algo": "trpo", "provider": "cg", "seed": 0, **config})


def write_cleanrl(folder, episodes, **settings):
    with SummaryWriter(folder) as events:
        events.add_text(
            "hyperparameters", "|param|value|\n|-|-|\n" + "\n".join(f"|{k}|{v}|" for k, v in settings.items())
        )
        for step, value in episodes:
            events.add_scalar(EPISODE_TAG, value, step)


def seeds(rows):
    return {method: row.seeds for (env, method), row in rows.items() if not env.startswith("all")}


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("batch_64/PPO_1 batch_128/PPO_1 batch_256/PPO_1", ["batch_64 PPO", "batch_128 PPO", "batch_256 PPO"]),
        ("ppo_batch_64 ppo_batch_256", ["ppo_batch_64", "ppo_batch_256"]),
        ("PPO_64 PPO_256", ["PPO_64", "PPO_256"]),
        ("layers/1/PPO_1 layers/2/PPO_1", ["layers 1 PPO", "layers 2 PPO"]),
        ("PPO_1 PPO_2 PPO_5 A2C_3", ["PPO", "PPO", "PPO", "A2C"]),
        ("mine/0 mine/1 b_seed_42 b_seed_7 c/seed3/PPO_1 c/seed4/PPO_1", ["mine", "mine", "b", "b", "c PPO", "c PPO"]),
    ],
)
def test_a_number_is_pooled_only_where_it_is_a_seed_or_a_count(compare, tmp_path, folders, expected):
    for name in folders.split():
        write(tmp_path / "logs" / name)
    rows, notes = compare()
    assert seeds(rows) == Counter(expected)
    assert "--group" in notes


def test_groups_named_by_flag_are_used_and_shown(curvrl, compare, tmp_path):
    for name in ("ppo_42", "ppo_123", "other", "size_1", "size_2"):
        write(tmp_path / "logs" / name)
    output = curvrl("compare logs --out out --env A-v0 --group p=logs/ppo_* p=logs/other --group one=logs/size_1")
    shown = {words[-1]: words[:2] for words in map(str.split, output.splitlines()) if words[2:3] == ["30"]}
    assert shown["logs/ppo_42"] == shown["logs/other"] == ["A-v0", "p"] and shown["logs/size_1"] == ["A-v0", "one"]
    assert "logs/size_2" in (tmp_path / "out/table.md").read_text()
    for groups, message in ((["a=logs/none"], "matches none"), (["a=logs", "b=logs/other"], "both a and b")):
        with pytest.raises(UserError, match=message):
            compare(group=groups)


def test_restarted_logs_are_separate_runs_and_a_resumed_log_is_one(compare, tmp_path):
    for value in (1, 2, 6):
        write(tmp_path / "logs/three", value, steps=(0, 10, 20, 30))
    write(tmp_path / "logs/resumed", 1, steps=(0, 10, 20))
    write(tmp_path / "logs/resumed", 5, steps=(20, 30))
    rows, notes = compare(at=20)
    assert seeds(rows) == {"three": 3, "resumed": 1}
    assert (rows[UNNAMED, "three"].final_return, rows[UNNAMED, "resumed"].final_return) == (3, 5)
    assert "read as 3 runs" in notes and "goes back" in notes


def test_cleanrl_runs_are_seeds_whose_episodes_are_averaged(compare, tmp_path):
    episodes = [(step, value) for step in range(1, 50) for value in (10, 20, 90)]
    for seed in range(4):
        write_cleanrl(tmp_path / f"logs/Hopper-v5__ppo__{seed}__17000000{seed}", episodes, seed=seed)
    for tag in (RETURN_TAG, EPISODE_TAG):
        ((key, row),) = compare(tag=tag)[0].items()
        assert (key, row.seeds, row.final_return) == (("Hopper-v5", "ppo"), 4, 40)


def test_cleanrl_runs_are_told_apart_by_their_settings_and_scored_as_sb3_scores(compare, tmp_path):
    for time, rate in enumerate((0.1, 0.3)):
        episodes = [(step, step) for step in range(1, 201)]
        write_cleanrl(tmp_path / f"logs/ALE/Pong-v5__dqn__1__{time}", episodes, env_id="ALE/Pong-v5", rate=rate)
    rows, notes = compare()
    assert {key: row.final_return for key, row in rows.items()} == {
        ("ALE/Pong-v5", f"dqn rate={rate}"): sum(range(101, 201)) / 100 for rate in (0.1, 0.3)
    }
    assert "last 100 episodes" in notes


def test_runs_without_an_environment_join_ours_only_when_told_to(compare, tmp_path):
    for seed in range(4):
        write(tmp_path / f"runs/{seed}", 10 + seed, env="CartPole-v1", seed=seed)
        write(tmp_path / f"tb/PPO_{seed + 1}", seed)
    rows, notes = compare("runs", "tb")
    assert rows[UNNAMED, "tb PPO"].verdict == "not ranked" and "--env" in notes
    for flags in ({}, {"env": ["CartPole-v1"]}):
        ours = compare("runs", "tb", baseline="PPO", **flags)[0]["CartPole-v1", "trpo cg"]
        assert (ours.baseline, ours.verdict) == ("tb PPO", "better")
    write(tmp_path / "runs/other", env="Acrobot-v1")
    with pytest.raises(UserError, match="--env"):
        compare("runs", "tb", baseline="PPO")
    assert "It has no tb PPO" in compare("runs", "tb", baseline="PPO", env=["CartPole-v1"])[1]


def test_games_without_ids_are_not_ranked_together(compare, tmp_path):
    games = ("pong", "breakout", "qbert")
    for score, game in enumerate(games):
        for run in range(1, 5):
            write(tmp_path / f"study-v2/{game}/PPO_{run}", score)
    assert {(row.verdict, row.baseline, row.threshold) for row in compare("study-v2")[0].values()} == {
        ("not ranked", None, None)
    }
    rows, _ = compare("study-v2", env=[f"{game}=study-v2/{game}" for game in games], group=["PPO=study-v2"])
    assert [rows[game, "PPO"].final_return for game in games] == [0, 1, 2]


def test_an_id_in_a_path_is_read_whole(compare, tmp_path):
    write(tmp_path / "logs/ours", env="InvertedPendulum-v1")
    for name in ("Pendulum-v1/PPO_1", "MiniGrid-Empty-5x5-v0/PPO_1", "MiniGrid-DoorKey-5x5-v0/PPO_1", "SAC-Ant-v5_1"):
        write(tmp_path / "logs" / name)
    assert set(compare()[0]) == {
        *((env, "PPO") for env in ("Pendulum-v1", "MiniGrid-Empty-5x5-v0", "MiniGrid-DoorKey-5x5-v0")),
        ("InvertedPendulum-v1", "trpo cg"),
        ("Ant-v5", "SAC"),
    }


def test_a_setting_missing_from_older_runs_separates_methods_only_when_enabled(compare, tmp_path):
    write(tmp_path / "logs/old", env="A-v0")
    write(tmp_path / "logs/new", env="A-v0", seed=1, wrappers=[], init_from=None)
    write(tmp_path / "logs/wrapped", env="A-v0", wrappers=[{"m:W": {"k": 1}}], init_from=None)
    write(tmp_path / "logs/eased", env="A-v0", env_options={"wind": False})
    assert sorted(seeds(compare()[0]).values()) == [1, 1, 1, 1]
    shutil.rmtree(tmp_path / "logs/wrapped")
    assert seeds(compare()[0]) == {"trpo cg": 2, "trpo cg wind=False": 1}


def test_nothing_is_left_out_or_counted_twice_without_a_note(compare, tmp_path):
    write(tmp_path / "logs/PPO_1")
    shutil.copytree(tmp_path / "logs/PPO_1", tmp_path / "logs/PPO_2")
    write(tmp_path / "logs/diverged", float("nan"))
    write(tmp_path / "elsewhere/run")
    (tmp_path / "logs/linked").symlink_to(tmp_path / "elsewhere")
    write(tmp_path / "logs/broken", env="A-v0")
    (tmp_path / "logs/broken/config.yaml").write_text("env: [")
    rows, notes = compare()
    assert seeds(rows)["PPO"] == seeds(rows)["broken"] == 1 and len(rows) == 3
    assert all(words in notes for words in ("is a copy of", "not finite", "named after its folder"))


def write_rsl(folder, envs, iterations, before=0, collecting="Perf/collection_time"):
    """A learner that scores a point for each 24,576 steps, logged as rsl_rl does."""
    with closing(EventWriter(folder)) as events:
        for done, iteration in enumerate(iterations, 1):
            seconds = 0.7 + 0.013 * iteration
            timings = {"Perf/total_fps": int(24 * envs / (seconds + 0.2)), "Perf/learning_time": 0.2}
            values = timings | {collecting: seconds, "Train/mean_reward": before + done * envs / 1024}
            for tag, value in values.items():
                events.add(iteration, {tag: value})
            events.add(int(done * seconds), {"Train/mean_reward/time": -1})


@pytest.mark.parametrize("tag", [RETURN_TAG, "Train/mean_reward"])
def test_rsl_rls_iterations_become_environment_steps(compare, tmp_path, tag):
    write_rsl(tmp_path / "logs/few", 1024, range(100), collecting="Perf/collection time")
    write_rsl(tmp_path / "logs/many", 4096, range(100))
    write_rsl(tmp_path / "logs/resumed", 1024, range(20))
    write_rsl(tmp_path / "logs/resumed", 2048, range(20, 70), before=20)
    rows, notes = compare(tag=tag, env=["Ant-v5"])
    assert [row.final_return for row in rows.values()] == pytest.approx([100] * 3)
    assert "at step 2,457,600" in notes and "98,304 steps" in notes


def test_logs_that_do_not_tell_their_environment_steps_are_refused(compare, tmp_path):
    write_rsl(tmp_path / "logs/run", 1024, range(5), collecting="other")
    with pytest.raises(UserError, match="lacks the timings"):
        compare()
    for tag in ("Train/mean_reward/time", "rewards/iter", "Reward / Total reward (mean)"):
        with pytest.raises(UserError, match="steps"):
            compare(tag=tag)
