"""PettingZoo's environments: one policy for agents that move at once, and self-play for those that take turns."""

import json
import subprocess
import sys

import gymnasium as gym
import imageio.v3 as imageio
import numpy as np
import pytest
import torch
from driving import PATHS, AtRolloutEnd
from gymnasium import spaces
from pettingzoo.classic.connect_four import connect_four
from pettingzoo.classic.tictactoe.board import Board
from pettingzoo.utils import BaseParallelWrapper
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor
from torch.testing import assert_close
from toy_envs import Anything
from toy_games import EarlyExit, Endless, InTurns, Ledger, Nim, Relay, Together, Unequal, best_nim_move

from curvrl.agents import TRPO
from curvrl.agents.models.images import BoardEncoder
from curvrl.agents.recipe.constants import SelfPlayConstants
from curvrl.agents.self_play.opponents import League, RandomActor
from curvrl.common.events import read_scalars
from curvrl.envs import make_vec_env
from curvrl.envs.source import Source
from curvrl.errors import UserError
from curvrl.runs.policy import load_policy
from curvrl.runs.run.evaluation import evaluate

SMALL = {"actor_layers": (32,), "critic_layers": (32,), "seed": 0}
LEARNERS = pytest.mark.parametrize("gradient", ["pathwise", "score"])
TIME_ZERO = {"a": np.float32([0]), "b": np.float32([0]), "c": np.float32([1])}
pytestmark = pytest.mark.filterwarnings("ignore:A zip holds no replay", "ignore:The environment is already wrapped")


def stored(agent, *names):
    """The named columns of the buffer's transitions. A name that starts with `next_` is read at the next state."""
    buffer = agent.trainer.buffer
    rows = np.arange(buffer.first, buffer.total)
    rows = rows[buffer.after(rows) > rows]
    return [buffer.read(name[5:], buffer.after(rows)) if "next_" in name else buffer.read(name, rows) for name in names]


@PATHS
def test_agents_that_join_and_leave_give_their_own_transitions_and_no_others(callback):
    agent = TRPO("MlpPolicy", make_vec_env(Relay, 2, workers=1), n_steps=6, **SMALL).learn(24, callback())
    obs, next_obs, actions, rewards, terminated = stored(
        agent, "observations", "next_observations", "actions", "rewards", "terminated"
    )
    index = obs["agent_index"]
    time = obs["observation"][:, 0]
    one_game = [(0, 0), (0, 1), (0, 2), (0, 3), (1, 0), (1, 1), (2, 1), (2, 2), (2, 3)]
    assert sorted(zip(index, time, strict=True)) == sorted(6 * one_game)
    assert agent.num_timesteps == 24
    np.testing.assert_array_equal(next_obs["agent_index"], index)
    np.testing.assert_array_equal(next_obs["observation"][:, 0], time + 1)
    np.testing.assert_allclose(rewards, (actions[:, 0] == index) + 0.1 * time, rtol=1e-6)
    np.testing.assert_array_equal(terminated, (index == 1) & (time == 1))
    assert sorted(episode["l"] for episode in agent.ep_info_buffer) == sorted([4, 2, 3] * 6)
    assert sum(episode["r"] for episode in agent.ep_info_buffer) == pytest.approx(rewards.sum())


@pytest.mark.parametrize(("game", "horizon"), [(Relay, 0.4 * 50), (Nim, 50)])
def test_the_horizon_is_shorter_only_where_agents_move_at_once(game, horizon):
    trainer = TRPO("MlpPolicy", game(), **SMALL).trainer
    trainer.scheduler.ending_rate = 1 / 50
    assert 1 / (1 - trainer.schedule().gamma) == pytest.approx(horizon)


def test_self_play_never_stops_exploring():
    trainer = TRPO("MlpPolicy", Nim(), **SMALL).trainer
    trainer.begin(0, 1000, True, None)
    trainer.steps = 999, 1000
    assert trainer.schedule().epsilon == 0.1


