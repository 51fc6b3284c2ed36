"""Every constant of the default selector, with its unit and its reason."""

import dataclasses

SLOT_COUNT = 512  # held-out samples that are kept, and measurements for each operation
MAX_EXCLUDED_CLASSES = 64  # for each operation; one that harms more classes is not used
HISTORY_LENGTH = 128  # changes of the settings that are kept for the report's figure


@dataclasses.dataclass(frozen=True)
class Config:
    """Harm is the relative drop in the classifier's confidence above chance, on held-out samples.

    Overfitting runs from 0 to 1, and a strength is a fraction of an operation's range.
    """

    # From overfitting and harm to settings.

    max_harm: float = 0.25
    """The mean harm that one operation may do at an overfitting of 1."""
    long_run_epochs: float = 100.0
    """From here to twice as many epochs, `max_harm` doubles: a long run has the steps to learn
    from harder samples."""
    operations_per_sample: float = 3.0
    """At an overfitting of 1. More than three seldom leave a photo recognizable."""
    shift_scale: float = 3.0
    """The strength of a harmless shift per unit of overfitting. It is the most useful operation."""
    full_strength_samples: int = 64
    """With fewer held-out samples, a continuous operation is limited in proportion."""
    mixing_epochs: float = 100.0
    """After this many epochs, the mixed fraction is overfitting times the held-out error. Mixing
    slows learning, so it pays only in long runs."""
    cooldown_fraction: float = 0.14
    """The end of a `fit` that has only the shift and flips, so that it ends on realistic images."""
    max_cooldown_epochs: float = 20.0
    """The limit of the cool-down. In a longer one the classifier memorizes its samples again."""

    # Flips.

    flip_rate: float = 0.35
    """The fraction of samples. At 0.5, two classes that a flip swaps would be inseparable."""
    max_flip_harm: float = 0.12
    """The harm under which a flip is used. One that leaves the data's distribution alone has 0."""
    harmful_flip_harm: float = 0.2
    """A flip is first used only if its 90% interval lies below this harm."""
    min_flip_confidence: float = 0.1
    """Confidence above chance, from 0 to 1. To a classifier with less, every flip looks safe."""
    flip_test_start: float = 0.2
    """The progress of a `fit`, or the overfitting, at which flips are tested. Before both, the
    classifier still lacks the features that a flip may destroy."""

    # Estimates.

    prior_harm: float = 1.0
    """The harm per unit of strength that is assumed of a family of operations at first."""
    family_deviation: float = 0.5
    """The standard deviation of a family's mean harm around `prior_harm`."""
    operation_deviation: float = 0.4
    """The standard deviation of an operation's harm around its family's mean."""
    prior_shift_harm: float = 0.2
    """The harm that is assumed of the shift at first. Its whole range is an eighth of the side."""
    shift_deviation: float = 0.3
    """The standard deviation of the shift's harm around `prior_shift_harm`."""
    harm_window: float = 50.0
    """Newer measurements after which one counts 1/e, since the classifier changes."""
    overfitting_decay: float = 0.5
    """The weight that earlier probes keep at each new one."""
    accuracy_weight: float = 0.6
    """Overfitting is at least this fraction of the same ratio in accuracy, which stays visible
    when dropout or label smoothing keeps every probability low."""
    min_error: float = 0.05
    """A floor on the held-out error, so that a classifier that arrives trained is augmented."""
    class_margin: float = 0.3
    """The harm by which a class must exceed the others to be excluded from an operation."""
    class_significance: float = 0.025
    """The probability of naming any class falsely in one test. It is repeated at each probe."""

    # The cost of measuring.

    probe_fraction: float = 0.2
    """Samples scored per sample trained on. A forward pass is a third of a training step."""
    min_probe_size: int = 128
    """Samples scored in one probe. With fewer, its estimate of overfitting is mostly noise."""
    max_probe_size: int = 1024
    """Likewise, the maximum. It makes probes free in a long run."""
    probe_spacing: float = 1 / 12
    """The interval between probes, as a fraction of the steps so far: learning slows down."""
    min_probe_strength: float = 0.3
    """Operations are tested at no lower strength, at which noise would hide their harm."""
    hold_out_fraction: float = 0.1
    """The training samples that are held out at first, if there is no validation data."""
    hold_out_end: float = 0.75
    """The progress of a `fit` at which the last of them returns to training."""

    # Before the first probe, or if there is no held-out sample.

    prior_strength: float = 0.1
    """Of the one operation that a sample then gets, on average: 13 degrees of rotation at most."""
    prior_rate: float = 0.25
    """The fraction of samples that then get the user's augmentation, and the shift's strength."""
