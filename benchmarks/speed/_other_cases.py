"""What users do besides reinforcement learning itself, each beside the nearest way to do it without curvrl."""

import subprocess
import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from benchmarks.common.bench import Bench
from benchmarks.common.command import run_curvrl
from benchmarks.speed._sized_envs import env_id
from benchmarks.speed.compare_speed import write_run
from benchmarks.tasks.completion import RANK, alternating_least_squares
from curvrl.agents import TRPO
from curvrl.optim import NaturalGradient
from curvrl.runs.policy import load_policy
from curvrl.tasks import complete

Calls = dict[str, Callable[[], object]]
_MOST_PEER_EPOCHS = 300


def scaled(bench: Bench, size: str, small: int, tiny: int) -> int:
    return bench.size(small * (10 if size == "large" else 1), tiny)


def saved_models(bench: Bench, size: str, peer_class: Any) -> tuple[str, TRPO, Any, Path, Path]:
    """The environment, our model, the peer's, and the files that they are saved in."""
    env = env_id("Drift", size)
    folder = bench.run_path("interfaces", size)
    folder.mkdir(parents=True, exist_ok=True)
    model = TRPO("MlpPolicy", gym.make(env), seed=0, learning_starts=128).learn(256)
    peer = peer_class("MlpPolicy", gym.make(env), seed=0)
    peer.learn(104 if peer_class is SAC else 0)  # so that both have their optimizers' state
    model.save(folder / "ours.zip")
    peer.save(folder / "peer.zip")
    return env, model, peer, folder / "ours.zip", folder / "peer.zip"