def test_a_boards_features_stay_the_same_when_two_stones_swap_their_rows(tmp_path):
    TRPO("MlpPolicy", connect_four.env(), **SMALL).learn(32).save(tmp_path / "player")
    (encoder,) = TRPO.load(tmp_path / "player").policy.features_extractor.images
    assert isinstance(encoder, BoardEncoder)
    encoder = BoardEncoder(gym.spaces.Box(0, 1, (20, 21, 1)), 8)

    def features(*stones):
        board = torch.zeros(1, 20, 21, 1)
        for row, column in stones:
            board[0, row, column] = 1
        return encoder(board)

    torch.testing.assert_close(features((4, 4), (14, 14)), features((14, 4), (4, 14)))
    assert not torch.allclose(features((4, 4), (14, 14)), features((4, 4), (14, 15)), atol=1e-3)


def test_a_policy_keeps_its_cnn_when_it_moves_into_a_game(tmp_path):
    game = connect_four.env()
    solitaire = gym.Env()
    solitaire.observation_space = game.observation_space("player_0")
    solitaire.action_space = game.action_space("player_0")
    solitaire.reset = lambda **_: (solitaire.observation_space.sample(), {})
    agent = TRPO("MlpPolicy", solitaire, **SMALL)
    agent.set_env(game)
    agent.save(tmp_path / "model")
    player = TRPO("MlpPolicy", connect_four.env(), **SMALL)
    player.set_parameters(tmp_path / "model")
    for model in (TRPO.load(tmp_path / "model"), player):
        torch.testing.assert_close(model.policy.state_dict(), agent.policy.state_dict())


def test_a_time_limit_truncates_every_agent():
    env = make_vec_env(Relay, 1, env_kwargs={"max_episode_steps": 3})
    agent = TRPO("MlpPolicy", env, n_steps=6, **SMALL).learn(6)
    obs, terminated = stored(agent, "observations", "terminated")
    assert obs["observation"].max() == 2 and len(terminated) == 2 * 7 and terminated.sum() == 2


def test_the_shared_policy_is_told_which_agent_it_is(tmp_path):
    agent = TRPO("MlpPolicy", make_vec_env(Relay, 16, 0, workers=1), gradient="score", n_steps=16, **SMALL).learn(3000)
    agent.save(tmp_path / "relay")
    for policy in (agent, load_policy(tmp_path / "relay")):
        assert policy.predict(TIME_ZERO, deterministic=True) == ({"a": 0, "b": 1, "c": 2}, None)
        assert policy.predict({"c": TIME_ZERO["c"]}, deterministic=True)[0] == {"c": 2}
    mean_return, _ = evaluate_policy(agent, make_vec_env(Relay), 3)
    assert mean_return == pytest.approx((9 + 0.1 * (6 + 1 + 6)) / 3)


def test_each_agent_has_its_own_hidden_state_and_mask_in_predict():
    agent = TRPO("MlpLstmPolicy", Relay(), **SMALL)
    _, first = agent.predict({"a": np.float32([3])})
    actions, second = agent.predict(TIME_ZERO, first, action_masks={name: np.eye(3)[2] for name in "abc"})
    _, fresh = agent.predict(TIME_ZERO, first, episode_start=True)
    assert actions == {"a": 2, "b": 2, "c": 2}
    assert [np.allclose(second[name], fresh[name]) for name in "abc"] == [False, True, True]


def test_only_the_critic_sees_the_state_and_only_if_asked(tmp_path):
    assert list(TRPO("MlpPolicy", Relay()).observation_space) == ["observation", "agent_index"]
    agent = TRPO("MlpPolicy", Relay(), critic_only=["state"], n_steps=8, **SMALL).learn(8)
    (obs,) = stored(agent, "observations")
    assert {tuple(state) for state in obs["state"]} == {(0, 2), (1, 3), (2, 2), (3, 2)}
    agent.save(tmp_path / "relay")
    loaded = TRPO.load(tmp_path / "relay", Relay()).learn(8)
    assert loaded.predict(TIME_ZERO)[0].keys() == TIME_ZERO.keys()


