"""The constants of learning that are not settings. Each has one value for all tasks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ScheduleConstants:
    final_share: float = 0.05
    """With `anneal`, the share of the KL bound, `ent_coef` and the noise's correlation that is left at the end."""
    open_updates: int = 180
    open_steps: int = 360_000
    """A run of unknown length starts as one of this many steps would, or of `open_updates` if that is longer."""
    open_end: float = 0.9
    """The progress at which such a run levels off."""

    # The on-policy learner.
    std_gain: float = 0.6
    """The entropy's weight for each unit that the log std lies below its path."""
    std_path: tuple[tuple[float, ...], tuple[float, ...]] = (0, 0.6, 1), (0, 0.4, 1)
    """Shares of the run, and of the log std's whole decrease: wide to explore, and then narrow to ship."""
    search_correlation: float = 0.5
    """Of discrete actions until rewards differ. Repeats find a first reward sooner, but then bias the gradient."""
    final_gamma_with_failures: float = 0.997
    """Where an episode can end in failure, which costs all that would have followed."""

    # The off-policy learner.
    warm_up_share: float = 0.05
    longest_warm_up: int = 10_000
    """By default, `actor_starts` is `warm_up_share` of the run, and this many steps at most."""
    least_learning_starts: int = 1000
    """By default, `learning_starts` is half of that warm-up, and this many steps at least."""
    first_update_ratio: float = 0.5
    update_ratio_steps: int = 2500
    """The update-to-data ratio keeps its first value for this many steps, and then decays as 1/√steps."""
    least_update_ratio: float = 1 / 32
    grid_update_share: float = 0.3
    """The default ratio is this share of that for a grid, whose steps cost far less than its CNN's minibatches."""
    critic_steps_per_actor_step: int = 10
    final_learning_rate_share: float = 0.2
    final_coarse_rate_share: float = 0.03
    """With a coarse Q, as `Task` defines it, the rate ends lower, since the actor cannot settle while Q moves."""
    horizon_in_episodes: float = 3.0
    shortest_horizon: float = 20.0
    """The horizon `1 / (1 - γ)` is at most `horizon_in_episodes` mean episodes, but is not cut to less than this."""
    simultaneous_horizon_in_episodes: float = 0.4
    shortest_simultaneous_horizon: float = 10.0
    """The same where several agents move at once. The others' later moves are noise that drowns an action's effect."""
    ending_rate_steps: int = 4096
    """The running mean behind that episode length covers about this many steps."""
    novelty_end: float = 2 / 3
    """The share of the run after which the novelty bonus is 0, so that the final policy seeks only the reward."""
    novelty_horizon: float = 150.0
    """With a longer horizon than this the bonus is smaller, so that its discounted sum does not outgrow the return."""
    actor_input_decay: float = 0.03
    """The default of that setting for continuous actions, once an episode has terminated. Before, it is 0."""
    noise_time_constants: tuple[float, ...] = (1, 4)
    """The default action noise is the sum of white noise and of processes that last this many steps."""
    epsilon_end: float = 0.4
    longest_epsilon_decay: int = 150_000
    """The probability of a random discrete action falls from 1 to 0 over `epsilon_end` of the run, or these steps."""
    least_self_play_epsilon: float = 0.1
    """In self-play it stays at this, or the games would narrow to the few lines that both sides prefer."""
    action_gap: float = 0.5
    final_coarse_action_gap: float = 0.9
    """The share of a discrete action's disadvantage that is taken off its target again. With a coarse Q it rises."""
    deterministic_start: float = 2 / 3
    deterministic_every: int = 2
    """With a coarse Q, one in so many environments takes the deterministic action from that progress on."""
    discrete_entropy_shares: tuple[float, float] = 0.6, 0.15
    """The entropy target of a discrete action at the run's start and end, as shares of the uniform policy's."""


