"""A team on mpe2's simple_spread, beside SB3's PPO through SuperSuit, and self-play on two board games.

Install supersuit for the part `race`. Each run has one core and 16 copies of the game. The deterministic policy is
scored in PettingZoo's own loop, and in a board game it plays each side in turn.
"""

import itertools
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, Literal, get_args

import numpy as np
from mpe2 import simple_spread_v4
from pettingzoo.classic.connect_four import connect_four
from pettingzoo.classic.tictactoe import tictactoe
from stable_baselines3 import PPO
from stable_baselines3.common.utils import set_random_seed

from benchmarks.common.bench import SEEDS, Bench, can_run
from benchmarks.common.results import Row, show_rows
from benchmarks.defaults import AGENTS, PEER
from benchmarks.learning._players import perfect_tic_tac_toe, shallow_connect_four
from curvrl.agents import TRPO
from curvrl.envs import make_vec_env
from curvrl.runs.run.video import write_video

Part = Literal["returns", "race"]
#: The function that makes each game, and its steps of training.
TASKS = {
    "simple_spread": (simple_spread_v4.parallel_env, 300_000),
    "simple_spread, continuous": (partial(simple_spread_v4.parallel_env, continuous_actions=True), 300_000),
    "tic-tac-toe": (tictactoe.env, 200_000),
    "Connect Four": (connect_four.env, 1_000_000),
}
MINIMAX = {"tic-tac-toe": perfect_tic_tac_toe, "Connect Four": shallow_connect_four}
FILMS = {"simple_spread": "simple-spread.gif", "Connect Four": "connect-four.gif"}
EPISODES = 200
GAMES = 500
TEST_SEED = 10_000
RACE_STEPS = 30_000
PEER_STEPS = 300_000
#: rl-zoo3 has none for this task. These are from PettingZoo's SB3 tutorial for Waterworld.
PEER_SETTINGS = {"learning_rate": 1e-3, "batch_size": 256}
PEER_COPIES = 8


def team_return(env: Any, act: Callable[[dict], dict], seed: int, frames: list | None = None) -> float:
    """One episode's return, as a mean over the agents."""
    observations, _ = env.reset(seed=seed)
    total = 0.0
    while env.agents:
        observations, rewards, *_ = env.step(act(observations))
        total += float(np.mean(list(rewards.values())))
        if frames is not None:
            frames.append(env.render())
    return total


def game_result(env: Any, model: TRPO, side: int, opponent: Callable[[Any], int], frames: list | None = None) -> int:
    """1, 0 or -1 for the model, which moves first if `side` is 0."""
    env.reset()
    results = {}
    for agent in env.agent_iter():
        observation, results[agent], terminated, truncated, _ = env.last()
        if terminated or truncated:
            env.step(None)
        elif agent == env.possible_agents[side]:
            env.step(int(model.predict(observation, deterministic=True)[0]))
        else:
            env.step(opponent(observation))
        if frames is not None:
            frames.append(env.render())
    return results[env.possible_agents[side]]


def team_score(bench: Bench, task: str, act: Callable[[dict], dict]) -> Row:
    env = TASKS[task][0]()
    returns = [team_return(env, act, TEST_SEED + episode) for episode in range(bench.size(EPISODES, 1))]
    return {"mean_return": round(float(np.mean(returns)), 2)}


def match_score(bench: Bench, task: str, model: TRPO) -> Row:
    env = TASKS[task][0]()
    rng = np.random.default_rng(TEST_SEED)
    opponents = {"random": lambda obs: rng.choice(np.flatnonzero(obs["action_mask"])), "minimax": MINIMAX[task]()}
    row = {"games": bench.size(GAMES, 2)}
    for name, opponent in opponents.items():
        results = [game_result(env, model, game % 2, opponent) for game in range(row["games"])]
        row |= {f"won_vs_{name}": results.count(1), f"lost_vs_{name}": results.count(-1)}
    return row


def team_of(model: TRPO) -> Callable[[dict], dict]:
    return lambda observations: model.predict(observations, deterministic=True)[0]


def film(bench: Bench, task: str, model: TRPO) -> None:
    """The docs' GIF: the first of the test's episodes, whatever their results."""
    env = TASKS[task][0](render_mode="rgb_array")
    frames: list[np.ndarray] = []
    if task in MINIMAX:
        game_result(env, model, 0, MINIMAX[task](), frames)
    else:
        for episode in range(bench.size(4, 1)):
            team_return(env, team_of(model), TEST_SEED + episode, frames)
    stride = max(len(frames[0]) // 250, 1)
    small = [frame[::stride, ::stride] for frame in frames]
    write_video(bench.figure_path(FILMS[task]), small, fps=2 if task in MINIMAX else 10)


def train(bench: Bench, task: str, steps: int, seed: int) -> Row:
    started = time.process_time()
    with closing(make_vec_env(TASKS[task][0], 16, seed, workers=1)) as env:
        model = TRPO("MlpPolicy", env, seed=seed).learn(steps)
    cost = {"cpu_seconds": round(time.process_time() - started, 1)}
    if task in FILMS and seed == SEEDS[0] and steps == bench.steps(TASKS[task][1]):
        film(bench, task, model)
    return cost | (match_score(bench, task, model) if task in MINIMAX else team_score(bench, task, team_of(model)))


def train_peer(bench: Bench, task: str, steps: int, seed: int) -> Row:
    import supersuit

    started = time.process_time()
    game = TASKS[task][0]()
    n_agents = len(game.possible_agents)
    rows = supersuit.pettingzoo_env_to_vec_env_v1(game)
    env = supersuit.concat_vec_envs_v1(rows, PEER_COPIES, num_cpus=1, base_class="stable_baselines3")
    set_random_seed(seed)  # SuperSuit's VecEnv takes no seed, so PPO cannot be given one
    model = PPO("MlpPolicy", env, **PEER_SETTINGS, **bench.size({}, {"n_steps": 32})).learn(steps * n_agents)
    cost = {"cpu_seconds": round(time.process_time() - started, 1)}

    def act(observations: dict) -> dict:
        actions, _ = model.predict(np.array(list(observations.values())), deterministic=True)
        return dict(zip(observations, actions, strict=True))

    return cost | team_score(bench, task, act)


def measure(bench: Bench, tasks: list[str], seeds: tuple[int, ...], steps: int | None = None) -> list[Row]:
    results = bench.results("several-agents", AGENTS, method="curvrl")
    return [
        results.once(partial(train, bench), task=task, steps=bench.steps(steps or TASKS[task][1]), seed=seed)
        for seed, task in itertools.product(bench.few(seeds), tasks)
    ]


def race(bench: Bench, seeds: tuple[int, ...]) -> list[Row]:
    """PPO for as many joint steps as our full run has, and a far shorter run of ours."""
    if not can_run("the race", "supersuit"):
        return []
    results = bench.results("several-agents", PEER, method="PPO")
    run = partial(results.once, partial(train_peer, bench), task="simple_spread", steps=bench.steps(PEER_STEPS))
    return [run(seed=seed) for seed in bench.few(seeds)] + measure(bench, ["simple_spread"], seeds, RACE_STEPS)


def main(
    bench: Bench, parts: tuple[Part, ...] = get_args(Part), only: tuple[str, ...] = (), seeds: tuple[int, ...] = SEEDS
) -> None:
    """
    Args:
        only: the tasks to run, if not all.
    """
    tasks = [task for task in TASKS if task in only or not only]
    if "returns" in parts:
        show_rows(measure(bench, bench.size(tasks, tasks[::2]), seeds))
    if "race" in parts:
        show_rows(race(bench, seeds))
