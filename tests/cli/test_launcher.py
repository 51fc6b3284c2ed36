"""The environment in which the `selectaugment` command starts TensorFlow."""

import itertools
import os
import sys
from unittest import mock

import pytest

import selectaugment
from keras_selectaugment import cli
from keras_selectaugment.runs.settings import RECIPES, resolve_settings


@pytest.fixture
def launch_command(monkeypatch):
    """A function that runs the launcher without the command, and returns its environment."""
    monkeypatch.setattr(selectaugment, "gc", mock.Mock())
    monkeypatch.setattr(cli, "main", mock.Mock())

    def launch_command(command, **variables):
        monkeypatch.setattr(os, "environ", {"TF_CPP_MIN_LOG_LEVEL": "0", **variables})
        monkeypatch.setattr(sys, "argv", ["selectaugment", *command.split()])
        selectaugment.main()
        return os.environ

    return launch_command


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("train --network small-cnn", "1"),
        ("train --recipe=cifar10-small", "1"),
        ("compare", "1"),
        ("search", "1"),
        ("train --data photos", None),
        ("train --pretrained dinov2-small", None),
        ("train --recipe default", None),
        ("train --recipe", None),
        ("compare --pretrained=dinov2-small", None),
        ("compare --recipe default", None),
        ("evaluate run", None),
        ("export run", None),
        ("", None),
    ],
)
def test_onednn_is_enabled_only_to_train_convolutional_networks(command, expected, launch_command):
    assert launch_command(command).get("TF_ENABLE_ONEDNN_OPTS") == expected


def test_launcher_and_recipes_resolve_the_same_network(launch_command):
    network_options = [{}, {"network": "small-cnn"}]
    network_options += [{"pretrained": name} for name in ("dinov2-small", "ResNet50")]
    for recipe, options in itertools.product([None, *RECIPES], network_options):
        options = {"recipe": recipe, **options}
        arguments = " ".join(f"--{name} {value}" for name, value in options.items() if value)
        uses_onednn = "TF_ENABLE_ONEDNN_OPTS" in launch_command(f"train {arguments}")
        assert uses_onednn != resolve_settings(data="-", **options).uses_dinov2, arguments


def test_search_enables_gpu_memory_growth_unless_the_user_disables_it(launch_command):
    name = "TF_FORCE_GPU_ALLOW_GROWTH"
    environment = launch_command("search")
    assert (environment[name], environment["XLA_PYTHON_CLIENT_PREALLOCATE"]) == ("true", "false")
    assert launch_command("search", **{name: "false"})[name] == "false"
    assert name not in launch_command("train")