@dataclass(frozen=True)
class OffPolicyConstants:
    trace_lengths: float = 1.2
    longest_sequence: int = 32
    """A replayed sequence, and so a λ-return, has `trace_lengths / (1 - λ)` transitions, and this many at most."""
    least_transitions: int = 1000
    """A replay buffer that starts empty after a load is filled this far before updates go on."""
    actor_batches: int = 2
    """The actor's batch, as a multiple of the critic's."""
    first_entropy_coefficient: float = 0.01
    entropy_rate: float = 0.03
    """The most that the logarithm of the entropy's coefficient changes in a step of the actor."""
    newton_share: float = 0.5
    """A discrete actor goes at most this share of Newton's step, since the whole one would fit the batch's noise."""
    twin_noise: float = 0.1
    """A Q network that joins a trained one starts as its copy, plus noise of this share of each layer's weights."""

    large_observation: int = 64
    """With more continuous observations than this, the default critic is wider, with no auxiliary losses."""

    novelty_features: int = 16
    novelty_frequency: float = 1.5
    """The random features are `sin(Wx)`, where `Wx` has this standard deviation."""
    novelty_loss_weight: float = 0.1
    novelty_clip: float = 5.0
    """The most that a state's error may exceed the mean error by, as a multiple of it."""
    dynamics_features: int = 32
    """The change of a larger observation is projected onto this many random directions."""

    statistics_rate: float = 0.25
    """The weight of a new estimate in the value scale, and in the scale of the dynamics targets."""
    statistics_samples: int = 12_800
    statistics_interval: tuple[float, int] = 0.02, 8192
    """The value scale is estimated again once the replay has grown by this share, or by this many rows."""
    longest_statistics_horizon: int = 200
    largest_scaled_reward: float = 10.0
    """The value scale is large enough that the rewards' range is at most this many units."""
    outlier_periods: int = 16
    outlier_recurrences: int = 3
    """A reward is no outlier once it has been reached in this many of `outlier_periods` equal parts of the replay."""
    outlier_margin: float = 2.0
    """Outliers are clipped at this multiple of the other rewards' range beyond it."""

    noise_statistics_rate: float = 0.1
    """The weight of one set of targets in the running variances behind `adaptive_weight_decay`."""
    noise_decay_transitions: int = 30_000
    """In a larger replay buffer, that weight decay falls as 1/transitions."""
    largest_weight_decay: float = 100.0

    cloning_weight: float = 50.0
    """The first coefficient of the behaviour-cloning regulariser, as a multiple of the objective's gradient."""
    least_cloning_weight: float = 15.0
    narrow_std: float = 0.15
    """A short run's end lowers that multiple only to this, for an actor whose noise is at most `narrow_std`."""
    cloning_steps: int = 20_000
    """The steps over which that regulariser fades."""

    first_behavior_multiplier: float = 0.1
    least_behavior_multiplier: float = 1e-4
    behavior_multiplier_rate: float = 0.03
    """Offline, the most that the logarithm of the KL's Lagrange multiplier changes in a step of the actor."""
    least_behavior_std: float = 0.02
    """The least noise that the behaviour policy is taken to have, in half action ranges."""
    least_behavior_share: float = 0.1
    """Offline, a discrete action is masked if the log has it less often than this share of the commonest one."""

    reviewed_transitions: int = 256
    longest_review: int = 300
    review_interval: int = 4096
    """`train/q_real` follows `reviewed_transitions` for at most `longest_review` steps.

    It is measured once in `review_interval` steps, or in an eighth of the steps so far if that is sooner.
    """


