import pytest
from data.inputs import make_scene, write_file, write_lines

from keras_selectaugment.cli import main


def test_audit_reads_the_given_columns_and_writes_its_table_and_page(tmp_path, capsys):
    for seed in range(30):
        write_file(tmp_path / f"photos/{seed}.png", make_scene(seed % 29))
    lines = (f"{seed}.png,{'ab'[seed % 2]},{seed % 3}" for seed in range(30))
    write_lines(tmp_path / "photos/table.csv", "file,kind,camera", *lines)
    arguments = ["audit", "--data", str(tmp_path / "photos"), "--label-column", "kind"]
    with pytest.raises(SystemExit, match="0"):
        main([*arguments, "--no-check-labels", "--out", str(tmp_path / "out")])
    assert "2 with another label" in capsys.readouterr().out
    assert (tmp_path / "out/audit.csv").read_text("utf-8").splitlines()[1:] == [
        '0.png,train,a,copy,"same pixels as 29.png (train, b)"',
        '29.png,train,b,copy,"same pixels as 0.png (train, a)"',
    ]
    assert "Duplicates with different labels" in (tmp_path / "out/audit.html").read_text("utf-8")

    with pytest.raises(SystemExit, match="1"):
        main([*arguments, "--out", str(tmp_path / "photos/out")])
    assert "inside the data directory" in capsys.readouterr().err
