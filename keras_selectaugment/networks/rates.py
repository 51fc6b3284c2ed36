"""The learning rate of the recipes. It loads with the package, so that a run's model file opens."""

import math
from typing import Any

import keras


@keras.saving.register_keras_serializable("keras_selectaugment", name="Schedule")
class WarmupThenDecay(keras.optimizers.schedules.LearningRateSchedule):
    """A linear warm-up, then a tenth of the rate at each milestone or, without any, a cosine."""

    def __init__(self, peak: float, steps: int, warmup: float, milestones: list[float]) -> None:
        self.peak, self.steps, self.warmup, self.milestones = peak, steps, warmup, milestones

    def __call__(self, step: Any) -> Any:
        step = keras.ops.cast(step, "float32")
        if self.milestones:
            decay = 0.1 ** sum(keras.ops.cast(step >= at, "float32") for at in self.milestones)
        else:
            done = keras.ops.clip((step - self.warmup) / (self.steps - self.warmup), 0, 1)
            decay = (1 + keras.ops.cos(math.pi * done)) / 2
        return self.peak * decay * keras.ops.minimum(1.0, (step + 1) / (self.warmup + 1))

    def get_config(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("peak", "steps", "warmup", "milestones")}
