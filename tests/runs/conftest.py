import shutil
from dataclasses import replace

import pytest
from fakes import save_arrays, train_run

from keras_selectaugment.runs import Run
from keras_selectaugment.runs.execution import get_baseline_settings
from keras_selectaugment.runs.settings import Settings


@pytest.fixture
def settings(tmp_path):
    data = save_arrays(tmp_path / "data.npz")
    return Settings(data, augmentation="mixup", selector="linear", epochs=4, batch_size=15)


@pytest.fixture(scope="session")
def shared_run(tmp_path_factory):
    """One epoch at a learning rate of 0: quick to compile, and easy to beat."""
    root = tmp_path_factory.mktemp("finished")
    settings = Settings(save_arrays(root / "data.npz"), epochs=1, batch_size=15)
    return train_run(replace(get_baseline_settings(settings), learning_rate=0.0), root / "run")


@pytest.fixture
def finished_run(shared_run, tmp_path):
    return Run(shutil.copytree(shared_run.path, tmp_path / "run"))