def test_attributes_are_those_of_the_game():
    env = make_vec_env(Relay, 2, workers=1)
    env.set_attr("bonus", 5.0, indices=[3])
    assert env.get_attr("bonus") == [0.1] * 3 + [5.0] * 3
    env.reset()
    np.testing.assert_array_equal(env.env_method("state", indices=[0, 4]), [[0, 2], [0, 2]])


def test_a_wrapper_gets_the_pettingzoo_environment():
    class Doubled(BaseParallelWrapper):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, {agent: 2 * reward for agent, reward in rewards.items()}, *rest

    env = make_vec_env(Relay, wrapper_class=Doubled)
    env.reset()
    assert env.step(np.arange(3))[1].tolist() == [2, 2, 0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TRPO("MlpPolicy", Unequal()), r"'a' has the action space Discrete\(3\), and 'c' has Discrete\(4\)"),
        (lambda: make_vec_env(Relay(), 4), "give the function that makes it"),
        (lambda: make_vec_env(Nim, wrapper_class=gym.wrappers.FlattenObservation), "a wrapper of PettingZoo's kind"),
        (lambda: make_vec_env(Nim, action_repeat=2), "frame_skip_v0"),
        (lambda: TRPO("MlpPolicy", VecFrameStack(make_vec_env(Ledger), 2)).learn(8), "would mix the observations"),
        (lambda: TRPO("MlpPolicy", Relay(), cost_limit=1).learn(8), "one agent"),
        (lambda: TRPO("MlpPolicy", Nim()).learn(8, EvalCallback(make_vec_env(Nim))), "against itself"),
        (lambda: TRPO("MlpPolicy", Relay(), episodes_per_update=1).learn(8), "agents that move at once"),
        (lambda: TRPO("MlpPolicy", VecMonitor(make_vec_env(Relay)), critic_only=["state"]), "before you wrap it"),
        (lambda: TRPO("MlpPolicy", "mpe2:simple_spread_v4"), "mpe2.simple_spread_v4 is a module"),
        (lambda: TRPO("MlpPolicy", Relay()).predict(np.float32([0])), "a dict by agent"),
        (lambda: TRPO("MlpPolicy", Relay()).predict({"d": np.float32([0])}), "'d'"),
    ],
)
def test_what_cannot_work_is_refused_with_the_cause(make, message):
    with pytest.raises(UserError, match=message):
        make()


#: For each move of a game of `Ledger`: its agent, the time of that agent's next observation, and its reward.
LEDGER_MOVES = {0: (0, 3, 7), 1: (1, 4, 28), 2: (2, 5, 84), 3: (0, 6, 56), 4: (1, 5, 32), 5: (2, 7, 288)}
LEDGER_MOVES |= {6: (0, 8, 192), 7: (2, 8, 384)}


@PATHS
@pytest.mark.parametrize("longest_held", [128, 1], ids=["whole episodes", "episodes in parts"])
def test_a_move_leads_to_its_agents_next_observation_with_the_rewards_until_then(callback, longest_held, monkeypatch):
    constants = SelfPlayConstants(longest_held_moves=longest_held)
    monkeypatch.setattr("curvrl.agents.self_play.trajectories.SELF_PLAY", constants)
    monkeypatch.setattr(League, "draw_opponent", lambda *_: "itself")
    agent = TRPO("MlpPolicy", make_vec_env(Ledger, 2, workers=1), n_steps=6, **SMALL).learn(48, callback())
    obs, next_obs, rewards, terminated, next_masks = stored(
        agent, "observations", "next_observations", "rewards", "terminated", "next_masks"
    )
    assert agent.num_timesteps == 48 and sorted(obs[:, 0]) == sorted(6 * list(range(8)))
    expected = np.array([LEDGER_MOVES[time] for time in obs[:, 0]])
    np.testing.assert_array_equal(np.column_stack([next_obs[:, 1], next_obs[:, 0], rewards]), expected)
    np.testing.assert_array_equal(terminated, obs[:, 0] == 4)
    np.testing.assert_array_equal(next_masks[~terminated], np.arange(3) != next_obs[~terminated, :1] % 3)


