"""Properties that hold for every critic, action head, network and way of loading. Add a row for a new feature."""

import copy
import functools
import io
import itertools
import re

import numpy as np
import onnxruntime
import pytest
import torch
from driving import AtRolloutEnd, RecordRewards
from gymnasium import spaces
from launch import read_checkpoint
from simulated_gpu import DEVICE, is_on_device, simulated_gpu
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.vec_env import VecNormalize
from torch.testing import assert_close
from toy_envs import ACTION_SPACES, OBSERVATION_SPACES, Anything, Reach
from toy_games import InTurns, Together

from curvrl.agents import TRPO
from curvrl.agents.files.documents import write_checkpoint
from curvrl.agents.recipe.settings import Recipe
from curvrl.envs import make_vec_env
from curvrl.envs.multiagent.roster import rows_per_copy
from curvrl.envs.pool.spaces import leaf, leaves
from curvrl.envs.worlds.batches import map_arrays, stack
from curvrl.runs.policy import load_policy

pytestmark = pytest.mark.filterwarnings("ignore:A zip holds no replay", "ignore:The cost limit")
VECTOR = OBSERVATION_SPACES["vector"]
WIDE = spaces.Box(-0.3, 0.9, (2,))
NESTED = spaces.Dict({"view": spaces.Tuple([spaces.Discrete(3, start=2), VECTOR]), "truth": spaces.Box(0, 5, ())})
MIXED = spaces.Dict(
    {"a": spaces.Discrete(3), "b": WIDE, "c": spaces.Tuple([spaces.MultiBinary(2), spaces.Box(0, 4, (1,), int)])}
)
GRID = spaces.Box(0, 3, (5, 6, 2), np.uint8)
CAMERA = spaces.Dict({"frames": spaces.Box(0, 255, (2, 32, 32), np.uint8), "arm": VECTOR, "truth": VECTOR})
SMALL_CNN = {"features_dim": 4}
MASKS = [True, False, True]
SCORE = {"gradient": "score"}
PATHWISE = {"gradient": "pathwise", "replay_size": 1000, "batch_size": 16}
#: Each row holds the arguments of `Anything` (None selects `Reach`), and the agent's settings.
#: The code below looks for these words in a row's name: "pathwise", "VecNormalize", "image", "CNN", "goals", "limit",
#: "at once", "in turns".
ROWS = {
    "continuous": ((VECTOR, WIDE), SCORE),
    "discrete, masked": ((VECTOR, ACTION_SPACES["discrete"], MASKS), SCORE),
    "multi-discrete, dict observations": (
        (OBSERVATION_SPACES["dict"], ACTION_SPACES["multi-discrete"]),
        SCORE | {"provider": "kfac"},
    ),
    "multi-binary": ((VECTOR, ACTION_SPACES["multi-binary"]), SCORE),
    "an image": (
        (OBSERVATION_SPACES["image"], ACTION_SPACES["discrete"]),
        SCORE | {"policy_kwargs": {"features_extractor_kwargs": SMALL_CNN}, "cg_max_steps": 1},
    ),
    "state-dependent noise": ((VECTOR, WIDE), {"use_sde": True}),
    "mixed and masked, nested observations": ((NESTED, MIXED, MASKS), SCORE | {"critic_only": ["truth"]}),
    "recurrent": ((NESTED, MIXED), SCORE | {"memory": 4, "critic_only": ["truth"], "cg_max_steps": 2}),
    "a cost limit, in a VecNormalize": ((VECTOR, WIDE), SCORE | {"cost_limit": 2}),
    "pathwise continuous": ((NESTED, WIDE), PATHWISE | {"critic_only": ["truth"], "n_critics": 2}),
    "pathwise discrete, masked": ((VECTOR, ACTION_SPACES["discrete"], MASKS), PATHWISE),
    "pathwise with goals": (None, PATHWISE),
    "pathwise with a cost limit, by kfac": ((VECTOR, WIDE), PATHWISE | {"cost_limit": 2, "critic_provider": "kfac"}),
    "pathwise multi-discrete": ((VECTOR, ACTION_SPACES["multi-discrete"]), PATHWISE),
    "pathwise multi-binary": ((VECTOR, ACTION_SPACES["multi-binary"]), PATHWISE),
    "pathwise recurrent, mixed and masked": (
        (NESTED, MIXED, MASKS),
        PATHWISE | {"memory": 4, "critic_only": ["truth"]},
    ),
    "pathwise CNN on a grid, masked": ((GRID, ACTION_SPACES["discrete"], MASKS), PATHWISE),
    "pathwise CNN on frames in a dict, recurrent": ((CAMERA, WIDE), PATHWISE | {"memory": 4, "critic_only": ["truth"]}),
    "pathwise CNN of SB3's on an image": (
        (OBSERVATION_SPACES["image"], WIDE),
        PATHWISE | {"policy_kwargs": {"features_extractor_class": NatureCNN, "features_extractor_kwargs": SMALL_CNN}},
    ),
    "pathwise with agents that move at once": ((VECTOR, WIDE), PATHWISE),
    "pathwise with agents that move in turns, masked": ((VECTOR, ACTION_SPACES["discrete"], MASKS), PATHWISE),
    "pathwise CNN on a board, with agents that move in turns": ((GRID, ACTION_SPACES["discrete"], MASKS), PATHWISE),
    "recurrent agents that move in turns": ((VECTOR, MIXED), SCORE | {"memory": 4, "cg_max_steps": 2}),
    "a value critic by ekfac": ((VECTOR, WIDE), SCORE | {"critic_provider": "ekfac"}),
}
EACH_ROW = pytest.mark.parametrize("row", ROWS)


