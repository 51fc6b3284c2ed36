"""The arguments of `SelectAugment`, resolved and validated."""

import operator
import random
import re
from collections.abc import Sequence
from typing import Any

import keras

from keras_selectaugment import selectors
from keras_selectaugment.augment.adapters.chains import Chain
from keras_selectaugment.augment.adapters.function import assign_unique_names, resolve_layer
from keras_selectaugment.augment.adapters.pool import Pool
from keras_selectaugment.augment.base import Augmentation
from keras_selectaugment.augment.mixing import CutMix
from keras_selectaugment.augment.pixel_range import UINT8_RANGE, normalize_value_range
from keras_selectaugment.augment.tuned.layer import Tuned, find_covered_operations
from keras_selectaugment.augment.tuned.operations import TunedPool
from keras_selectaugment.augment.tuned.sampling import MIXING_OPERATIONS
from keras_selectaugment.backend.private import flatten_layers
from keras_selectaugment.selectors.protocol import ActionSpace
from keras_selectaugment.tasks.base import Task
from keras_selectaugment.tasks.inference import check_declaration

_STEP_METHODS = "train_step", "test_step", "compute_loss", "compute_metrics"


def check_classifier(classifier: Any) -> None:
    if not isinstance(classifier, keras.Model):
        raise TypeError(f"`classifier` must be a keras.Model, not {type(classifier).__name__}.")
    if type(classifier).call is keras.Model.call:
        raise ValueError(
            f"{type(classifier).__name__} has no `call`, which SelectAugment needs to measure its "
            "predictions. Define `call`, or apply a layer from `ksa.augment` in its `train_step`."
        )


def has_custom_step(classifier: keras.Model) -> bool:
    """Return whether `classifier` overrides a part of Keras's training or test step."""
    subclass = type(classifier)
    return any(getattr(subclass, name) is not getattr(keras.Model, name) for name in _STEP_METHODS)


class Arguments:
    """A plain object, so that Keras neither tracks its layers nor disables XLA because of them."""

    def __init__(
        self,
        classifier: keras.Model,
        augmentation: Any,
        selector: Any,
        base: Any,
        value_range: Any,
        seed: int | None,
        task: Any,
    ) -> None:
        self.task = check_declaration(task)
        # Keras draws default seeds from Python's generator. It is restored afterwards, so that
        # networks built later get the initial weights that they would get without the wrapper.
        random_state = random.getstate()
        tunes_operations = isinstance(selectors.get(selector), selectors.Adaptive)
        if isinstance(augmentation, str) and augmentation == "auto":
            augmentation = Tuned() if tunes_operations else "autoaugment"
        members = augmentation if isinstance(augmentation, list | tuple) else [augmentation]
        if not members:
            raise ValueError(
                "`augmentation` is an empty list. Use selector='none' for no augmentation."
            )
        if isinstance(base, list | tuple):
            raise ValueError(
                "`base_augmentation` takes one layer: chain several in keras.Sequential."
            )
        self.pool = [resolve_layer(member, "augmentation") for member in members]
        self.base = None if base is None else resolve_layer(base, "base_augmentation")
        self.layers = self.pool + ([] if self.base is None else [self.base])
        assign_unique_names(self.layers)
        is_cutmix = all(isinstance(layer, CutMix | keras.layers.CutMix) for layer in self.pool)
        self.selector = selectors.get(selector, is_cutmix)
        only_member = self.pool[0] if len(self.pool) == 1 and tunes_operations else None
        self.tuned = only_member if isinstance(only_member, Tuned) else None
        # What the classifier's own random layers do. `always` overrides it.
        declared = self.tuned.always if self.tuned else ()
        self.network_operations = sorted(find_covered_operations(classifier) - {*declared})
        # Without a `value_range`, the inspection of each `fit`'s data sets it.
        self.infers_value_range = value_range is None
        value_range = UINT8_RANGE if value_range is None else value_range
        self.value_range = normalize_value_range(value_range)
        self.seed = random.getrandbits(31) if seed is None else operator.index(seed) % 2**31
        random.setstate(random_state)
        self.stored_build_config: dict | None = None  # from the file that the model was loaded from

    @property
    def normalizations(self) -> list[keras.Layer]:
        """The only layers among the augmentations that may have weights."""
        return flatten_layers(*self.layers, types=keras.layers.Normalization)

    def get_disabled_reasons(self, task: Task | None = None) -> dict[str, str]:
        """Return the reason for each operation of `tuned` that the arguments or `task` disable."""
        if not self.tuned:
            return {}
        covered = dict.fromkeys(find_covered_operations(self.base), "the base does it")
        unsafe = set(task.unsafe_operations if task else ()) - set(self.tuned.always)
        return (
            dict.fromkeys(unsafe, "changes the targets")
            | dict.fromkeys(self.network_operations, "the network does it")
            | covered
            | dict.fromkeys(self.tuned.never, "left out")
        )

    def build_action_space(self, task: Task | None = None) -> ActionSpace:
        """Return what the selector chooses from. `names` does not depend on `task`."""
        if not self.tuned:
            return ActionSpace(_build_member_names(self.pool))
        unsupported = MIXING_OPERATIONS if task and not task.can_mix else ()
        never = frozenset([*self.get_disabled_reasons(task), *unsupported])
        always, needs_evidence = frozenset(self.tuned.always), bool(task and task.needs_evidence)
        return ActionSpace(tuple(self.tuned.names), True, never, always, needs_evidence)

    def build_pool(self, members: Sequence[Chain], task: Task | None = None) -> Pool | TunedPool:
        """Return the augmentation as a function of a batch and of the selector's choice."""
        if not self.tuned:
            return Pool(members if self.selector.augments else [members[0].drop_augmentation()])
        enabled = {*self.tuned.names} - self.build_action_space(task).never
        spec = members[0].output_spec
        spec = spec._replace(value_range=self.tuned.value_range or spec.value_range)
        return TunedPool(self.tuned.extra, self.tuned.mixers, enabled, spec)

    def compute_fingerprint(self) -> str | None:
        """Return a key that is equal for arguments that compile to the same stages of a step.

        It is None if they hold any other code than this package's, which a config may not describe.
        """
        layers = flatten_layers(*self.layers)
        package = __name__.partition(".")[0]
        is_own = all(type(part).__module__.startswith(package) for part in (*layers, self.selector))
        if not (is_own and all(isinstance(layer, Augmentation) for layer in layers)):
            return None
        # A step passes its own seeds to the layers.
        configs = [(type(x), x.get_config() | {"name": None, "seed": None}) for x in layers]
        pool = len(self.pool), self.build_action_space(), self.value_range
        return repr((configs, pool, self.selector, getattr(self.selector, "config", None)))

    def get_config(self) -> dict[str, Any]:
        return {
            "augmentation": self.pool,
            "selector": self.selector,
            "base_augmentation": self.base,
            "value_range": list(self.value_range),
            "infers_value_range": self.infers_value_range,
            "seed": self.seed,
            "task": self.task,
        }


def _build_member_names(pool: list[keras.Layer]) -> tuple[str, ...]:
    """Return a unique name for each member, without the numeric suffix that Keras adds."""
    names = [re.sub(r"_\d+$", "", layer.name) for layer in pool]
    return tuple(
        name if names.count(name) == 1 else f"{name} {index}" for index, name in enumerate(names, 1)
    )
