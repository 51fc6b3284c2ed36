"""A selector's learned weights as an `.npz` file."""

import os
from typing import Any

import numpy as np
from keras import ops

from keras_selectaugment.files import write_atomically
from keras_selectaugment.storage.migration import FORMAT, check_format, migrate_state
from keras_selectaugment.training.run_variables import RunVariables


def save_policy(run: RunVariables, path: str | os.PathLike, selector: str) -> None:
    policy: dict[str, Any] = run.get_policy()
    if not policy:
        raise ValueError(f"The selector {selector!r} learns nothing, so it has no policy.")
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, format=FORMAT, selector=selector, **policy)


def load_policy(run: RunVariables, path: str | os.PathLike, selector: str, freeze: bool) -> None:
    try:
        with np.load(path, allow_pickle=False) as file:
            stored = dict(file)
        version, stored_selector = stored.pop("format"), str(stored.pop("selector"))
    except FileNotFoundError:
        raise
    except Exception as error:
        raise ValueError(f"{path} is not a file that save_policy wrote.") from error
    check_format(version, str(path))
    if stored_selector != selector:
        raise ValueError(
            f"{path} holds a policy of the selector {stored_selector!r}, and this model's is "
            f"{selector!r}."
        )
    stored = migrate_state(stored, int(version), run.arguments, is_policy=True)
    if {k: v.shape for k, v in stored.items()} != {k: v.shape for k, v in run.get_policy().items()}:
        raise ValueError(
            f"{path} was trained with other intervals or another number of augmentations."
        )
    for key, variable in run.get_variables().items():
        if key in stored:
            variable.assign(stored[key])
        elif key.endswith(("/moments", "/updates")):
            variable.assign(ops.zeros(variable.shape))
    run.set_progress(frozen=int(freeze))
