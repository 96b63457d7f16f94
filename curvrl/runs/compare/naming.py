"""The environment, method and seed of a run: from its settings, or else from its folder's name."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from curvrl.common.settings import flat_settings
from curvrl.errors import UserError
from curvrl.runs.compare.curves import Curve
from curvrl.runs.run.config import PLACEMENT
from curvrl.runs.run.config_file import read_settings
from curvrl.runs.run.folder import CONFIG, STATUS

UNNAMED = "unnamed environment"
_NOT_THE_METHOD = {"env", "algo", "provider", "seed", "eval_every", "eval_episodes", "keep_every", "log_info"}
_NOT_THE_METHOD |= {*PLACEMENT, "env_id", "gym_id", "exp_name", "track", "cuda", "capture_video", "save_model"}
_SCHEDULES = ("anneal", "final_gamma", "final_std_ratio", "adapt_horizon")
_SB3_ALGORITHM = re.compile(r"A2C|ARS|CrossQ|DDPG|(QR)?DQN|(Maskable|Recurrent)?PPO|SAC|TD3|TQC|TRPO|NPG")
_CLEANRL_NAME = re.compile(r"(?P<env>.+?)__(?P<method>.+)__(?P<seed>\d+)__\d[\d_-]*")
_SEED = re.compile(r"(?<![a-z])seed[-_= ]?(\d+)", re.IGNORECASE)
_LAST_NUMBER = re.compile(r"(?P<stem>|.*_)(?P<number>\d+)")
_ENV = re.compile(r"(?<![A-Za-z0-9])(?:[A-Z][a-z][A-Za-z0-9]*(?:-[A-Za-z0-9]+)*?|[A-Za-z][A-Za-z0-9]*)-v\d+")


@dataclass
class Run:
    curve: Curve
    env: str
    method: str
    #: None if only a counter, such as the 2 in SB3's PPO_2, tells the run from the method's other runs.
    seed: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)


def from_config(curve: Curve, notes: list[str]) -> Run | None:
    """Name a curvrl run from its config file. Returns None if the folder has no usable config."""
    path = curve.folder / CONFIG
    settings = {}
    try:
        settings = read_settings(path) if path.exists() else {}
    except UserError as error:
        notes.append(f"{str(error).rstrip('.')}. The run is named after its folder.")
        return None
    if not all(isinstance(settings.get(name), str) for name in ("env", "algo", "provider")):
        if (curve.folder / STATUS).exists():
            notes.append(f"{path} is missing or incomplete. The run is named after its folder.")
        return None
    seed = settings["seed"] if isinstance(settings.get("seed"), int) else None
    settings.pop("code", None)
    if not any(map(settings.get, _SCHEDULES)):  # without a schedule, a short run is the start of a long one
        settings.pop("steps", None)
    return Run(curve, settings["env"], f"{settings['algo']} {settings['provider']}", seed, flat_settings(settings))


def from_names(curves: Sequence[Curve], base: Path, known_envs: Collection[str], default_env: str | None) -> list[Run]:
    """Name runs from their folders, such as SB3's `CartPole-v1/PPO_2` and CleanRL's `Hopper-v5__ppo__1__1700000000`."""
    numbers = defaultdict(set)
    for curve in curves:
        if numbered := _LAST_NUMBER.fullmatch(curve.folder.name):
            numbers[curve.folder.parent, numbered["stem"]].add(int(numbered["number"]))
    counter_stems = {key for key, suffixes in numbers.items() if _is_count(key[1], suffixes)}
    runs = []
    for curve in curves:
        folder = curve.folder
        parts = list(folder.relative_to(base).parts) or [folder.name]
        if cleanrl := _CLEANRL_NAME.fullmatch(folder.name):
            env = curve.settings.get("env_id", cleanrl["env"])
            method = _method_name([*parts[: -1 - env.count("/")], cleanrl["method"]], env)
            runs.append(Run(curve, _match_known_env(env, known_envs), method, int(cleanrl["seed"]), curve.settings))
            continue
        if (numbered := _LAST_NUMBER.fullmatch(folder.name)) and (folder.parent, numbered["stem"]) in counter_stems:
            is_seed = _SEED.search(folder.name[-len(numbered["number"]) - 5 :])  # with room for "seed_" before it
            if not is_seed:
                parts[-1] = numbered["stem"]
        # Unless it has a capital, `name-v2` is as likely a version of the project or of the method.
        env_ids = [name for name in _ENV.findall(folder.as_posix()) if not name.islower()]
        env_ids = env_ids or [name for name in _ENV.findall("/".join(parts)) if default_env in (None, name)]
        env = _match_known_env(env_ids[-1], known_envs) if env_ids else default_env or UNNAMED
        seeds = _SEED.findall("/".join(parts))
        method = _method_name([_SEED.sub("", part) for part in parts], env_ids[-1] if env_ids else "") or base.name
        runs.append(Run(curve, env, method, int(seeds[-1]) if len(set(seeds)) == 1 else None))
    return runs


def add_differences(runs: Sequence[Run]) -> None:
    """Add to each method's name the settings that differ from those of other runs in its environment."""

    def peers(run: Run, name: str) -> tuple[str, str]:
        """Return the key of the runs among which this setting is compared."""
        # Provider options are compared only within a provider, and CleanRL's settings only within a script.
        is_shared = "algo" in run.settings and not name.startswith("provider_options.")
        return run.env, "" if is_shared else run.settings.get("provider", run.method)

    values: dict[tuple[tuple[str, str], str], list[str]] = defaultdict(list)
    peer_counts: dict[tuple[str, str], int] = defaultdict(int)
    for run in runs:
        for key in {peers(run, name) for name in ("", "provider_options.")} if run.settings else ():
            peer_counts[key] += 1
        for name, value in run.settings.items():
            values[peers(run, name), name].append(repr(value))
    differs = {key for key, reprs in values.items() if len(set(reprs)) > 1}

    def is_shown(run: Run, name: str) -> bool:
        key = peers(run, name), name
        # A setting that is turned off is the same as one that an older release did not have.
        is_rare = len(values[key]) < peer_counts[key[0]] and ("." in name or bool(run.settings[name]))
        return name not in _NOT_THE_METHOD and (key in differs or is_rare)

    shown_settings = [[name for name in sorted(run.settings) if is_shown(run, name)] for run in runs]
    full_names = defaultdict(set)
    for name in {name for names in shown_settings for name in names}:
        full_names[name.rpartition(".")[2]].add(name)
    short_names = {
        name: last_part if len(names) == 1 else name for last_part, names in full_names.items() for name in names
    }
    for run, names in zip(runs, shown_settings, strict=True):
        run.method = " ".join([run.method, *(f"{short_names[name]}={run.settings[name]}" for name in names)])


def _is_count(stem: str, numbers: set[int]) -> bool:
    """Whether these numbers at the end of a name count runs, as in `PPO_3`, or may be a setting, as in `batch_64`."""
    is_unbroken = min(numbers) <= 1 and max(numbers) - min(numbers) < len(numbers)
    return is_unbroken or bool(_SB3_ALGORITHM.fullmatch(stem.rstrip("_")) and max(numbers) < 32 + len(numbers))


def _match_known_env(env: str, known_envs: Collection[str]) -> str:
    """Return the one known id that is `env` with a module or namespace, which folder names lack; otherwise `env`."""
    matches = [known for known in known_envs if re.fullmatch(rf"(.*[:/])?{re.escape(env)}", known)]
    return matches[0] if len(matches) == 1 else env


def _method_name(parts: Sequence[str], env: str) -> str:
    """Join the parts of a path into a method's name, without the environment's id."""
    return " ".join(filter(None, (part.replace(env, "").strip("_-. ") for part in parts)))
