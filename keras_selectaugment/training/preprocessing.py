"""What is applied to images before the classifier, in inference as in training."""

import functools
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_selectaugment.augment.adapters import chains
from keras_selectaugment.augment.adapters.chains import Chain, PixelSpec, Stage
from keras_selectaugment.backend.host import run_outside_trace
from keras_selectaugment.backend.kernels import compiles_with_xla
from keras_selectaugment.rng import Tensor
from keras_selectaugment.training.arguments import Arguments
from keras_selectaugment.training.layout import Layout, infer_layout


class Prepared(NamedTuple):
    """Marks inputs that a step has preprocessed, except for a KerasHub image converter."""

    x: Any


class Chains(NamedTuple):
    """The augmentations for images of one shape."""

    base: Chain
    members: tuple[Chain, ...]

    @property
    def inference_chain(self) -> Chain:
        """The stages of an image in inference, which are equivalent for every member."""
        return Chain(self.base.stages + self.members[0].stages, self.members[0].output_spec)

    def get_training_chains(self, augments: bool) -> list[Chain]:
        """Return each sequence of stages that a training image can pass through."""
        members = self.members if augments else [self.members[0].drop_augmentation()]
        return [Chain(self.base.stages + member.stages, member.output_spec) for member in members]


def build_chains(arguments: Arguments, layout: Layout) -> Chains:
    spec = PixelSpec(arguments.value_range, layout.canonical_shape, layout.channels_first)
    base = chains.build_chain(arguments.base, spec)
    return Chains(base, chains.build_member_chains(arguments.pool, base.output_spec))


class Preprocessing:
    """What the augmentations do in inference, followed by a KerasHub task's image converter."""

    def __init__(self, classifier: keras.Model, arguments: Arguments) -> None:
        self.classifier = classifier
        self.converter = getattr(getattr(classifier, "preprocessor", None), "image_converter", None)
        self.may_have_stages = any(map(chains.modifies_inputs_at_inference, arguments.layers))
        self.may_modify_images = self.may_have_stages or self.converter is not None
        build = functools.partial(run_outside_trace, build_chains, arguments)
        self.get_chain = functools.cache(lambda layout: build(layout).inference_chain)

    def get_stages(self, layout: Layout) -> list[Stage]:
        return self.get_chain(layout).inference_stages if self.may_have_stages else []

    def modifies_images(self, layout: Layout) -> bool:
        return self.converter is not None or bool(self.get_stages(layout))

    def get_input_shape(self, layout: Layout) -> tuple | None:
        """Return the shape of an image that the model takes, or None for the classifier's."""
        chain = self.get_chain(layout)
        if chain.takes_any_size or not chain.inference_stages:
            pairs = zip(layout.axes[1:], layout.shape, strict=True)
            return tuple(size if axis == "C" else None for axis, size in pairs)
        return None if chain.output_spec.shape == layout.canonical_shape else layout.shape

    def preprocess_images(self, images: Tensor, layout: Layout) -> Tensor:
        if self.get_stages(layout):
            images = self.get_chain(layout).at_inference(layout.to_canonical(images))
            images = layout.from_canonical(images)
        return images if self.converter is None else self.converter(images)

    def supports_xla(self, layout: Layout) -> bool:
        """Return whether TensorFlow's XLA compiles it. Bicubic resizing, for one, does not."""
        return not self.modifies_images(layout) or compiles_with_xla(
            lambda images: self.preprocess_images(images, layout), ops.zeros((1, *layout.shape))
        )

    def __call__(self, x: Any) -> Any:
        """Return the classifier's input for the model's input `x`."""
        if isinstance(x, Prepared):
            if self.converter is None:
                return x.x
            layout = infer_layout(self.classifier, x.x)
            return layout.pack_inputs(self.converter(layout.get_images(x.x)), x.x)
        if not self.may_modify_images:
            return x
        layout = infer_layout(self.classifier, x)
        return layout.pack_inputs(self.preprocess_images(layout.get_images(x), layout), x)