def test_a_time_limit_keeps_only_the_moves_whose_outcome_is_known(monkeypatch):
    monkeypatch.setattr(League, "draw_opponent", lambda *_: "itself")
    env = make_vec_env(Ledger, env_kwargs={"max_episode_steps": 4})
    agent = TRPO("MlpPolicy", env, n_steps=8, **SMALL).learn(8)
    obs, next_obs, rewards, terminated = stored(agent, "observations", "next_observations", "rewards", "terminated")
    assert sorted(zip(obs[:, 0], next_obs[:, 0], rewards, strict=True)) == 2 * [(0, 3, 7)] + 2 * [(1, 4, 28)]
    assert not terminated.any()


@pytest.mark.parametrize("opponent", ["random", "snapshots"])
def test_an_opponents_moves_are_not_learned_from_and_the_results_are_the_policys(opponent, monkeypatch):
    monkeypatch.setattr(League, "draw_opponent", lambda *_: opponent)
    agent = TRPO("MlpPolicy", VecMonitor(make_vec_env(Ledger)), n_steps=8, **SMALL)
    buffer = agent.trainer.buffer
    games = AtRolloutEnd(lambda _: set(buffer.read("observations", buffer.recent[-1])[:, 0, 1].tolist()))
    agent.learn(160, games)
    assert games.results[0] == {0, 1, 2}  # the first game is self-play
    agents = [int(index) for (index,) in games.results[1:]]
    returns = [{0: 255, 1: 62, 2: 765}[index] for index in agents]
    logged = agent.trainer.league.stats
    assert set(agents) == {0, 1, 2}
    assert logged[f"self_play/return_vs_{opponent}"] == pytest.approx(np.mean(returns))
    assert logged[f"self_play/win_rate_vs_{opponent}"] == pytest.approx(agents.count(2) / len(agents))
    assert [episode["r"] for episode in agent.ep_info_buffer] == (returns if opponent == "random" else [])


@LEARNERS
def test_a_rollout_goes_on_until_the_policy_has_a_move_to_learn_from(gradient, monkeypatch):
    monkeypatch.setattr(League, "draw_opponent", lambda *_: "random")
    agent = TRPO("MlpPolicy", EarlyExit(), gradient=gradient, n_steps=2, **SMALL)
    buffer = agent.trainer.buffer
    counts = AtRolloutEnd(lambda _: np.sum(buffer.after(buffer.recent[-1]) > buffer.recent[-1]))
    agent.learn(240, counts)
    assert min(counts.results) >= 1 and len(counts.results) < 240 / 2


def test_a_snapshot_plays_with_the_weights_that_it_was_taken_with(monkeypatch):
    monkeypatch.setattr(League, "draw_opponent", lambda *_: "snapshots")
    game = InTurns(lambda: Anything(spaces.Box(0, 1, (1,)), spaces.Discrete(2)))
    agent = TRPO("MlpPolicy", game, gradient="score", n_steps=50, target_kl=1e-9, **SMALL)
    actions = []

    def prefer(action):
        with torch.no_grad():
            agent.policy.action_net.bias.copy_(50 * torch.eye(2)[action])

    prefer(0)
    agent.learn(50)
    prefer(1)
    step = game.play
    monkeypatch.setattr(game, "play", lambda name, action: (actions.append(action), step(name, action)))
    agent.learn(50, reset_num_timesteps=False)
    assert {tuple(moves) for moves in np.reshape(actions, (10, 5))} == {(0, 1, 0, 1, 0), (1, 0, 1, 0, 1)}


def test_snapshots_stay_few_and_evenly_spread():
    league = League()
    network = torch.nn.Linear(1, 1)
    for steps in range(0, 100_000, 256):
        network.bias.data.fill_(steps)
        league.take_snapshot_if_due(network, steps)
    assert [int(snapshot["bias"]) for snapshot in league.snapshots] == list(range(0, 100_000, 16_384))


