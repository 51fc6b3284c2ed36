from keras_selectaugment.data import outputs


def test_output_overwrites_only_unmodified_outputs(tmp_path):
    def save_text(text):
        return outputs.save_output(tmp_path / "table.md", lambda path: path.write_text(text)).name

    assert [save_text("one"), save_text("two")] == ["table.md"] * 2
    (tmp_path / "table.md").write_text("two, with my remarks")
    assert [save_text("three"), save_text("four")] == ["table-2.md"] * 2
    texts = {path.name: path.read_text() for path in tmp_path.glob("table*")}
    assert texts == {"table.md": "two, with my remarks", "table-2.md": "four"}