def predicting(bench: Bench, size: str, batch: int) -> Calls:
    """A batch of 1 is one observation with no batch axis."""
    _, model, peer, path, _ = saved_models(bench, size, PPO)
    space = peer.observation_space
    observations = space.sample() if batch == 1 else np.stack([space.sample() for _ in range(batch)])

    def predict(policy: Any) -> None:
        for _ in range(bench.size(max(1000 // batch, 10), 1)):
            policy.predict(observations, deterministic=True)

    policies = {"peer": peer, "Python": model, "load_policy": load_policy(path)}
    return {name: partial(predict, policy) for name, policy in policies.items()}


def evaluating(bench: Bench, size: str) -> Calls:
    env, model, peer, path, _ = saved_models(bench, size, PPO)
    episodes = bench.size(50, 1)

    def evaluate(policy: Any, n_envs: int) -> None:
        with closing(make_vec_env(partial(gym.make, env), n_envs)) as vec_env:
            evaluate_policy(policy, vec_env, episodes)

    return {
        "peer": partial(evaluate, peer, 1),
        "Python": partial(evaluate, model, 1),
        "command": partial(run_curvrl, bench, ["evaluate", path, "--env", env, "--episodes", episodes]),
    }


def saving(bench: Bench, size: str) -> Calls:
    _, model, peer, path, peer_path = saved_models(bench, size, SAC)
    return {"peer": partial(peer.save, peer_path), "Python": partial(model.save, path)}


def loading(bench: Bench, size: str) -> Calls:
    *_, path, peer_path = saved_models(bench, size, SAC)
    return {
        "peer": partial(SAC.load, peer_path),
        "Python": partial(TRPO.load, path),
        "load_policy": partial(load_policy, path),
    }


def starting_to_act(bench: Bench, size: str) -> Calls:
    """A new interpreter imports what it needs, and loads a policy."""
    *_, path, peer_path = saved_models(bench, size, PPO)
    programs = {
        "peer": f"from stable_baselines3 import PPO; PPO.load({str(peer_path)!r})",
        "load_policy": f"from curvrl.runs.policy import load_policy; load_policy({str(path)!r})",
    }
    return {name: partial(run_python, bench, program) for name, program in programs.items()}


def run_python(bench: Bench, program: str) -> None:
    if bench.tiny:
        exec(program)
    else:
        subprocess.run([sys.executable, "-c", program], check=True)


def exporting(bench: Bench, size: str) -> Calls:
    """The peer is torch's exporter on SAC's actor. Unlike ours, it does not check the file against `predict`."""
    _, model, peer, path, _ = saved_models(bench, size, SAC)
    out = path.with_suffix(".onnx")
    example = (torch.zeros(1, *peer.observation_space.shape),)
    return {
        "peer": partial(
            torch.onnx.export,
            nn.Sequential(peer.actor.latent_pi, peer.actor.mu, nn.Tanh()).eval(),
            example,
            out,
            verbose=False,
        ),
        "Python": partial(model.export, out),
        "command": partial(run_curvrl, bench, ["export", path, "--out", out]),
    }


def imitating(bench: Bench, size: str) -> Calls:
    """The peer clones with SB3's policy and Adam until its error on unseen states is as low as our clone's."""
    env = env_id("Drift", "small")
    random = np.random.default_rng(0)
    observations, unseen = random.uniform(-1, 1, (2, scaled(bench, size, 2000, 64), 12)).astype(np.float32)
    weights = random.normal(0, 0.5, (12, 4))

    def teacher(states: np.ndarray) -> np.ndarray:
        return 0.8 * np.sin(states @ weights).astype(np.float32)

    actions = teacher(observations) + random.normal(0, 0.05, (len(observations), 4)).astype(np.float32)

    def error(model: Any) -> float:
        return float(np.square(model.predict(unseen, deterministic=True)[0] - teacher(unseen)).mean())

    def imitate() -> TRPO:
        return TRPO("MlpPolicy", gym.make(env), seed=0).imitate({"observations": observations, "actions": actions})

    def clone(target_error: float) -> None:
        policy = PPO("MlpPolicy", gym.make(env), learning_rate=1e-3, seed=0).policy
        for _ in range(bench.size(_MOST_PEER_EPOCHS, 1)):
            for rows in torch.randperm(len(observations)).split(64):
                distribution = policy.get_distribution(torch.from_numpy(observations)[rows])
                policy.optimizer.zero_grad()
                distribution.log_prob(torch.from_numpy(actions)[rows]).mean().neg().backward()
                policy.optimizer.step()
            if error(policy) <= target_error:
                return

    return {"peer": partial(clone, error(imitate())), "Python": imitate}


def comparing(bench: Bench, size: str) -> Calls:
    """The peer is TensorBoard's reader, which only loads the curves."""
    logs = bench.run_path("interfaces", size, "logs")
    folders = [logs / str(seed) for seed in range(scaled(bench, size, 10, 2))]
    for seed, folder in enumerate(folders):
        if not folder.exists():
            write_run(folder, seed, bench.size(500, 5))
    return {
        "peer": lambda: [EventAccumulator(str(folder)).Reload() for folder in folders],
        "command": partial(run_curvrl, bench, ["compare", logs, "--out", logs.with_name("report")]),
    }


def optimizing(bench: Bench, size: str) -> Calls:
    """Until a classifier's loss on unseen samples is 0.15. The peer is AdamW."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(bench.size(50_000, 1000), 20, generator=generator)
    labels = (inputs @ torch.randn(20, 8, generator=generator)).abs().argmax(1)

    def fit(uses_curvature: bool) -> None:
        torch.manual_seed(0)
        width = scaled(bench, size, 50, 8)
        network = nn.Sequential(nn.Linear(20, width), nn.ReLU(), nn.Linear(width, 8))
        natural = NaturalGradient(network, provider="kfac", lr=0.01)
        adamw = torch.optim.AdamW(network.parameters(), 0.01)

        def loss_and_logits(rows: Any) -> tuple[torch.Tensor, torch.Tensor]:
            logits = network(inputs[rows])
            return nn.functional.cross_entropy(logits, labels[rows]), logits

        for step in range(bench.size(5000, 2)):
            rows = torch.randint(500, len(inputs), (500,))
            if uses_curvature:
                natural.step(partial(loss_and_logits, rows))
            else:
                adamw.zero_grad()
                loss_and_logits(rows)[0].backward()
                adamw.step()
            if step % 10 == 0 and loss_and_logits(slice(500))[0] < 0.15:
                return

    return {"peer": partial(fit, False), "Python": partial(fit, True)}


def completing(bench: Bench, size: str) -> Calls:
    """The peer is alternating least squares, for each of four ridge penalties, since ours chooses its own."""
    random = np.random.default_rng(0)
    matrix = random.normal(size=(scaled(bench, size, 200, 20), RANK)) @ random.normal(size=(RANK, bench.size(100, 20)))
    matrix += random.normal(0, 0.3, matrix.shape)
    matrix[random.random(matrix.shape) < 0.7] = np.nan
    path = bench.run_path("interfaces", size, "matrix.csv")
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, matrix, delimiter=",")
    arguments = ["task", "complete", path, "--out", path.with_name("filled.csv"), "--log-dir", path.parent / "task"]
    return {
        "peer": lambda: [alternating_least_squares(matrix, ridge) for ridge in (0.3, 1, 3, 10)],
        "Python": partial(complete, matrix),
        "command": partial(run_curvrl, bench, arguments),
    }


OTHER_CASES: dict[str, Callable[[Bench, str], Calls]] = {
    "predict 1": partial(predicting, batch=1),
    "predict 4096": partial(predicting, batch=4096),
    "evaluation": evaluating,
    "saving": saving,
    "loading": loading,
    "starting to act": starting_to_act,
    "export": exporting,
    "imitation": imitating,
    "compare": comparing,
    "optimizer": optimizing,
    "completion": completing,
}
