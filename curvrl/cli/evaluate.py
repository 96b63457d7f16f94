"""Measure a saved policy's raw returns, with its deterministic actions."""

import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveInt

from curvrl.cli.display import stdout_kept_clean
from curvrl.cli.parser import Parser
from curvrl.common.settings import Settings
from curvrl.envs.source import Source, trust_env
from curvrl.errors import require


class _Request(Settings):
    path: Path
    """A run folder, whose latest checkpoint is used, a checkpoint such as its best.ckpt, or a saved zip."""
    env: str | None = None
    """The environment, in place of the run's own. A zip needs one."""
    env_options: dict[str, Any] = Field(default_factory=dict)
    """Arguments of the environment, over those of the run."""
    wrappers: tuple[str | dict[str, dict[str, Any]], ...] | None = None
    """Wrappers, in place of the run's own."""
    opponent: str | None = None
    """In a turn-based game: random, which is the default, a run or a saved model, or module:NAME of a player."""
    episodes: PositiveInt = 10
    """Episodes to play."""
    seed: NonNegativeInt = 0
    """Chooses the episodes. No seed repeats those of training."""
    video: Path | None = None
    """Also film the policy, into an .mp4 or .gif file."""
    watch: bool = False
    """Also play the episodes in a window, at real speed."""


def run(arguments: Sequence[str]) -> int:
    parser = Parser("curvrl evaluate", __doc__)
    parser.add_settings(_Request, positional="path")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    given = parser.read(arguments)
    as_json = given.pop("json", False)
    request = _Request.parse(given)
    video = request.video
    require(video is None or video.suffix.lower() in (".mp4", ".gif"), "The video's name must end in .mp4 or .gif.")

    with stdout_kept_clean():
        from curvrl.runs.policy import open_model
        from curvrl.runs.run import evaluation
        from curvrl.runs.run.players import open_opponent

        trust_env(given)
        agent, saved = open_model(request.path)
        source = _environment(saved, request, agent.env_properties.action_repeat)
        opponent = open_opponent(request.opponent, agent) if request.opponent else None
        if request.watch:
            evaluation.require_display()
        # Another environment, or the same with other options, may be a real device that takes one connection.
        is_as_trained = request.env is None and not request.env_options and request.wrappers is None
        count = evaluation.copies_for(agent, request.episodes) if is_as_trained else 1
        with closing(evaluation.make_eval_env(source, count, request.seed)) as env:
            if video:
                evaluation.require_render_mode(env, source, "rgb_array")
            if request.watch:
                evaluation.require_render_mode(env, source, "human")
            result = evaluation.evaluate_in(env, agent, source, request.episodes, request.seed, opponent)
        if video:
            evaluation.record_video(agent, source, request.episodes, request.seed, video, opponent)
        if request.watch:
            evaluation.watch(agent, source, request.episodes, request.seed, opponent)
    print(json.dumps(result) if as_json else summary(result))
    return 0


def _environment(saved: Source | None, request: _Request, action_repeat: int) -> Source:
    """Return the environment to evaluate in: the saved one with the flags applied, or the one that --env names."""
    overrides = request.model_dump(include={"env", "env_options", "wrappers"}, exclude_unset=True, exclude_none=True)
    require(saved or request.env, f"{request.path} does not name its environment. Give it with --env.")
    return saved.with_typed(overrides) if saved else Source.parse(overrides | {"action_repeat": action_repeat})


def summary(result: Mapping[str, float]) -> str:
    """Format an evaluation result as one line."""
    text = f"Return over {result['episodes']} episodes: {result['mean_return']:.1f} ± {result['std_return']:.1f}"
    if "mean_cost" in result:
        verdict = "within" if result["mean_cost"] <= result["cost_limit"] else "which does not meet"
        text += f", cost {result['mean_cost']:.4g}, {verdict} the limit of {result['cost_limit']:g}"
    if "win_rate" in result:
        text += f", won {result['win_rate']:.1%}, lost {result['loss_rate']:.1%}"
    return text + (f", success rate {result['success_rate']:.1%}" if "success_rate" in result else "")