def test_the_random_player_is_uniform_over_the_legal_actions():
    space = spaces.Dict(kind=spaces.Discrete(3), size=spaces.Box(2, 6, (1,)))
    policy = TRPO("MlpPolicy", Anything(spaces.Box(0, 1, (1,)), space)).trainer.policy
    masks = policy.parts.masks(np.tile([1, 0, 1], (4000, 1)), 4000)
    actions = RandomActor(policy, np.random.default_rng(0)).act(None, np.zeros((4000, 0)), None, masks)[2]
    np.testing.assert_allclose(np.bincount(actions["kind"]) / 4000, [0.5, 0, 0.5], atol=0.03)
    np.testing.assert_allclose(np.quantile(actions["size"], [0, 0.25, 0.5, 1]), [2, 3, 4, 6], atol=0.1)


def test_each_agent_in_a_turn_based_game_has_its_own_hidden_state(monkeypatch):
    monkeypatch.setattr(League, "draw_opponent", lambda *_: "itself")
    agent = TRPO("MlpLstmPolicy", Ledger(), n_steps=8, normalize=False, **SMALL).learn(8)
    obs, states = stored(agent, "observations", "states")
    masks = np.ones(3, bool)
    after_first = agent.predict(np.float32([0, 0]), action_masks=masks)[1]
    after_second = agent.predict(np.float32([3, 0]), after_first, action_masks=masks)[1]
    by_time = dict(zip(obs[:, 0].tolist(), states, strict=True))
    assert not np.any([by_time[0], by_time[1], by_time[2]])
    np.testing.assert_allclose([by_time[3], by_time[6]], [after_first[0][0], after_second[0][0]], atol=1e-5)


def test_the_on_policy_learner_solves_nim_by_self_play():
    """The commands' test has the off-policy learner solve it."""
    agent = TRPO("MlpPolicy", make_vec_env(Nim, 16, 0, workers=1), gradient="score", n_steps=16, **SMALL).learn(8000)
    game = Nim()
    for game.stones in (1, 2, 3, 5, 6, 7, 9, 10):
        observation = game.observe("first")
        assert agent.predict(observation, deterministic=True)[0] == best_nim_move(observation), game.stones


@pytest.mark.parametrize("game", [Relay, Nim])
def test_workers_do_not_change_the_result(game):
    agents = [TRPO("MlpPolicy", make_vec_env(game, 3, 0, workers=count), gradient="score", **SMALL) for count in (1, 2)]
    for agent in agents:
        agent.n_steps = 16
        agent.learn(96).env.close()
    assert_close(agents[0].policy.state_dict(), agents[1].policy.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["toy_games:Relay", "toy_games:Nim", Relay, Nim])
def test_a_name_or_a_function_makes_a_batch(name, monkeypatch):
    monkeypatch.setattr("curvrl.envs.factory.usable_cores", lambda: 1)
    agent = TRPO("MlpPolicy", name, **SMALL).learn(512)
    assert (agent.recipe.n_envs, agent.num_timesteps, agent.trainer.updates) == (16, 512, 2)


@pytest.mark.parametrize("kind", [Together, InTurns])
def test_images_with_their_channels_last(kind):
    game = kind(lambda: Anything(spaces.Box(0, 255, (6, 6, 3), np.uint8), spaces.Discrete(2)))
    agent = TRPO("CnnPolicy", game, n_steps=20, **SMALL).learn(20)
    image = game.observations.sample()
    actions, _ = agent.predict({"left": image} if kind is Together else image)
    assert agent.convolutions and (actions["left"] if kind is Together else actions) in game.actions


def test_a_teacher_is_cloned_in_a_turn_based_game():
    class Teacher:
        def predict(self, observation):
            return best_nim_move(observation), None

    agent = TRPO("MlpPolicy", make_vec_env(Nim, 4, 0, workers=1), **SMALL).imitate(Teacher(), 600)
    assert agent.predict({"observation": 7, "action_mask": np.ones(3)}, deterministic=True)[0] == 2


