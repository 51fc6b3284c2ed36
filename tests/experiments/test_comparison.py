import csv
from dataclasses import replace

import pytest
from fakes import save_arrays

from keras_selectaugment.experiments import comparison
from keras_selectaugment.experiments.tables import PUBLISHED, TABLES, Grid
from keras_selectaugment.runs.settings import PAPER_POOL, RECIPES, resolve_settings


@pytest.fixture
def options(tmp_path):
    data = save_arrays(tmp_path / "data.npz")
    return {"data": data, "augmentation": "mixup", "epochs": 4, "validation_size": 5}


@pytest.fixture
def trained_cells(monkeypatch):
    """Replaces training with a stub whose accuracy encodes the seed and the selector."""
    cells = []

    def train_model(cell, run, data, *_, **__):
        cells.append(cell)
        run.initialize(cell, data)
        accuracy = (0.8 if cell.selector == "paper" else 0.5) + cell.seed / 100
        costs = {"selector_parameters": 7, "seconds": 2.0, "cpu_seconds": 1.0}
        run.save_result({"test_accuracy": accuracy, "augment_ratio": 0.25, **costs}, None)

    monkeypatch.setattr(comparison, "train_model", train_model)
    return cells


def test_tables_share_cells_skip_finished_ones_and_quote_the_paper(
    trained_cells, options, tmp_path
):
    def compare(*tables, **kwargs):
        grid = Grid(augmentations=["mixup"])
        return comparison.compare(tmp_path / "t", "cifar10-small", tables, grid, **options | kwargs)

    first, ablation = compare("selectors", "ablation")
    assert len(trained_cells) == 3 * (1 + 7 + 2)
    assert ["mixup", "paper", "81.00 ± 1.00", "25", "97.33 ± 0.06"] in first.text_rows
    assert "| mixup | only_child | 51.00 ± 1.00 | 25 | 97.21 |" in ablation.markdown
    assert (tmp_path / "t/ablation.md").read_text("utf-8") == ablation.markdown
    with (tmp_path / "t/selectors.csv").open(encoding="utf-8-sig") as file:
        rows = {row["Selector"]: row for row in csv.DictReader(file)}
    assert (rows["none"]["Accuracy (%)"], rows["none"]["Accuracy (%) SD"]) == ("51.0", "1.0")
    assert (rows["none"]["Published"], rows["adaptive"]["Published"]) == ("96.13 ± 0.13", "")

    trained_cells.clear()
    (cost,) = compare("cost", seeds=[2, 3])
    assert {(cell.selector, cell.seed) for cell in trained_cells} == {
        ("all", 3),
        ("paper", 3),
        ("adaptive", 3),
    }
    assert "7.9 GPU hours" in cost.text_rows[2][-1]
    with pytest.raises(FileExistsError, match="epochs"):
        compare("cost", epochs=9)


def test_every_row_of_every_table_gets_its_own_run(trained_cells, options, tmp_path):
    reports = comparison.compare(tmp_path / "t", tables=list(TABLES), seeds=[0], **options)
    assert (
        len(trained_cells) == len(set(trained_cells)) == len(list((tmp_path / "t/runs").iterdir()))
    )
    assert all("Published" not in report.text_rows[0] for report in reports)
    cell = resolve_settings("scratch", selector="paper", **options)
    for overrides in (
        {"augmentation": PAPER_POOL},
        {"batch_size": 256, "intervals": 100},
        {"pretrain_beside": "resnet-18", "freeze_policy": True},
        {"augmentation": "autoaugment", "selector": "all", "sub_policies": 5},
        {"augmentation": "autoaugment", "selector": "all", "randomize": "levels"},
        {"augmentation": "autoaugment", "selector": "all", "autoaugment_policy": "svhn"},
    ):
        assert replace(cell, **overrides) in trained_cells


def test_every_published_value_has_a_recipe_and_a_row():
    keys = {
        row.key
        for table in TABLES.values()
        for grid in (Grid(), Grid(augmentations=["autoaugment"]))
        for row in table.list_rows(grid, resolve_settings("cifar10-wrn-28-10"))
    }
    assert set(PUBLISHED) <= set(RECIPES)
    assert {key for column in PUBLISHED.values() for key in column} <= keys


def test_invalid_cell_raises_before_training(trained_cells, options, tmp_path):
    for grid in (Grid(transfer=["nowhere.json"]), Grid(sub_policy_counts=[99]), Grid(["all", "x"])):
        with pytest.raises(ValueError, match=r"nowhere|99|'x'"):
            comparison.compare(tmp_path / "t", None, ["policies"], grid, **options)
    assert not trained_cells


def test_file_names_stay_text_in_the_tables(trained_cells, options, tmp_path):
    (file := tmp_path / "=a|b_*c*.json").write_text('[[["invert", 1, 0], ["rotate", 1, 3]]]')
    (report,) = comparison.compare(
        tmp_path / "t", None, ["policies"], Grid(transfer=[str(file)]), [0], **options
    )
    assert r"| carried over from =a\|b\_\*c\*.json | all |" in report.markdown
    assert not any(
        str(cell).startswith(tuple("=+-@")) for row in report.numeric_rows for cell in row
    )
