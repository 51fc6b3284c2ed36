"""The environment in which the `selectaugment` command starts TensorFlow."""

import os
import sys
from unittest import mock

import pytest

import selectaugment
from keras_selectaugment import cli


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("train --network small-cnn", "1"),
        ("train --recipe=cifar10-small", "1"),
        ("compare", "1"),
        ("search", "1"),
        ("train --data photos", None),
        ("evaluate run", None),
        ("export run", None),
    ],
)
def test_onednn_is_enabled_only_to_train_convolutional_networks(command, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", {"TF_CPP_MIN_LOG_LEVEL": "0"})
    monkeypatch.setattr(sys, "argv", ["selectaugment", *command.split()])
    monkeypatch.setattr(selectaugment, "gc", mock.Mock())
    monkeypatch.setattr(cli, "main", mock.Mock())
    selectaugment.main()
    assert os.environ.get("TF_ENABLE_ONEDNN_OPTS") == expected
