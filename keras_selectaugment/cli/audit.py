"""`selectaugment audit`."""

from typing import Annotated, Any

import typer

from keras_selectaugment.analysis.audit import FEATURE_RESOLUTION, audit_data, compute_features
from keras_selectaugment.cli.options import DataSource, Out, add_settings_options
from keras_selectaugment.cli.output import console, print_lines, print_table
from keras_selectaugment.data import load_data
from keras_selectaugment.data.outputs import check_outside
from keras_selectaugment.runs.settings import LAYOUT_OPTIONS

_PRINTED_FINDING_COUNT = 10


@add_settings_options(*LAYOUT_OPTIONS)
def audit(
    data: DataSource,
    out: Out,
    check_labels: Annotated[
        bool, typer.Option(help="Look for wrong labels too. This downloads DINOv2-small once.")
    ] = True,
    **layout: Any,
) -> None:
    """List duplicates, near-duplicates and suspected wrong labels in OUT/audit.csv and a page.

    \b
    Your data is not changed:
      selectaugment audit --data photos --out audit
    """
    check_outside(data, out)
    with console.status("Reading the images"):
        dataset = load_data(data, resize="squash", max_image_size=FEATURE_RESOLUTION, **layout)
    print_lines(*dataset.describe())
    check_labels = check_labels and dataset.task == "classification"
    with console.status("Auditing"):
        result = audit_data(dataset, compute_features(dataset) if check_labels else None)
    table_path, page_path = result.save(out)
    if findings := result.findings[:_PRINTED_FINDING_COUNT]:
        rows = [(f.samples[0].file, f.samples[0].label, f.finding, f.detail) for f in findings]
        print_table([("File", "Label", "Finding", "Detail"), *rows], "The worst findings")
    print_lines(*result.describe(), f"Table: {table_path}", f"Page: {page_path}")
