import subprocess
import sys
from dataclasses import replace

import pytest
from fakes import read_files, save_arrays, train_run

from keras_selectaugment import runs
from keras_selectaugment.files import TEMPORARY_PREFIX
from keras_selectaugment.runs import Run
from keras_selectaugment.runs.plan import load_run_data


def test_other_runs_and_files_are_never_overwritten(settings, tmp_path):
    Run(tmp_path / "run").initialize(settings, load_run_data(settings))
    other_data = save_arrays(tmp_path / "other.npz", offset=1)
    expected = read_files(tmp_path)
    with pytest.raises(FileExistsError, match="epochs is 4, not 5"):
        train_run(replace(settings, epochs=5), tmp_path / "run")
    with pytest.raises(FileExistsError, match="labels or splits differ"):
        train_run(replace(settings, data=other_data), tmp_path / "run")
    for path in (tmp_path, other_data):
        with pytest.raises(FileExistsError, match="not a run"):
            train_run(settings, path)
    with pytest.raises(ValueError, match="inside the data"):
        runs.train(tmp_path, tmp_path / "new")
    for invalid in ({"network": "x"}, {"selector": "paper", "pretrain_beside": "x"}):
        with pytest.raises(ValueError, match="Unknown network"):
            train_run(replace(settings, **invalid), tmp_path / "new/run")
    assert read_files(tmp_path) == expected
    assert not (tmp_path / "new").exists()


def test_changed_policy_file_makes_a_different_run(settings, tmp_path):
    (path := tmp_path / "policy.json").write_text("[]")
    settings, data = replace(settings, autoaugment_policy=str(path)), load_run_data(settings)
    Run(tmp_path / "run").initialize(settings, data)
    path.write_text("[[]]")
    with pytest.raises(FileExistsError, match="autoaugment_policy"):
        Run(tmp_path / "run").check_settings(settings, data)


def test_second_process_is_refused_before_it_reads_data_and_a_kill_frees_the_lock(tmp_path):
    script = "import sys, filelock; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); "
    script += "print(flush=True); input()"
    (path := tmp_path / "run").mkdir()
    command = [sys.executable, "-c", script, path / ".lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with pytest.raises(BlockingIOError, match="Another process"):
            runs.train(tmp_path / "missing.npz", path)
        process.kill()
    with Run(path).lock(), pytest.raises(BlockingIOError), Run(path).lock():
        pass


def test_temporary_files_of_a_killed_process_are_removed(finished_run):
    expected = read_files(finished_run.path)
    for parent in (finished_run.path, finished_run.checkpoint_directory):
        (directory := parent / f"{TEMPORARY_PREFIX}abc/saved_model").mkdir(parents=True)
        (directory / "saved_model.pb").write_bytes(b"partial")
    train_run(finished_run.settings, finished_run.path)
    assert read_files(finished_run.path) == expected


def test_corrupt_files_are_named_and_a_resaved_history_is_read(finished_run):
    run, settings, history = finished_run, finished_run.settings, finished_run.history
    (run.path / "result.json").unlink()
    path = run.path / "history.csv"
    path.write_text("\ufeff" + path.read_text().replace(",", ";").replace(".", ","), "utf-8")
    assert run.history == history
    path.write_text("epoch;loss\n1;1.234.567\n")
    with pytest.raises(ValueError, match=r"history\.csv"):
        train_run(settings, run.path)
    for path, load in (
        (run.checkpoint_directory / "epoch-1.weights.h5", lambda: train_run(settings, run.path)),
        (run.model_path, run.load_model),
    ):
        path.write_bytes(path.read_bytes()[:5000])
        with pytest.raises(ValueError, match=f"{path.name} cannot be loaded") as error:
            load()
        assert "\n" not in str(error.value)
    (run.path / "settings.json").write_text('{"version": 1, "theme": "dark"}')
    with pytest.raises(ValueError, match=r"settings\.json is not that of a run"):
        train_run(settings, run.path)
