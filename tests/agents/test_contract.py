"""What holds for every critic, head, body and way of loading. A new feature joins by adding a row."""

import copy
import functools
import io

import numpy as np
import onnxruntime
import pytest
import torch
from driving import AtRolloutEnd, Watching
from gymnasium import spaces
from launch import read_checkpoint
from stable_baselines3.common.vec_env import VecNormalize
from torch.testing import assert_close
from toy_envs import ACTION_SPACES, OBSERVATION_SPACES, Anything, Reach

from curvrl.agents import TRPO
from curvrl.agents.files.documents import write_checkpoint
from curvrl.agents.recipe.settings import Recipe
from curvrl.envs import make_vec_env
from curvrl.envs.pool.spaces import leaf, leaves
from curvrl.envs.worlds.batches import each, stack
from curvrl.runs.policy import load_policy

pytestmark = pytest.mark.filterwarnings("ignore:A zip holds no replay", "ignore:The cost limit")
VECTOR = OBSERVATION_SPACES["vector"]
WIDE = spaces.Box(-0.3, 0.9, (2,))
NESTED = spaces.Dict({"view": spaces.Tuple([spaces.Discrete(3, start=2), VECTOR]), "truth": spaces.Box(0, 5, ())})
MIXED = spaces.Dict(
    {"a": spaces.Discrete(3), "b": WIDE, "c": spaces.Tuple([spaces.MultiBinary(2), spaces.Box(0, 4, (1,), int)])}
)
MASKS = [True, False, True]
SCORE = {"gradient": "score"}
PATHWISE = {"gradient": "pathwise", "replay_size": 1000, "batch_size": 16}
#: The environment's arguments, and the settings.
ROWS = {
    "quantities": ((VECTOR, WIDE), SCORE),
    "one choice, masked": ((VECTOR, ACTION_SPACES["discrete"], MASKS), SCORE),
    "choices from a dict": (
        (OBSERVATION_SPACES["dict"], ACTION_SPACES["multi-discrete"]),
        SCORE | {"provider": "kfac"},
    ),
    "switches": ((VECTOR, ACTION_SPACES["multi-binary"]), SCORE),
    "an image": (
        (OBSERVATION_SPACES["image"], ACTION_SPACES["discrete"]),
        {"policy_kwargs": {"features_extractor_kwargs": {"features_dim": 4}}, "cg_max_steps": 1},
    ),
    "state-dependent noise": ((VECTOR, WIDE), {"use_sde": True}),
    "mixed and masked, from a nest": ((NESTED, MIXED, MASKS), {"critic_only": ["truth"]}),
    "a memory": ((NESTED, MIXED), {"memory": 4, "critic_only": ["truth"], "cg_max_steps": 2}),
    "a limit, in a VecNormalize": ((VECTOR, WIDE), SCORE | {"cost_limit": 2}),
    "pathwise quantities": ((NESTED, WIDE), PATHWISE | {"critic_only": ["truth"], "n_critics": 2}),
    "pathwise choice, masked": ((VECTOR, ACTION_SPACES["discrete"], MASKS), PATHWISE),
    "pathwise with goals": (None, PATHWISE),
    "pathwise with a limit, by kfac": ((VECTOR, WIDE), PATHWISE | {"cost_limit": 2, "critic_provider": "kfac"}),
    "a value critic by ekfac": ((VECTOR, WIDE), SCORE | {"critic_provider": "ekfac"}),
}
EACH_ROW = pytest.mark.parametrize("row", ROWS)


def environment(row):
    make = Reach if ROWS[row][0] is None else functools.partial(Anything, *ROWS[row][0])
    env = make_vec_env(make, 2 if "pathwise" not in row else 16, 0, workers=1)
    return VecNormalize(env) if "VecNormalize" in row else env


def made(row, **changes):
    layers = {} if "image" in row else {"actor_layers": (6,), "critic_layers": (6,)}
    return TRPO(
        "CnnPolicy",
        environment(row),
        **{"n_steps": 16, "n_critic_updates": 2, "seed": 0} | layers | ROWS[row][1] | changes,
    )


def learned(row, callback=None, **changes):
    agent = made(row, **changes)
    return agent.learn(3 * agent.n_steps * agent.n_envs, callback)


trained = functools.cache(learned)


def probe(agent):
    space = copy.deepcopy(agent.surroundings.raw_space)
    space.seed(0)
    masks = {"action_masks": np.tile(MASKS, (9, 1))} if agent.surroundings.is_masked else {}
    return stack(space, [space.sample() for _ in range(9)], 9), masks


def actions(predictor, agent, is_raw=False):
    """With a row for each observation. With a memory, those of a second step."""
    raw, masks = probe(agent)
    seen = raw if is_raw else agent.trainer.policy.seen(raw)
    state = predictor.predict(seen, deterministic=True, **masks)[1]
    found = predictor.predict(seen, state, deterministic=True, **masks)[0]
    return np.array([spaces.flatten(agent.action_space, own) for own in found])


def assert_same_weights(one, other):
    assert_close(one.policy.state_dict(), other.policy.state_dict(), atol=0, rtol=0)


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


