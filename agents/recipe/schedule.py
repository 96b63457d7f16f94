"""The values that hold for one update."""

from dataclasses import dataclass

from curvrl.agents.recipe.settings import Recipe


@dataclass(frozen=True)
class Schedule:
    """The settings that change over a run, at their present values. The `recipe` has the others.

    Attributes:
        progress: from 0 to 1 over the run.
        steps: the environment steps so far, over all calls of `learn`.
        noise_correlations: from one step to the next, of the processes whose sum is the action noise.
        epsilon: the probability that the off-policy learner takes a uniformly random discrete action.
        action_gap: the share of a discrete action's disadvantage that is taken off its target again.
        actor_steps: the natural steps in this update.
        critic_steps: for each of those, the off-policy critic's minibatches, or the on-policy critic's epochs.
        learning_starts, actor_starts: the `steps` before which the off-policy critic, and its actor, are not trained.
        target_entropy: for each continuous action.
        discrete_entropy_share: the target for each discrete action, as a share of the uniform policy's entropy.
        n_critics: the Q networks in use.
        cost_multiplier: the Lagrange multiplier of the cost limit: the reward that a unit of cost takes away.
        deterministic_every: one in so many environments acts without noise. 0 if none does.
        is_waiting: whether an inherited actor stands still until its critic has been fitted.
    """

    recipe: Recipe
    progress: float
    steps: int
    gamma: float
    gae_lambda: float
    noise_correlations: tuple[float, ...]
    epsilon: float
    action_gap: float
    kl_bound: float
    ent_coef: float
    learning_rate: float
    actor_steps: int
    critic_steps: int
    learning_starts: int
    actor_starts: int
    target_entropy: float
    discrete_entropy_share: float
    novelty_coef: float
    n_critics: int
    actor_input_decay: float
    cost_multiplier: float
    deterministic_every: int
    is_waiting: bool = False
