"""The demo runs outside the checkout, after an install with nothing pinned: `make test-install`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
UV = os.environ.get("UV", "uv")

pytestmark = pytest.mark.install


def run_command(*arguments, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(arguments, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source_directory(tmp_path):
    """A copy of the project, without the files that git ignores."""
    copy = tmp_path / "source"
    names = run_command("git", "ls-files", "-zco", "--exclude-standard", cwd=ROOT).split("\0")
    for name in filter(lambda name: (ROOT / name).is_file(), names):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    return copy


def install_wheel_with_uv(source_directory, python):
    run_command(UV, "build", "--wheel", "--python", python, cwd=source_directory)
    (wheel,) = source_directory.glob("dist/*.whl")
    run_command(UV, "pip", "install", "--python", python, wheel, cwd=python.parent)


def install_git_url_with_pip(source_directory, python):
    identity = "-c", "user.name=test", "-c", "user.email="
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        run_command("git", *arguments, cwd=source_directory)
    url = f"git+file://localhost{source_directory}"
    run_command(python, "-m", "pip", "install", "--no-compile", url, cwd=python.parent)


def test_demo_runs_after_unpinned_install(source_directory, tmp_path):
    scripts, output_directory = tmp_path / "venv/bin", tmp_path / "selectaugment-demo"
    run_command(UV, "venv", "--seed", "--python", sys.executable, scripts.parent, cwd=tmp_path)
    (site_packages,) = scripts.parent.glob("lib/*/site-packages")
    # The second install keeps the dependencies that the first has resolved.
    for install in (install_wheel_with_uv, install_git_url_with_pip):
        run_command(UV, "pip", "uninstall", "--python", "venv", "keras-selectaugment", cwd=tmp_path)
        install(source_directory, scripts / "python")
        for path in (ROOT / "keras_selectaugment").rglob("*.json"):
            assert (site_packages / path.relative_to(ROOT)).exists()
    shutil.rmtree(source_directory)

    output = run_command(scripts / "selectaugment", "demo", "--epochs", "2", cwd=tmp_path)
    assert all(word in output for word in ("all", "none", "adaptive", "897 test digits"))
    assert (output_directory / "adaptive/saved_model/saved_model.pb").exists()
    assert (output_directory / "preview.png").exists()
    shutil.rmtree(scripts.parent)  # 3 GB, which pytest would keep for three runs