@dataclass(frozen=True)
class EncoderConstants:
    least_grid_side: int = 5
    least_frame_side: int = 32
    """An array with a plane of at least `least_grid_side` is an image: a frame from this side on, and else a grid."""
    longest_aspect: int = 3
    """A matrix of integers is an image if its longer side is at most this multiple of its shorter."""
    grid_layer: tuple[int, int, int] = 16, 3, 1
    first_frame_layer: tuple[int, int, int] = 16, 8, 4
    later_layer: tuple[int, int, int] = 32, 4, 2
    """The filters, kernel size and stride of a convolution."""
    board_layer: tuple[int, int] = 48, 7
    """The filters and kernel size for a game's board. A kernel covers every line of four through its centre."""
    most_board_channels: int = 6
    """A board with more gets a grid's CNN, since kernels so wide would cost too much."""
    largest_map_side: int = 12
    """Later layers are added until the feature map is no larger than this."""
    image_features: int = 128
    largest_channel_score: float = 5.0
    """The most that a standardised pixel can be. By its std alone, a rare object's channel would dwarf the others."""
    summary_side: int = 12
    """The auxiliary losses see an image at no more than this resolution."""
    values_per_pass: int = 2**20
    values_per_gpu_pass: int = 2**26
    """A network takes about this many input values at a time, except in the off-policy critic's minibatches."""
    kept_passes: int = 8
    """The Fisher matrix keeps the graphs of this many such passes, and repeats the others for each product."""

    replayed_steps: int = 48
    burn_in_steps: int = 16
    """A GRU is replayed from the hidden state stored `burn_in_steps` before the `replayed_steps` that are trained on.

    A sequence from an episode's start needs no burn-in, and trains on all its steps.
    """


@dataclass(frozen=True)
class CostLimitConstants:
    deterministic_every: int = 4
    """One in so many environments takes the deterministic action, and the multiplier follows their cost."""
    deterministic_turn: int = 251
    longest_turn: int = 1009
    """With fewer environments, they take turns of one time limit up to `longest_turn`, or else of `deterministic_turn`.

    Both are prime, so that the turns fall on every stage of longer episodes.
    """

    period_samples: int = 2048
    least_periods: int = 100
    """The controller's unit of time is `period_samples`, or less if the run would not have `least_periods`."""
    integral_gain: float = 0.15
    proportional_gain: float = 0.75
    """What the largest excess cost adds to the multiplier's logarithm: in each period, and at once."""
    gain_cut: float = 0.7
    gain_growth: float = 1.05
    least_gain: float = 0.05
    """Both gains are cut each time the cost crosses the limit, and grow back in each period that it does not."""
    trend_periods: float = 6.0
    lookahead_periods: float = 20.0
    """The integral term rests while the cost's trend over `trend_periods` would reach the limit within this time."""
    multiplier_range: tuple[float, float] = 0.01, 1e4
    """As multiples of the one at which the first costs would have been as large as the rewards."""
    tolerance: float = 1.1
    """A run warns if its final cost exceeds the limit by this factor."""
    estimate_error: float = 4.0
    """Without a calibration, the cost's running estimate may be too low by this factor."""
    negligible_cost: float = 1e-3
    """An episode's cost below this share of one costly step's counts as none, since a running mean never gets to 0."""

    calibration_share: float = 0.2
    """The last share of a run, in which the policy is put on the limit."""
    direction_share: float = 0.25
    direction_factor: float = 2.0
    """For the first `direction_share` of those steps, learning goes on with the multiplier times this factor."""
    search_radius: float = 2.0
    """The search covers this multiple of the change that those steps made to the actor, in both directions."""
    probe_evidence: float = 5.0
    """The log likelihood ratio of a probe whose cost is off by the whole limit."""
    least_slope_probes: int = 4
    rising_slope_errors: float = 3.0
    """The search turns round if so many probes show, by so many standard errors, that the cost rises along the line."""
    final_quantile: float = 0.75
    least_probe_samples: int = 256
    longest_probe: int = 200
    least_probes: int = 6
    """A run too short for this many probes is not calibrated."""


@dataclass(frozen=True)
class SelfPlayConstants:
    random_share: float = 0.1
    snapshot_share: float = 0.2
    """The shares of the games that are against a random player, and against snapshots. The rest are self-play."""
    first_snapshot_interval: int = 2048
    most_snapshots: int = 8
    """With one more, every second snapshot is dropped and the interval doubles. An even limit keeps the newest."""
    longest_held_moves: int = 128
    """An agent's moves wait for its episode's end before they are learned from, unless there are more than this."""
    logged_games: int = 100


SCHEDULE = ScheduleConstants()
OFF_POLICY = OffPolicyConstants()
ENCODER = EncoderConstants()
COST_LIMIT = CostLimitConstants()
SELF_PLAY = SelfPlayConstants()
