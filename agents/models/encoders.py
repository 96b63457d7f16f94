"""Encoders: from observations of any space to the features that the off-policy actor and critic read."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from curvrl.agents.models.images import BoardEncoder, ImageEncoder, ImageShape
from curvrl.agents.models.in_parts import in_parts
from curvrl.agents.recipe.constants import ENCODER
from curvrl.dense.gru import gru_sequence


class ConvolutionalExtractor(BaseFeaturesExtractor):
    """A features extractor with a CNN for each image of the observation. It flattens the other parts.

    Args:
        has_boards: whether a grid gets a `BoardEncoder`, where that suits it.

    Attributes:
        image_keys: the images' keys, which is None for an observation that is one image.
        summary_size: the number of values in its `summary`.
    """

    def __init__(
        self, observation_space: spaces.Space, features_dim: int = ENCODER.image_features, has_boards: bool = False
    ) -> None:
        parts = dict(observation_space) if isinstance(observation_space, spaces.Dict) else {None: observation_space}
        self.image_keys = [key for key, part in parts.items() if ImageShape.of_space(part)]
        self._vector_keys = [key for key in parts if key not in self.image_keys]
        vector_size = sum(get_flattened_obs_dim(parts[key]) for key in self._vector_keys)
        super().__init__(observation_space, vector_size + features_dim * len(self.image_keys))
        images = []
        for key in self.image_keys:
            is_board = has_boards and BoardEncoder.suits(parts[key])
            images.append((BoardEncoder if is_board else ImageEncoder)(parts[key], features_dim))
        self.images: Any = nn.ModuleList(images)
        self.summary_size = vector_size + sum(image.summary_size for image in images)

    def forward(self, observations: Any) -> Tensor:
        return self._joined(observations, list(self.images))

    def summary(self, observations: Any) -> Tensor:
        """The observations as standardised vectors, with the images at a low resolution."""
        if normaliser := getattr(self, "normaliser", None):
            observations = normaliser(observations)
        return self._joined(observations, [image.summary for image in self.images])

    def observe(self, observations: Any) -> None:
        """Add a batch to the images' statistics."""
        for key, image in zip(self.image_keys, self.images, strict=True):
            image.observe(observations if key is None else observations[key])

    def _joined(self, observations: Any, image_functions: list[Callable[[Tensor], Tensor]]) -> Tensor:
        parts = observations if isinstance(observations, dict) else {None: observations}
        vectors = [parts[key].flatten(1) for key in self._vector_keys]
        images = [function(parts[key]) for key, function in zip(self.image_keys, image_functions, strict=True)]
        return torch.cat([*vectors, *images], 1)


class EncoderInputs(NamedTuple):
    """A batch for an encoder.

    Attributes:
        observations: a tensor, or a dict of them, with a row for each observation.
        state: for a GRU, the `(batch, size)` hidden state at the start of some sequences. The rows are then the
            sequences' first steps, then their second steps, and so on.
        rows: the rows whose features are wanted, or None for all.
    """

    observations: Any
    state: Tensor | None = None
    rows: Tensor | None = None


class Extraction(nn.Module):
    """A features extractor behind SB3's preprocessing, which scales images and makes discrete values one-hot."""

    def __init__(self, extractor: nn.Module, space: spaces.Space, normalize_images: bool) -> None:
        super().__init__()
        self.extractor = extractor
        self._space = space
        self._normalize_images = normalize_images

    def forward(self, observations: Any) -> Tensor:
        if torch.is_grad_enabled():  # a graph would keep every part's activations anyway
            return self.extractor(self.preprocessed(observations))
        return in_parts(lambda part: self.extractor(self.preprocessed(part)), observations)

    def preprocessed(self, observations: Any) -> Any:
        return preprocess_obs(observations, self._space, self._normalize_images)


class StateEncoder(nn.Module):
    """The critic's losses train it, and the actor reads its detached features.

    The features are those of the extractor, then the GRU's hidden state, and then any privileged ones, which only the
    critic reads. With no extractor and no GRU, they are just the standardised observation.

    Args:
        extraction: None if the observations come as standardised vectors.
        cell: the GRU's linear layers for the input and for the hidden state, or None.
        privileged: makes the privileged features from the whole observation. None if there are none.
        is_shown: for a standardised vector, 1 for each entry that the actor may see. None if it may see all.
    """

    is_shown: Tensor | None

    def __init__(
        self,
        extraction: Extraction | None,
        cell: tuple[nn.Linear, nn.Linear] | None,
        privileged: nn.Module | None,
        is_shown: Tensor | None,
        actor_size: int,
    ) -> None:
        super().__init__()
        self.extraction = extraction
        self.cell: Any = cell and nn.ModuleList(cell)
        self.privileged = privileged
        self.register_buffer("is_shown", is_shown, persistent=False)
        self._actor_size = actor_size

    @property
    def is_identity(self) -> bool:
        return self.extraction is None and self.cell is None

    def forward(self, inputs: EncoderInputs) -> Tensor:
        """The `(rows, features)` that the critic reads."""
        features = inputs.observations if self.is_identity else self.actor_features(inputs)
        if self.privileged is not None:
            features = with_privileged(features, self.privileged(inputs.observations))
        return features if inputs.rows is None else features.index_select(0, inputs.rows)

    def actor_features(self, inputs: EncoderInputs) -> Tensor:
        """The features that the actor reads, for every observation."""
        observations = inputs.observations
        extracted = self.extraction(observations) if self.extraction else self._without_hidden(observations)
        if self.cell is None:
            return extracted
        assert inputs.state is not None
        input_layer, state_layer = self.cell
        projected = input_layer(extracted).unflatten(0, (-1, len(inputs.state)))
        return torch.cat([extracted, gru_sequence(projected, inputs.state, state_layer).flatten(0, 1)], 1)

    def for_actor(self, features: Tensor) -> Tensor:
        """The part of the critic's `features` that the actor reads."""
        if self.is_identity:
            return self._without_hidden(features)
        return features[:, : self._actor_size]

    def drop_privileged(self, features: Tensor) -> Tensor:
        """Zero the privileged features in every second row.

        A critic that always had them would not need the actor's features, and so would not train them.
        """
        if self.privileged is None:
            return features
        is_present = torch.ones_like(features)
        is_present[::2, self._actor_size :] = 0
        return features * is_present

    @torch.no_grad()
    def encode(self, inputs: EncoderInputs) -> Tensor:
        """As `forward`, without gradients."""
        return self(inputs)

    @torch.no_grad()
    def summary(self, observations: Any, features: Tensor) -> Tensor:
        """The observations as vectors for the auxiliary losses. With the user's extractor, they are its `features`."""
        if (extraction := self.extraction) is None:
            return observations
        extractor: Any = extraction.extractor
        if not isinstance(extractor, ConvolutionalExtractor):
            return features[:, : extractor.features_dim]
        return in_parts(lambda part: extractor.summary(extraction.preprocessed(part)), observations)

    def _without_hidden(self, vectors: Tensor) -> Tensor:
        return vectors if self.is_shown is None else vectors * self.is_shown


def with_privileged(actor_features: Tensor, privileged: Tensor) -> Tensor:
    """Append the privileged features, and a column of ones that says that they are there."""
    return torch.cat([actor_features, privileged, torch.ones_like(privileged[:, :1])], 1)
