"""Migrates files of earlier formats, and SB3's, to the current format.

No other module knows the old formats, and no value here may change: the values define what old files mean.

A document has the `config` of the recipe and of a run, the `agent`'s state, and for a zip the `model`'s own arguments.
A migrated one also has its original config under `written`, which is what the run's folder lists.
Reading a config must not load torch, so whatever needs torch is imported where it is used.
"""

import itertools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from curvrl.agents.recipe.settings import Recipe
from curvrl.errors import require

#: What a file of format 1, or of SB3's own algorithms, means by each setting that it lacks.
_FORMAT_1: dict[str, Any] = {
    **{
        "provider": "adacurv-adam",
        "gradient": "score",
        "batch_size": 256,
        "n_critic_updates": 10,
        "actor_activation": "tanh",
    },
    **dict.fromkeys(("preset", "final_gamma", "final_std_ratio", "critic_activation")),
    **dict.fromkeys(("anneal", "stagger", "adapt_horizon", "adapt_noise", "normalize", "scale_actions"), False),
    **dict.fromkeys(("bound_coef", "overlap", "noise_correlation", "critic_weight_decay"), 0.0),
    **{"reused_rollouts": 0, "fisher_share": 1.0},
}
#: A run folder's config lists all of `_SPELLED_OUT`, which a typed one never does. Format 1 has none of `_SINCE_2`.
_SPELLED_OUT = {
    "preset",
    "line_search_max_iter",
    "sde_sample_freq",
    "critic_weight_decay",
    "normalize",
    "workers",
    "device",
}
_SINCE_2 = {"gradient", "overlap", "stagger", "scale_actions", "fisher_share"}
_DROPPED_SCHEDULE_KEYS = ("persistence", "guidance", "reward_changes", "first_fall", "has_set_off", "time_limit")
_ATTRIBUTES = ("verbose", "tensorboard_log", "planned_steps", "_stats_window_size")
_NON_USER_ATTRIBUTES = (
    "observation_space",
    "action_space",
    "num_timesteps",
    "seed",
    "start_time",
    "action_noise",
    "parameters",
    "lr_schedule",
    "ep_info_buffer",
    "ep_success_buffer",
    "vf_coef",
    "max_grad_norm",
    "cg_damping",
    "cg_max_steps",
)


