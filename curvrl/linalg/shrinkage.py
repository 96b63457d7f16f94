"""The oracle-approximating shrinkage of Chen, Wiesel, Eldar and Hero (2010)."""

from torch import Tensor


def shrinkage_intensity(eigenvalues: Tensor, n_params: int, n_samples: int) -> float:
    """The `ρ` for which `(1-ρ)C + ρ(τ/p)I` best estimates the matrix that `C` is a sample of.

    `ρ = min(1, ((1-2/p)s + τ²) / ((n+1-2/p)(s - τ²/p)))`, where `τ = Σλ` and `s = Σλ²` are taken
    over `eigenvalues` (those left out count as zero), `p` is `n_params` and `n` is `n_samples`.
    """
    values = eigenvalues.double()
    trace = float(values.sum())
    squares = float(values.square().sum())
    denominator = (n_samples + 1 - 2 / n_params) * (squares - trace**2 / n_params)
    if denominator <= 0:  # C is a multiple of the identity already
        return 1.0
    return min(1.0, ((1 - 2 / n_params) * squares + trace**2) / denominator)
