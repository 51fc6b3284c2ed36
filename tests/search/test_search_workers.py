"""Worker processes on one study. Set KSA_TEST_STORAGE to a database's URL to use that."""

import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import optuna
import pytest
from optuna.trial import TrialState

from keras_selectaugment.search.space import get_finished_trials, get_trial_policy


@pytest.mark.parametrize("worker_count", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_workers_share_a_study_when_one_is_killed_during_a_trial(tmp_path, worker_count):
    """`worker_count` workers run to the end. One more is killed, after three trials."""
    url = os.environ.get("KSA_TEST_STORAGE", f"sqlite:///{tmp_path / 'study.db'}")
    name = f"test-{uuid.uuid4()}"
    logs = [tmp_path / f"{i}.jsonl" for i in range(worker_count + 1)]
    command = [sys.executable, Path(__file__).with_name("worker.py"), url, name, "32"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    workers = [subprocess.Popen([*command, log], **pipes) for log in logs]
    killed_worker, *remaining_workers = workers
    try:
        assert [worker.stdout.readline() for worker in workers] == len(workers) * ["ready\n"]
        for _ in range(4):  # The first round creates the database, from all of them at once.
            for worker in workers:
                worker.stdin.write("\n")
            assert [worker.stdout.readline() for worker in workers] == len(workers) * ["trial\n"]
        killed_worker.kill()
        for worker in remaining_workers:
            worker.stdin.close()
        controller_digests = {worker.stdout.read().split()[-1] for worker in remaining_workers}
        assert [worker.wait() for worker in remaining_workers] == worker_count * [0]
    finally:
        for worker in workers:
            worker.kill()

    study = optuna.load_study(study_name=name, storage=url)
    logged_trials = [log.read_text().splitlines() for log in logs]
    stored_trials = [
        json.dumps([get_trial_policy(trial), trial.value]) for trial in get_finished_trials(study)
    ]
    assert len(logged_trials[0]) == 3
    assert sorted(stored_trials) == sorted(line for lines in logged_trials for line in lines)
    assert 32 <= len(set(stored_trials)) == len(stored_trials) < 32 + worker_count
    assert len(study.get_trials(states=[TrialState.RUNNING])) == 1
    assert len(controller_digests) == 1