def environment(row):
    make = Reach if ROWS[row][0] is None else functools.partial(Anything, *ROWS[row][0])
    if "agents" in row:
        make = functools.partial(Together if "at once" in row else InTurns, make)
    env = make_vec_env(make, 2 if "pathwise" not in row else 16, 0, workers=1)
    return VecNormalize(env) if "VecNormalize" in row else env


def make_agent(row, **changes):
    layers = {} if "image" in row else {"actor_layers": (6,), "critic_layers": (6,)}
    settings = {"n_steps": 16, "n_critic_updates": 2, "seed": 0} | layers | ROWS[row][1] | changes
    return TRPO("CnnPolicy", environment(row), **settings)


def train_new(row, callback=None, **changes):
    """Returns a new agent that has trained for three updates. `trained` is the cached version."""
    agent = make_agent(row, **changes)
    return agent.learn(3 * agent.n_steps * agent.n_envs, callback)


trained = functools.cache(train_new)


def probe(agent):
    """Returns 9 fixed raw observations, and the keyword arguments that give `predict` their action masks."""
    space = copy.deepcopy(agent.env_properties.raw_space)
    space.seed(0)
    masks = {"action_masks": np.tile(MASKS, (9, 1))} if agent.env_properties.is_masked else {}
    return stack(space, [space.sample() for _ in range(9)], 9), masks


def actions(predictor, agent, is_raw=False):
    """Returns the flattened deterministic actions for `probe`'s observations, of shape (9, flat action size).

    They are those of a second step, so that a recurrent policy's hidden state matters.
    """
    raw, masks = probe(agent)
    obs = raw if is_raw else agent.trainer.policy.wrapped_obs(raw)
    state = predictor.predict(obs, deterministic=True, **masks)[1]
    predicted = predictor.predict(obs, state, deterministic=True, **masks)[0]
    return np.array([spaces.flatten(agent.action_space, action) for action in predicted])


def assert_same_weights(first, second):
    assert_close(first.policy.state_dict(), second.policy.state_dict(), atol=0, rtol=0)


def as_zip(agent, folder):
    agent.save(folder / "model")
    return folder / "model"


def as_stream(agent, _):
    agent.save(stream := io.BytesIO())
    return stream


def as_checkpoint(agent, folder):
    if agent.policy_kwargs:
        pytest.skip("the command takes no policy_kwargs")
    write_checkpoint(folder / "a.ckpt", agent, dict(agent.recipe) | {"seed": 0}, steps=agent.num_timesteps)
    return folder / "a.ckpt"


@pytest.mark.parametrize(
    ("row", "save"), [*itertools.product(ROWS, [as_zip, as_checkpoint]), (next(iter(ROWS)), as_stream)]
)
def test_the_whole_state_is_saved_and_training_continues(row, save, tmp_path):
    agent = trained(row)
    before = agent.state_dict()
    loaded = TRPO.load(save(agent, tmp_path), environment(row))
    for model in (agent, loaded):  # the original too, since saving must not change it
        np.testing.assert_equal(to_numpy(model.state_dict() | {"replayed": 0}), to_numpy(before | {"replayed": 0}))
    assert loaded.recipe == agent.recipe
    np.testing.assert_array_equal(actions(loaded, agent), actions(agent, agent))
    loaded.learn(before["steps"], reset_num_timesteps=False)
    assert loaded.trainer.updates == 6
    assert not torch.equal(loaded.policy.action_net.weight, agent.policy.action_net.weight)


def to_numpy(node):
    """Converts the tensors in a nested state to arrays, and its tuples to lists."""
    if isinstance(node, dict):
        return {key: to_numpy(child) for key, child in node.items()}
    if isinstance(node, list | tuple):
        return [to_numpy(child) for child in node]
    return node.numpy() if torch.is_tensor(node) else node


