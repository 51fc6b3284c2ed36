"""A run that stops and goes on ends with the bits of one that never stopped."""

import shutil
import signal

import numpy as np
import pytest
import resumable
import toy


def assert_resumes(directory, case, expected, *modes):
    toy.run_python_checked(resumable.__file__, directory, case, *modes)
    for mode in modes:
        toy.assert_same(list(np.load(directory / f"{mode}.npz").values()), expected)


@pytest.mark.parametrize(
    ("case", "modes"),
    [
        pytest.param("fixed", ["restored", "loaded"], marks=pytest.mark.core),
        pytest.param("validated", ["loaded"], marks=pytest.mark.slow),
        ("held", ["restored"]),
    ],
)
def test_run_resumes_exactly_in_a_new_process(case, modes, tmp_path):
    own, copy_directory = tmp_path / "own", tmp_path / "kept"
    callbacks = resumable.build_checkpoint_callbacks(
        own, lambda: shutil.copytree(own, copy_directory)
    )
    expected = resumable.train(resumable.build(case), case, callbacks=callbacks)
    assert_resumes(copy_directory, case, expected, *modes)


@pytest.mark.slow
def test_killed_run_resumes_exactly(tmp_path):
    killed = toy.run_python(resumable.__file__, tmp_path, "paper", "killed")
    assert killed.returncode == -signal.SIGKILL, killed.stdout[-4000:]
    expected = resumable.train(resumable.build("paper"), "paper")
    assert_resumes(tmp_path, "paper", expected, "restored")
