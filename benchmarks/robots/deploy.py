"""An exported Hopper in a process without curvrl, and fine-tuning basketball for a hoop that is further away."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Literal, get_args

from benchmarks.common.bench import BULLET_ROBOTS, SEEDS, Bench, can_run
from benchmarks.common.command import run_curvrl
from benchmarks.common.results import Row, show_rows
from benchmarks.common.training import steps_to_success, train
from benchmarks.defaults import AGENTS

Part = Literal["export", "fine-tuning"]
HOPPER = BULLET_ROBOTS[0]
BASKETBALL = "curvrl/Basketball-v0"
EPISODES = 20


def compare_exported(bench: Bench, seed: int, steps: int) -> Row:
    from benchmarks.robots._onnx_alone import play_exported

    episodes = bench.size(EPISODES, 1)
    folder = train(bench, "export", steps, env=HOPPER, seed=seed)
    exported = folder / "policy.onnx"
    run_curvrl(bench, ["export", folder, "--out", exported])
    evaluation = run_curvrl(bench, ["evaluate", folder, "--episodes", episodes, "--seed", 0, "--json"])
    row = {"curvrl evaluate": round(json.loads(evaluation.output)["mean_return"], 1)}
    return row | bench.in_new_process(play_exported, str(exported), HOPPER, episodes)


def export(bench: Bench, seeds: Sequence[int]) -> None:
    if can_run("the export", "onnxscript", "onnxruntime", "pybullet_envs_gymnasium"):
        results = bench.results("export", AGENTS)
        show_rows([results.once(partial(compare_exported, bench), seed=seeds[0], steps=bench.steps(400_000))])


def learn_further_hoop(bench: Bench, start: str, seed: int) -> Row:
    """The steps until 90% of the last 100 training throws score, with the hoop at 2 m in place of 1.5."""
    settings = {"env": BASKETBALL, "seed": seed, "env_options": {"distance": 2.0}}
    if start == "trained":
        settings["init_from"] = str(train(bench, "near-hoop", bench.steps(250_000), env=BASKETBALL, seed=SEEDS[0]))
    return {"steps": steps_to_success(bench, "further-hoop", 0.9, 1_000_000, **settings)}


def fine_tuning(bench: Bench, seeds: Sequence[int]) -> None:
    row = partial(bench.results("fine-tuning", AGENTS).once, partial(learn_further_hoop, bench))
    show_rows([row(start=start, seed=seed) for start in bench.few(("trained", "fresh")) for seed in seeds])


PARTS = {"export": export, "fine-tuning": fine_tuning}


def main(bench: Bench, parts: tuple[Part, ...] = get_args(Part), seeds: tuple[int, ...] = SEEDS) -> None:
    for part in parts:
        PARTS[part](bench, bench.few(seeds))