@EACH_ROW
def test_a_zip_holds_no_pickle_and_acts_on_raw_observations(row, tmp_path):
    agent = trained(row)
    agent.save(tmp_path / "model.ckpt")  # no pickle is written or read under a .ckpt name
    assert "model" in read_checkpoint(tmp_path / "model.ckpt")
    np.testing.assert_allclose(
        actions(load_policy(tmp_path / "model.ckpt"), agent, True), actions(agent, agent), atol=1e-5
    )


@EACH_ROW
@pytest.mark.parametrize("save", [as_zip, lambda agent, _: agent.get_parameters()], ids=["a file", "a dictionary"])
def test_set_parameters_takes_every_network(row, save, tmp_path):
    agent = trained(row)
    recipient = make_agent(row, seed=1)
    recipient.set_parameters(save(agent, tmp_path))
    assert_same_weights(recipient, agent)


@EACH_ROW
def test_the_exported_file_gives_the_same_actions_as_predict(row, tmp_path):
    agent = copy.copy(trained(row))
    agent.export(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    raw, masks = probe(agent)
    inputs = {
        "/".join(map(str, path)) or "observation": leaf(raw, path)
        for path, _ in leaves(agent.env_properties.raw_space)
        if path != ("truth",)
    } | masks
    if agent.memory:
        inputs["state"] = session.run(["next_state"], inputs | {"state": np.zeros((9, agent.memory), np.float32)})[0]
    output_names = [output.name for output in session.get_outputs()]
    outputs = dict(zip(output_names, session.run(None, inputs), strict=True))
    parts = [(outputs["/".join(map(str, path)) or "action"], part) for path, part in leaves(agent.action_space)]
    assert all(
        part.contains(action) or part.contains(action.astype(part.dtype)) for values, part in parts for action in values
    )
    flat = np.hstack([[spaces.flatten(part, action) for action in values] for values, part in parts])
    np.testing.assert_allclose(flat, actions(agent, agent), atol=1e-5)


@EACH_ROW
def test_callbacks_that_only_read_change_no_weight(row):
    def read(callback):
        first_obs = map_arrays(lambda part: part[:1], callback.locals["new_obs"])
        callback.model.predict(first_obs, action_masks=MASKS if callback.model.env_properties.is_masked else None)
        return callback.locals["rollout_buffer"].returns.sum()

    watching = RecordRewards()
    watched = train_new(row, [watching, AtRolloutEnd(read)])
    agent = trained(row)
    assert_same_weights(watched, agent)
    assert np.size(watching.rewards) == agent.num_timesteps * rows_per_copy(agent.env)


@pytest.mark.parametrize("row", [row for row in ROWS if not re.search("goals|limit|CNN", row)])
def test_the_agent_learns_from_rewards_that_a_callback_edits(row, monkeypatch):
    """A cost limit's penalty is in the buffer's rewards, and a CNN on noise amplifies the edit's rounding errors."""

    def negate(callback):
        callback.locals["rollout_buffer"].rewards *= -1

    def negated(self, action, step=Anything.step):
        observation, reward, *rest = step(self, action)
        return observation, -reward, *rest

    edited = train_new(row, AtRolloutEnd(negate))
    unedited = trained(row)
    monkeypatch.setattr(Anything, "step", negated)
    expected = train_new(row).policy.action_net.weight
    assert (edited.policy.action_net.weight - expected).norm() < 0.05 * (
        unedited.policy.action_net.weight - expected
    ).norm()


@EACH_ROW
def test_every_tensor_stays_on_a_simulated_gpu(row, tmp_path):
    with simulated_gpu():
        agent = train_new(row, device=DEVICE)
        assert all(map(is_on_device, agent.policy.state_dict().values()))
        on_device = actions(agent, agent)
        agent.save(tmp_path / "model")
    np.testing.assert_allclose(actions(TRPO.load(tmp_path / "model", device="cpu"), agent), on_device, atol=1e-4)


@EACH_ROW
def test_passing_the_defaults_explicitly_gives_the_same_weights(row):
    agent = trained(row)
    explicit = {
        name: value for name, value in agent.recipe if name != "provider_options" or "cg_max_steps" not in ROWS[row][1]
    }
    assert_same_weights(train_new(row, **explicit), agent)


@pytest.mark.parametrize("count", [2, 17])
def test_passing_any_one_default_explicitly_keeps_the_recipe(count, capsys):
    def build(**settings):
        return TRPO("MlpPolicy", Anything(VECTOR, spaces.Box(-1, 1, (count,))), seed=0, **settings)

    default_agent = build()
    documented = {
        name: field.default for name, field in Recipe.model_fields.items() if name not in ("n_envs", "provider_options")
    }
    for name, value in [*default_agent.recipe, *documented.items()]:
        explicit_agent = build(**{name: value})
        assert explicit_agent.recipe == default_agent.recipe, name
    assert capsys.readouterr() == ("", "")