@EACH_ROW
@pytest.mark.parametrize("way", [as_zip, as_stream, as_checkpoint])
def test_it_is_saved_whole_and_goes_on(row, way, tmp_path):
    agent = trained(row)
    before = agent.state_dict()
    loaded = TRPO.load(way(agent, tmp_path), environment(row))
    for own in (agent, loaded):  # so saving changed nothing either
        np.testing.assert_equal(plain(own.state_dict() | {"replayed": 0}), plain(before | {"replayed": 0}))
    assert loaded.recipe == agent.recipe
    np.testing.assert_array_equal(actions(loaded, agent), actions(agent, agent))
    loaded.learn(before["steps"], reset_num_timesteps=False)
    assert loaded.trainer.updates == 6 and not torch.equal(
        loaded.policy.action_net.weight, agent.policy.action_net.weight
    )


def plain(node):
    if isinstance(node, dict):
        return {key: plain(own) for key, own in node.items()}
    return (
        [plain(own) for own in node]
        if isinstance(node, list | tuple)
        else node.numpy()
        if torch.is_tensor(node)
        else node
    )


@EACH_ROW
def test_a_zip_holds_no_pickle_and_acts_on_raw_observations(row, tmp_path):
    agent = trained(row)
    agent.save(tmp_path / "model.ckpt")  # a name under which none is written or read
    assert "model" in read_checkpoint(tmp_path / "model.ckpt")
    np.testing.assert_allclose(
        actions(load_policy(tmp_path / "model.ckpt"), agent, True), actions(agent, agent), atol=1e-5
    )


@EACH_ROW
@pytest.mark.parametrize("way", [as_zip, lambda agent, _: agent.get_parameters()], ids=["a file", "a dictionary"])
def test_set_parameters_takes_every_network(row, way, tmp_path):
    agent = trained(row)
    other = made(row, seed=1)
    other.set_parameters(way(agent, tmp_path))
    assert_same_weights(other, agent)


@EACH_ROW
def test_the_exported_file_gives_predicts_actions(row, tmp_path):
    agent = copy.copy(trained(row))
    agent.export(tmp_path / "policy.onnx")
    session, (raw, masks) = onnxruntime.InferenceSession(tmp_path / "policy.onnx"), probe(agent)
    inputs = {
        "/".join(map(str, path)) or "observation": leaf(raw, path)
        for path, _ in leaves(agent.surroundings.raw_space)
        if path != ("truth",)
    } | masks
    if agent.memory:
        inputs["state"] = session.run(["next_state"], inputs | {"state": np.zeros((9, agent.memory), np.float32)})[0]
    found = dict(zip((own.name for own in session.get_outputs()), session.run(None, inputs), strict=True))
    parts = [(found["/".join(map(str, path)) or "action"], part) for path, part in leaves(agent.action_space)]
    assert all(part.contains(own) or part.contains(own.astype(part.dtype)) for values, part in parts for own in values)
    flat = np.hstack([[spaces.flatten(part, own) for own in values] for values, part in parts])
    np.testing.assert_allclose(flat, actions(agent, agent), atol=1e-5)


@EACH_ROW
def test_callbacks_that_only_read_change_no_weight(row):
    def look(own):
        own.model.predict(
            each(lambda part: part[:1], own.locals["new_obs"]),
            action_masks=MASKS if own.model.surroundings.is_masked else None,
        )
        return own.locals["rollout_buffer"].returns.sum()

    assert_same_weights(learned(row, [watching := Watching(), AtRolloutEnd(look)]), agent := trained(row))
    assert np.size(watching.rewards) == agent.num_timesteps


@pytest.mark.parametrize("row", [row for row in ROWS if "goals" not in row and "limit" not in row])
def test_a_callbacks_edit_to_the_rewards_is_what_is_learned_from(row, monkeypatch):
    """With a limit, the buffer's rewards hold the cost's penalty too."""

    def negate(own):
        own.locals["rollout_buffer"].rewards *= -1

    def negated(self, action, step=Anything.step):
        observation, reward, *rest = step(self, action)
        return observation, -reward, *rest

    edited = learned(row, AtRolloutEnd(negate))
    plain = trained(row)
    monkeypatch.setattr(Anything, "step", negated)
    wanted = learned(row).policy.action_net.weight
    assert (edited.policy.action_net.weight - wanted).norm() < 0.05 * (plain.policy.action_net.weight - wanted).norm()


@EACH_ROW
def test_the_defaults_spelled_out_give_the_same_weights(row):
    agent = trained(row)
    spelled = {
        name: value for name, value in agent.recipe if name != "provider_options" or "cg_max_steps" not in ROWS[row][1]
    }
    assert_same_weights(learned(row, **spelled), agent)


@pytest.mark.parametrize("count", [2, 17])
def test_no_single_default_changes_the_agent(count, capsys):
    def agent(**settings):
        return TRPO("MlpPolicy", Anything(VECTOR, spaces.Box(-1, 1, (count,))), seed=0, **settings)

    usual = agent()
    documented = {
        name: field.default for name, field in Recipe.model_fields.items() if name not in ("n_envs", "provider_options")
    }
    for name, value in [*usual.recipe, *documented.items()]:
        other = agent(**{name: value})
        assert other.recipe == usual.recipe, name
    assert capsys.readouterr() == ("", "")
