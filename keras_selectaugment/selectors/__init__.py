"""Selectors: they decide how many samples of a batch to augment, and which."""

from collections.abc import Callable

from keras_selectaugment.selectors.adaptive.selector import Adaptive
from keras_selectaugment.selectors.paper.selector import OnlineRL, OnlyChild, OnlyParent, Paper
from keras_selectaugment.selectors.protocol import Selector
from keras_selectaugment.selectors.scheduled import Fixed, Linear, Random

_BY_NAME: dict[str, Callable[[], Selector]] = {
    "adaptive": Adaptive,
    "paper": Paper,
    "only_parent": OnlyParent,
    "only_child": OnlyChild,
    "online_rl": OnlineRL,
    "all": lambda: Fixed(1),
    "none": lambda: Fixed(0),
    "random": Random,
    "fixed": Fixed,
    "linear": Linear,
}
NAMES = tuple(_BY_NAME)


def get(selector: str | Selector, cutmix: bool = False) -> Selector:
    """Return the selector of this name. `"fixed"` is the paper's 0.5 for CutMix, else 0.8."""
    if isinstance(selector, Selector):
        return selector
    if selector not in NAMES:
        raise ValueError(
            f"Unknown selector {selector!r}. Choose one of {', '.join(NAMES)}, "
            "or an object from keras_selectaugment.selectors, such as Fixed(0.8)."
        )
    return Fixed(0.5) if selector == "fixed" and cutmix else _BY_NAME[selector]()


__all__ = [
    "NAMES",
    "Adaptive",
    "Fixed",
    "Linear",
    "OnlineRL",
    "OnlyChild",
    "OnlyParent",
    "Paper",
    "Random",
    "Selector",
    "get",
]