def test_the_commands_with_simultaneous_moves(curvrl, tmp_path):
    small = "--actor-layers 32 --critic-layers 32 --workers 1"
    curvrl(f"train --env toy_games:Relay --critic-only state --steps 1024 --out run {small}")
    curvrl("train --resume run --steps 3072")
    result = json.loads(curvrl("evaluate run --episodes 12 --json"))
    assert result == pytest.approx({"mean_return": 10.3 / 3, "std_return": 0, "episodes": 12}, abs=1e-6)
    assert "Only a turn-based game" in curvrl("evaluate run --opponent random", 2)
    curvrl("export run --out relay.onnx")
    script = """
import json, sys
sys.modules["pettingzoo"] = sys.modules["curvrl"] = None
import numpy as np, onnxruntime
session = onnxruntime.InferenceSession("relay.onnx")
index = json.loads(session.get_modelmeta().custom_metadata_map["agents"]).index("c")
print(*session.run(None, {"observation": np.float32([[1]]), "agent_index": np.array([index])})[0])
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "2\n"


def test_the_commands_with_turns(curvrl, tmp_path):
    curvrl("train --env toy_games:Nim --steps 4096 --out run --actor-layers 32 --critic-layers 32 --workers 1")
    curvrl("train --resume run --steps 8192")
    assert len(TRPO.load(tmp_path / "run").trainer.league.snapshots) == 4
    for tag in ("self_play/win_rate_vs_random", "self_play/loss_rate_vs_snapshots", "eval/win_rate"):
        assert list(read_scalars(tmp_path / "run", tag)), tag

    def win_rate(flags=""):
        result = json.loads(curvrl(f"evaluate run --episodes 200 --json {flags}"))
        assert result["mean_return"] == pytest.approx(result["win_rate"] - result["loss_rate"])
        return result["win_rate"]

    assert win_rate() == win_rate("--opponent random") > 0.8
    assert win_rate("--opponent toy_games:best_nim_move") == win_rate("--opponent run") == pytest.approx(0.5, abs=0.1)
    TRPO("MlpPolicy", Ledger()).save(tmp_path / "ledger")
    cheating = "evaluate ledger.zip --env toy_games:Ledger --opponent toy_games:always_zero"
    assert "the action mask forbids" in curvrl(cheating, 2)
    assert "there is no nobody" in curvrl("evaluate run --opponent nobody", 2)


def test_a_game_that_is_cut_short_is_scored_by_all_rewards_so_far(curvrl):
    TRPO("MlpPolicy", Ledger()).save("ledger")
    command = "evaluate ledger.zip --env toy_games:Ledger --env-options max_episode_steps=2 --episodes 3 --json"
    result = json.loads(curvrl(command))
    assert (result["mean_return"], result["win_rate"]) == pytest.approx(((3 + 6 + 9) / 3, 1 / 3))


def test_each_copy_of_a_game_has_its_own_opponent(curvrl):
    curvrl("train --env toy_games:Ledger --steps 1 --out run --workers 1")
    assert json.loads(curvrl("evaluate run --opponent toy_games:InOrder --json"))["episodes"] == 10


def test_a_video_ends_with_the_final_position(curvrl, monkeypatch):
    moves = []
    play_turn = Board.play_turn
    monkeypatch.setattr(Board, "play_turn", lambda *arguments: moves.append(play_turn(*arguments)))
    monkeypatch.setattr("curvrl.runs.run.evaluation.evaluate_in", lambda *_: {})
    name = "pettingzoo.classic.tictactoe.tictactoe:env"
    TRPO("MlpPolicy", name, n_envs=1).save("player")
    curvrl(f"evaluate player.zip --env {name} --env-options screen_height=100 --episodes 1 --video game.gif --json")
    frames = imageio.imread("game.gif", index=None)
    assert len(frames) == len(moves) + 1  # with the empty board


def test_a_team_is_evaluated_though_its_game_never_ends_and_an_agent_never_joins(monkeypatch):
    monkeypatch.setattr("curvrl.runs.run.evaluation._LONGEST_EPISODE", 7)
    agent = TRPO("MlpPolicy", make_vec_env(Endless, env_kwargs={"max_episode_steps": 5}), n_steps=10, **SMALL).learn(10)
    assert evaluate_policy(agent, agent.env, 3)[0] == 5
    with pytest.warns(UserWarning, match="cut episodes off at 7"):
        result = evaluate(agent, Source.parse({"env": "toy_games:Endless"}), 2, 0)
    assert (result["mean_return"], result["success_rate"]) == (7, 0.5)
