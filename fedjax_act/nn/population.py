"""Population Normalization (PN) and its noisy form (NPN), as a layer."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fedjax_act.errors import check_choice, check_number
from fedjax_act.nn.moments import channel_moments, over_real_samples, rescale
from fedjax_act.trees import PyTree

FORMS = ("projected", "scaled", "literal")
NOISES = ("gaussian", "uniform")
NOISE_MODES = ("multiply", "add")
NOISE_DRAWS = ("batch", "image")
_CHOICES = {"form": FORMS, "noise": NOISES, "noise_mode": NOISE_MODES, "noise_draw": NOISE_DRAWS}

_MU, _GAMMA = "population_mu", "population_gamma"
_SHIFT, _LOG_GAMMA = "population_shift", "population_log_gamma"
_LARGEST_STEP = 0.1  # of gamma * mu and log(gamma), whose gradient grows with h2 squared
_SMALLEST_VARIANCE = 1e-3  # of z. Below it, a batch's direction of spread is mostly rounding.


class PopulationNorm(nn.Module, kw_only=True):
    """Population Normalization (PN) is a layer that learns each channel's mean and spread.

    It outputs `scale * z + bias` with `z = gamma * (x - mu)`. All four are learnt, one value a
    channel, so the output uses no batch statistics. Instead, training pulls each channel toward the
    constraints `mean(z) = 0` and `mean(z^2) = 1` over all the data. `calibrate` starts mu and gamma
    there.

    The layer keeps the constraints' Lagrange multipliers in the collection "multipliers". Where the
    collection "residuals" is mutable, it writes there how far the batch is from each constraint.
    Both collections hold a "mean" and a "square" of shape [channels].

    Attributes:
        form: How mu and gamma are learnt. "literal" learns them as they are, and takes
            `mean(x - mu)` as the first residual. "scaled", the default, learns `gamma * mu` and
            `log(gamma)`, and takes `mean(z)`. "projected" is "scaled" with other gradients: only
            the constraints move mu and gamma, and they move nothing else, and on a batch of `n`
            the task's gradient loses `1 - 1/n` of the part that would change the batch's mean and
            spread. It needs `population_optimizer`, and a whole batch at a time.
        noise_variance: The variance of the noise that each channel's mu and gamma get in training,
            by default 0. Above 0, the layer is noisy PN (NPN) and needs a "noise" key. The
            residuals are taken without the noise.
        noise: The noise's distribution, "gaussian" (the default) or "uniform".
        noise_mode: "multiply" (the default) scales mu and gamma by `1 + noise`; "add" adds it.
        noise_draw: "image" (the default) draws for each sample, so that a batch averages its
            noise out. It needs a whole batch at a time. "batch" draws once for all samples, which
            is the likelier reading of PN's supplement, and barely trains a narrow network.
    """

    form: str = "scaled"
    noise_variance: ArrayLike = 0.0
    noise: str = "gaussian"
    noise_mode: str = "multiply"
    noise_draw: str = "image"

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            object.__setattr__(self, name, check_choice(name, getattr(self, name), choices))
        check_number("noise_variance", self.noise_variance, "at least 0", lambda value: value >= 0)
        super().__post_init__()

    @nn.compact
    def __call__(
        self, x: jax.Array, *, train: bool = False, mask: jax.Array | None = None
    ) -> jax.Array:
        """Normalises each channel of `x`.

        Args:
            x: An array of shape [samples, ..., channels].
            train: Whether this is training, which turns on the noise and the projection.
            mask: Booleans of shape [samples], False for padding, which then enters neither the
                residuals nor the projection. By default, every sample counts.

        Returns:
            An array with the shape and dtype of `x`.
        """
        shape = x.shape[-1:]
        mu, gamma = self._mu_and_gamma(shape)
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        for constraint in ("mean", "square"):
            self.variable("multipliers", constraint, jnp.zeros, shape)

        projected = self.form == "projected"
        mean, square = (over_real_samples(means, mask) for means in channel_moments(x))
        variance = square - mean**2
        if self.is_mutable_collection("residuals") and not self.is_initializing():
            moments = jax.lax.stop_gradient((mean, variance)) if projected else (mean, variance)
            self._put_residuals(*moments, mu, gamma)
        if projected:
            mu, gamma = jax.lax.stop_gradient((mu, gamma))

        if train and self.is_noisy():
            if self.noise_draw == "image":  # Samples come first, so padding changes no draw.
                mu_noise, gamma_noise = self._draw_noise((len(x), 2, *shape)).swapaxes(0, 1)
                mu, gamma, mean, variance, scale, bias = jnp.atleast_2d(
                    mu, gamma, mean, variance, scale, bias
                )
            else:
                mu_noise, gamma_noise = self._draw_noise((2, *shape))
            if self.noise_mode == "multiply":
                mu_noise, gamma_noise = mu * mu_noise, gamma * gamma_noise
            mu, gamma = mu + mu_noise, gamma + gamma_noise
        factor, offset = gamma, -gamma * mu
        if train and projected:
            samples = len(x) if mask is None else jnp.maximum(mask.sum(), 1)
            factor, offset = _project(factor, offset, mean, variance, share=1 - 1 / samples)
        return rescale(x, scale * factor, bias + scale * offset)

    @nn.nowrap
    def start_at(self, mu: jax.Array, gamma: jax.Array) -> None:
        """Sets a bound layer's mu and gamma, each [channels]. Its "params" must be mutable."""
        if self.form == "literal":
            self.put_variable("params", _MU, mu)
            self.put_variable("params", _GAMMA, gamma)
        else:
            self.put_variable("params", _SHIFT, gamma * mu)
            self.put_variable("params", _LOG_GAMMA, jnp.log(gamma))

    def _mu_and_gamma(self, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
        zeros, ones = nn.initializers.zeros, nn.initializers.ones
        if self.form == "literal":
            return self.param(_MU, zeros, shape), self.param(_GAMMA, ones, shape)
        gamma = jnp.exp(self.param(_LOG_GAMMA, zeros, shape))
        return self.param(_SHIFT, zeros, shape) / gamma, gamma

    def _put_residuals(
        self, mean: jax.Array, variance: jax.Array, mu: jax.Array, gamma: jax.Array
    ) -> None:
        offset = mean - mu
        self.put_variable("residuals", "mean", offset if self.form == "literal" else offset * gamma)
        self.put_variable("residuals", "square", (variance + offset**2) * gamma**2 - 1)

    @nn.nowrap
    def is_noisy(self) -> bool:
        """Returns whether training draws noise, as it does unless the variance is a Python 0."""
        # A traced variance may be anything, so only a plain 0 needs no key.
        return not (isinstance(self.noise_variance, int | float) and self.noise_variance == 0)

    def _draw_noise(self, shape: tuple[int, ...]) -> jax.Array:
        key = self.make_rng("noise")
        if self.noise == "gaussian":
            return jnp.sqrt(self.noise_variance) * jax.random.normal(key, shape)
        unit = jax.random.uniform(key, shape, minval=-math.sqrt(3), maxval=math.sqrt(3))
        return jnp.sqrt(self.noise_variance) * unit


def _project(
    factor: jax.Array, offset: jax.Array, mean: jax.Array, variance: jax.Array, share: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """Returns `factor` and `offset` with the same values, but with other gradients.

    The gradient through `factor * x + offset` loses `share` of its parts along the constraints'
    own gradients, which are 1 and `x - mean`. One sample cannot tell its own signal from the
    population's, so for a batch of one the share is 0.
    """
    fixed_mean, fixed_variance = jax.lax.stop_gradient((mean, variance))
    spread = factor**2 * jnp.maximum(fixed_variance, 0) + _SMALLEST_VARIANCE
    shift = share * (mean - fixed_mean)
    stretch = share * factor**2 * (variance - fixed_variance) / (2 * spread)
    return factor * (1 - stretch), offset + factor * (stretch * fixed_mean - shift)


def decay_mask(params: PyTree) -> PyTree:
    """Marks the parameters that may take weight decay: all but `PopulationNorm`'s mu and gamma.

    Decay would pull those two off their constraints. Use it as in
    `optax.add_decayed_weights(1e-4, mask=fa.decay_mask)`.

    Args:
        params: A model's parameters, such as `variables["params"]`.

    Returns:
        A pytree like `params`, with False for the arrays that hold mu and gamma, and else True.
    """

    def decays(path: tuple[Any, ...], _: jax.Array) -> bool:
        return not path or getattr(path[-1], "key", None) not in (_MU, _GAMMA, _SHIFT, _LOG_GAMMA)

    return jax.tree.map_with_path(decays, params)


def without_population(tree: PyTree) -> PyTree:
    """Returns a tree that is shaped like a model's parameters, with zeros for PN's mu and gamma."""
    return jax.tree.map(
        lambda leaf, stays: leaf if stays else jnp.zeros_like(leaf), tree, decay_mask(tree)
    )


def population_optimizer(
    optimizer: optax.GradientTransformation, *, rate: float | jax.Array = 4.0
) -> optax.GradientTransformation:
    """Adapts an optimiser to a model whose `PopulationNorm` layers have the "projected" form.

    The arrays that hold mu and gamma take plain steps, `clip(-rate * gradient, -0.1, 0.1)`. They
    get no momentum: every layer answers a change in the layers before it, so with momentum they
    would overshoot together.

    Args:
        optimizer: The optimiser for all other parameters. It never sees mu and gamma, so its
            weight decay and clipping leave them out.
        rate: The learning rate of mu and gamma.

    Returns:
        An optax optimiser for all of the model's parameters.
    """
    return except_population(optimizer, optax.chain(optax.sgd(rate), optax.clip(_LARGEST_STEP)))


def except_population(
    optimizer: optax.GradientTransformation, population: optax.GradientTransformation
) -> optax.GradientTransformation:
    """Returns an optimiser that uses `population` for PN's mu and gamma, else `optimizer`."""

    def labels(params: PyTree) -> PyTree:
        return jax.tree.map(lambda rest: "rest" if rest else "population", decay_mask(params))

    return optax.partition({"population": population, "rest": optimizer}, labels)
