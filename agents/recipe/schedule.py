"""What holds for one update."""

from dataclasses import dataclass

from curvrl.agents.recipe.settings import Recipe


@dataclass(frozen=True)
class Schedule:
    """The schedules' and the adaptations' values. The `recipe` has those that neither moves.

    Attributes:
        progress: from 0 to 1 over the run.
        noise_correlations: from one step to the next, of the processes whose sum is the action noise.
        rounds: the actor's steps, each of which is followed by a fit of the critic.
        critic_work: the epochs or the minibatches of that fit.
        explorers: the share of the worlds that stray from the policy.
        longest_hold: the most steps for which one of them keeps a draw of quantities.
        restless: the share of the worlds that start anew every few horizons.
        multiplier: the reward that a unit of cost takes away.
        can_fall: whether an episode without a goal has terminated, and with no prize.
        is_waiting: whether the actor stands still for its critic.
    """

    recipe: Recipe
    progress: float
    gamma: float
    gae_lambda: float
    noise_correlations: tuple[float, ...]
    kl_bound: float
    ent_coef: float
    learning_rate: float
    target_entropy: float
    rounds: int
    critic_work: int
    explorers: float
    longest_hold: float
    restless: float
    multiplier: float
    can_fall: bool
    is_waiting: bool = False