def migrate_config(values: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the settings that a run's config of format 1 implies. Any other config is returned unchanged."""
    is_format_1 = values.keys() >= _SPELLED_OUT and values.keys().isdisjoint(_SINCE_2)
    return {**_FORMAT_1, **values} if is_format_1 else dict(values)


def migrate(
    version: int | None, document: dict[str, Any], spaces_of: Callable[[dict[str, Any]], list[Any]]
) -> dict[str, Any]:
    """Convert a document to the current format. `version` is None for SB3's layout.

    `spaces_of(config)` returns the encoded spaces, which a checkpoint of format 1 lacks.
    """
    if version is None:
        version = 2
        document = _from_sb3_layout(document)
    if version == 1:
        document = _from_format_1(document, spaces_of)
    if version < 3:
        document = _from_format_2(document)
    return _from_format_3(document) if version < 4 else document


def _from_sb3_layout(data: dict[str, Any]) -> dict[str, Any]:
    """Convert a zip of format 1 or 2, or one of SB3's own, to a document of format 2."""
    from curvrl.agents.acting.space_codec import encode_space
    from curvrl.agents.files.archive import Pickled

    parameters = data["parameters"]
    saved_state = vars(data.get("_state", Pickled))
    is_format_2 = data.get("_format_version") == 2
    spaces = [data.get("_env_space") or data["observation_space"], data["action_space"]]
    require(not any(isinstance(space, Pickled) for space in spaces), "This model's spaces are not Gymnasium's own.")
    config = {name: data[name] for name in Recipe.model_fields if name in data} | {"seed": data.get("seed")}
    if not is_format_2:
        action_size = math.prod(spaces[1].shape) if hasattr(spaces[1], "low") else 1
        layers = () if "features_extractor.cnn.0.weight" in parameters["policy"] else (64, 64)
        options = {"damping": data.get("cg_damping"), "max_steps": data.get("cg_max_steps")}
        options = {name: value for name, value in options.items() if value is not None} | (
            data.get("provider_options") or {}
        )
        config = (
            _FORMAT_1
            | {"actor_layers": layers, "critic_layers": layers, "log_std_init": -0.0 if data["use_sde"] else -0.5}
            | config
        )
        config |= {
            "gamma": data.get("_first_gamma", data["gamma"]),
            "target_kl": data.get("target_kl") or 0.01 * action_size,
        }
        if isinstance(name := config["provider"], str) and ":" not in name:
            betas = {"beta1": 0.2, "beta2": 0.2} if name.startswith("adacurv") and hasattr(spaces[1], "low") else {}
            options = {"damping": round(0.1 * action_size, 6)} | betas | options
        config |= {"provider_options": options, "normalize_observations": False}
    if n_envs := data.get("_own_worlds"):
        config |= {"n_envs": n_envs, "n_steps": data["n_steps"] // n_envs}
    arguments = data["policy_kwargs"]
    if isinstance(arguments, dict):
        arguments.pop("device", None)
    model = {
        name: data.get(name)
        for name in ("policy_class", "policy_kwargs", "rollout_buffer_class", "rollout_buffer_kwargs")
    }
    is_ours = "provider" in data
    extra = [
        name for name in data if is_ours and name[0] != "_" and name not in (*_NON_USER_ATTRIBUTES, *config, *model)
    ]
    model |= {
        "makes_worlds": bool(n_envs),
        "attributes": {name: data[name] for name in (*_ATTRIBUTES, *extra) if name in data},
    }
    if getattr(model["rollout_buffer_class"], "__name__", "") in ("RolloutBuffer", "DictRolloutBuffer"):
        model["rollout_buffer_class"] = None
    buffers: list[Any] = [
        buffer if isinstance(buffer := data.get(name), list | tuple) or hasattr(buffer, "maxlen") else ()
        for name in ("ep_info_buffer", "ep_success_buffer")
    ]
    state = {
        **{"critic": {}, "returns": None, "course": {}, "masked": False},
        "provider": parameters.get("_provider_state"),
        **(saved_state if "_state" in data else {}),
        "policy": parameters["policy"],
        "critic_optimizer": parameters["policy.optimizer"],
        "spaces": [encode_space(space) for space in spaces],
        "steps": data["num_timesteps"],
        "updates": data.get("_n_updates", 0),
        "episodes": list(buffers[0]),
        "successes": list(buffers[1]),
        "outer": data.get("_outer_statistics", {} if data.get("_last_original_obs") is None else None),
    }
    require(
        not isinstance(data.get("_state"), Pickled), "This model's provider keeps more than tensors and plain values."
    )
    return {"config": config, "agent": state, "model": model}


def _from_format_1(document: dict[str, Any], spaces_of: Callable[[dict[str, Any]], list[Any]]) -> dict[str, Any]:
    """Convert format 1, which kept the observation statistics outside the policy, to format 2."""
    from curvrl.agents.policy import normaliser

    config = _FORMAT_1 | {"normalize_observations": document["config"]["normalize"]} | document["config"]
    state = dict(document["agent"])
    statistics = state.pop("statistics", None) or {}
    if observed := [part for name, part in statistics.items() if name != "returns"]:
        mean, var = (np.concatenate([np.ravel(part[column]) for part in observed]) for column in (0, 1))
        state["policy"] = state["policy"] | normaliser.in_policy(normaliser.statistics(mean, var, observed[0][2]))
    state |= {
        "episodes": [{"r": total, "l": length} for total, length in state["episodes"]],
        "spaces": spaces_of(config),
    }
    return document | {
        "config": config,
        "agent": state | {"returns": statistics.get("returns"), "course": {}, "critic": {}, "masked": False},
    }


def _from_format_2(document: dict[str, Any]) -> dict[str, Any]:
    """Convert format 2 to format 3."""
    from curvrl.agents.acting.space_codec import decode_space
    from curvrl.agents.policy.moments import Moments

    config = dict(document["config"])
    old = document["agent"]
    space = decode_space(old["spaces"][0])
    weights = dict(old["policy"])
    returns = old["returns"]
    q = old["critic"]
    widen_statistics(weights, space)
    config["normalize_observations"] = any(".normaliser." in name for name in weights)
    # Values were in units of the returns' spread, or of the first rewards for Q. They stay so until training goes on.
    unit: float | None
    if returns and returns[2] >= 1:
        unit = math.sqrt(returns[1] + 1e-8)
    elif old["updates"]:
        unit = 1.0
    else:
        unit = None
    sums = Moments.of(returns[2], np.ravel(returns[0]), np.ravel(returns[1])) if returns else Moments(1)
    critic: dict[str, Any] = {"unit": unit, "rewards": Moments(1).state_dict(), "sums": sums.state_dict()}
    optimizer = old["critic_optimizer"]
    if q:
        scale, weight = q["numbers"]
        critic |= {
            "unit": scale and 1 / scale,
            "entropy_weight": weight / (scale * unit if scale and unit else 1),
            "most_entropy": 1.0,
            "anchor": [0, 0],
            "unpaid_rows": 0,
            "sharpness": 1.0,
        }
        weights = weights | _twin_weights(q)
        optimizer = _twin_optimizer(q["optimizer"])
        epochs = config["n_critic_updates"] * config["batch_size"] / (config["n_envs"] * config["n_steps"])
        config |= {"gae_lambda": None, "n_critic_updates": math.ceil(epochs)}
    else:
        config |= {"replay_size": 1_000_000, "target_entropy": -1.0}
    horizon = {name: value for name, value in old.get("horizon", {}).items() if name != "ending_age"}
    if measured := horizon.pop("short_lambda", None):
        config["gae_lambda"] = measured
    schedule = {**old["course"], "horizon": horizon, "limit": {}}
    schedule["first_log_std"] = config["log_std_init"] or 0.0
    if isinstance(arguments := document.get("model", {}).get("policy_kwargs"), dict):
        schedule["first_log_std"] = arguments.get("log_std_init", schedule["first_log_std"])
    state = {
        **{name: old[name] for name in ("provider", "updates", "spaces", "episodes", "successes")},
        **{"format": 3, "policy": weights, "critic_optimizer": optimizer, "critic": critic, "course": schedule},
        **{"observations": None, "is_waiting": False, "first_sizes": {}, "replayed": q.get("replayed", 0)},
        "steps": document.get("steps", old.get("steps")),
        "surroundings": {
            "is_masked": old["masked"],
            "outer": _vec_normalize_statistics(old.get("outer", {}), space),
            "actions": {"unknown": True} if config.get("wrappers") else None,
        },
    }
    return document | {"config": config, "agent": state, "written": document["config"]}


def _from_format_3(document: dict[str, Any]) -> dict[str, Any]:
    """Convert format 3 to format 4. Its Q networks stay without auxiliary heads, and keep torch's optimizer."""
    from curvrl.agents.acting.space_codec import decode_space
    from curvrl.envs.pool.spaces import ActionParts

    config: dict[str, Any] = dict(document["config"]) | {"critic_provider": None, "critic_provider_options": {}}
    state: dict[str, Any] = dict(document["agent"]) | {"format": 4}
    schedule = state.pop("course")
    state["scheduler"] = {name: value for name, value in schedule.items() if name not in _DROPPED_SCHEDULE_KEYS} | {
        "has_failed": bool(schedule.get("first_fall")),
        "rewards_differ": bool(schedule.get("guidance")),
    }
    state["learner"] = critic = state.pop("critic")
    if "is_fitted" in state["policy"]:
        is_discrete = ActionParts(decode_space(state["spaces"][1])).n_continuous == 0
        config |= {"novelty_coef": 0.0, "dynamics_coef": 0.0, "tau": 0.02 if is_discrete else 0.1}
        state["policy"] = _normalised_q(state["policy"], critic, was_fitted=bool(state["critic_optimizer"]["state"]))
        state["first_sizes"] = {_q_name(name): size for name, size in state["first_sizes"].items()}
        state["learner"] = {
            "entropy_coefficient": 1 / critic["sharpness"] if is_discrete else critic["entropy_weight"],
            "most_entropy": critic["most_entropy"],
            "cloning": {"is_active": critic["anchor"][1] > 0, "fade_start": 0, "inherited": None},
            "td_noise": 0.0,
            "q_variance": 0.0,
        }
    elif config.get("n_critic_updates") is None:
        config["n_critic_updates"] = 10
    return {"written": document["config"]} | document | {"config": config, "agent": state}


def _q_name(name: str) -> str:
    """Return the current name of a Q network's weight of format 3. Other names are unchanged."""
    match = re.fullmatch(r"q(_target)?\.(\d+)\.(.*)", name)
    return f"critic{match[1] or ''}.networks.{match[2]}.layers.{match[3]}" if match else name


def _normalised_q(old: dict[str, Any], critic: dict[str, Any], was_fitted: bool) -> dict[str, Any]:
    """Convert format 3's Q networks, whose outputs were in reward units, to normalised ones with the same Q values."""
    import torch

    from curvrl.agents.policy.moments import Moments

    sums = Moments(1)
    sums.load_state_dict(critic["sums"])
    unit = critic["unit"] or 1.0
    spread = math.sqrt(sums.var[0])
    offset, scale = (float(sums.mean[0]) / unit, spread / unit) if was_fitted and spread else (0.0, 1.0)
    last_layer = max(int(name.split(".")[2]) for name in old if name.startswith("q."))
    weights = {}
    for name, value in old.items():
        if re.fullmatch(rf"q(_target)?\.\d+\.{last_layer}\.(weight|bias)", name):
            value = (value - offset if name.endswith("bias") else value) / scale
        weights[_q_name(name)] = value
    # A second network was a copy of the first until it came into use.
    count = len({name.split(".")[1] for name in old if name.startswith("q.")})
    uses_all = was_fitted and not torch.equal(old["q.0.0.weight"], old[f"q.{count - 1}.0.weight"])
    n_active = torch.tensor(count if uses_all else 1)
    units = {"value_units.offset": torch.tensor(offset), "value_units.scale": torch.tensor(scale)}
    return weights | units | {"critic.n_active": n_active, "critic_target.n_active": n_active.clone()}


def widen_statistics(weights: dict[str, Any], space: Any) -> None:
    """Convert format 2's observation statistics in `weights`, in place, to cover every part that is not an image.

    Format 2 measured only the parts that are a Box, added 1e-8 to each variance, and began with a count of 1e-4.
    """
    import torch
    from gymnasium import spaces

    from curvrl.agents.policy.normaliser import keyed
    from curvrl.agents.policy.spaces import fits_cnn

    parts = [part for _, part in keyed(space) if not fits_cnn(part)]
    is_box = torch.tensor(
        [isinstance(part, spaces.Box) for part in parts for _ in range(spaces.flatdim(part))], dtype=torch.bool
    )
    for name, value in weights.items():
        if name.endswith((".normaliser.mean", ".normaliser.var")):
            is_var = name.endswith("var")
            fill = 1.0 if is_var else 0.0
            epsilon = 1e-8 if is_var else 0.0
            weights[name] = value.new_full(is_box.shape, fill).masked_scatter(is_box, value + epsilon)
        elif name.endswith(".normaliser.count"):
            weights[name] = value * (value >= 1)


def _vec_normalize_statistics(statistics: dict[str, Any] | None, space: Any) -> dict[str, Any] | None:
    """Split format 2's single vector of a VecNormalize's statistics by observation key.

    `statistics` is {} if there was no VecNormalize, and None if there was one whose statistics were not saved.
    """
    from curvrl.agents.policy.normaliser import keyed

    if statistics == {}:
        return None
    observations = {}
    start = 0
    for key, part in keyed(space) if statistics else ():
        if hasattr(part, "low") and statistics:
            place = slice(start, start + part.low.size)
            start += part.low.size
            observations[key] = [
                statistics["mean"][place].numpy(),
                statistics["var"][place].numpy(),
                float(statistics["count"]),
            ]
    clip = float(statistics["clip"]) if statistics else 10.0
    return {"observations": observations or None, "returns": None, "clip": clip, "epsilon": 1e-8, "frames": 1}


def _twin_parts(stacked: list[Any]) -> list[tuple[str, Any]]:
    """Name format 2's twin Q tensors: all weights, then all biases, each transposed and stacked for both networks."""
    depth = len(stacked) // 2
    return [
        (
            f"{twin}.{3 * layer}.{kind}",
            stacked[layer][twin].T.contiguous() if kind == "weight" else stacked[depth + layer][twin, 0],
        )
        for twin, layer, kind in itertools.product(range(2), range(depth), ("weight", "bias"))
    ]


def _twin_weights(q: dict[str, Any]) -> dict[str, Any]:
    weights = {
        f"{new}.{name}": value
        for old, new in (("q", "q"), ("target", "q_target"))
        for name, value in _twin_parts(list(q[old].values()))
    }
    return weights | {"is_fitted": weights["q.0.0.bias"].new_zeros(())}


def _twin_optimizer(old: dict[str, Any]) -> dict[str, Any]:
    states = list(old["state"].values())
    (group,) = old["param_groups"]
    moments = (
        [moment for _, moment in _twin_parts([state[name] for state in states])] for name in ("exp_avg", "exp_avg_sq")
    )
    new = [
        {"step": states[0]["step"].clone(), "exp_avg": mean, "exp_avg_sq": square}
        for mean, square in zip(*moments, strict=True)
    ]
    group = group | {"params": list(range(2 * len(group["params"]))), "decoupled_weight_decay": True, "fused": None}
    return {"state": dict(enumerate(new)), "param_groups": [group]}


def migrate_replay(rows: np.ndarray, n_envs: int, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Convert format 2's replay rows, which held discounted sums of up to three rewards, to one-step transitions.

    In format 2 the rows of a rollout's steps came before the rows of its last observations.
    """
    size = math.prod(shape)
    sums = rows[:, -3].astype(float)
    discounts = rows[:, -2]
    reaches = rows[:, -1].astype(int)
    rewards = np.zeros(len(rows), np.float32)
    gaps = np.zeros(len(rows), np.int32)
    terminated = np.zeros(len(rows), bool)
    edges = np.flatnonzero(np.diff(rows[:, size:].any(1), prepend=False, append=False))
    for start, end in edges.reshape(-1, 2).tolist():
        places = np.arange(end - (end - start) // n_envs * n_envs, end).reshape(-1, n_envs)
        following = places + reaches[places]
        spans = np.minimum(reaches[places] // n_envs, len(places))
        for step in reversed(range(len(places))):  # a time limit's last observation lies further on
            continues = following[step] == following[step + 1] if step + 1 < len(places) else np.zeros(n_envs, bool)
            spans[step] = np.where(
                following[step] < end + n_envs, spans[step], 1 + continues * spans[(step + 1) % len(places)]
            )
        gamma = float((discounts[places] ** (1 / np.maximum(spans, 1))).max(initial=0)) or 0.99
        for step in reversed(range(len(places))):
            later = sum(gamma**k * (spans[step] > k) * rewards[places[min(step + k, len(places) - 1)]] for k in (1, 2))
            rewards[places[step]] = sums[places[step]] - later
        gaps[places] = np.where(spans == 1, reaches[places], n_envs * (spans > 0))
        terminated[places] = (spans == 1) & (discounts[places] == 0)
    steps = {"actions": rows[:, size:-3], "rewards": rewards, "gaps": gaps, "terminated": terminated}
    return steps | {"observations": rows[:, :size].reshape(-1, *shape), "states": rows[:, :0], "log_probs": 0 * rewards}


def moved_name(name: str) -> Any:
    """Return the object for a name in a file that SB3's `policy.save` wrote with version 0.2."""
    from curvrl.agents.models.optimizers import Adam
    from curvrl.agents.policy import building, normaliser

    def normalising(extractor_class: Any, space: Any, **arguments: Any) -> Any:
        extractor = normaliser.normalising(extractor_class, space, **arguments)

        def widen(_: Any, weights: dict[str, Any], prefix: str, *__: Any) -> None:
            extractor_weights = {name: value for name, value in weights.items() if name.startswith(prefix)}
            widen_statistics(extractor_weights, space)
            weights.update(extractor_weights)

        extractor.register_load_state_dict_pre_hook(widen)
        return extractor

    return {"Adam": Adam, "TwoActivations": building.TwoActivations, "normalising": normalising}[name]
