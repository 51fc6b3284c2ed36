"""An audit's result, as lines of text, `audit.csv` and `audit.html`."""

import csv
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from html import escape
from pathlib import Path

import numpy as np

from keras_selectaugment.analysis.audit import findings
from keras_selectaugment.analysis.audit.findings import Finding
from keras_selectaugment.analysis.pages import render_page, render_pixels
from keras_selectaugment.data import Data
from keras_selectaugment.data.outputs import escape_cell, save_output

COLUMNS = ("file", "split", "label", "finding", "detail")
MAX_FINDINGS_PER_SECTION = 48
_SECTION_TITLES = {
    findings.LABEL_CONFLICT: "Duplicates with different labels",
    findings.LEAK: "Duplicates in different splits",
    findings.SUSPECT_LABEL: "Suspected wrong labels",
    findings.REDUNDANCY: "Duplicates within one split",
}


@dataclass(frozen=True, eq=False)
class Audit:
    """The `findings` about `data`, worst first. `checked_count` labels were checked."""

    data: Data
    findings: list[Finding]
    checked_count: int

    def describe(self) -> list[str]:
        """Return lines that count the findings."""
        counts = Counter(finding.severity for finding in self.findings)
        kinds = Counter(finding.finding for finding in self.findings)
        sample_count = sum(map(len, self.data.splits.values()))
        duplicates = (
            f"Of {sample_count:,} images, {kinds['copy']:,} have an exact duplicate and "
            f"{kinds['near_copy']:,} a near-duplicate"
        )
        if kinds["copy"] or kinds["near_copy"]:
            duplicates += (
                f": {counts[findings.LABEL_CONFLICT]:,} with another label, and "
                f"{counts[findings.LEAK]:,} more in another split"
            )
        labels = f"{kinds['suspect_label']:,} of {self.checked_count:,} labels may be wrong."
        return [f"{duplicates}.", labels if self.checked_count else "The labels were not checked."]

    def save(self, directory: str | Path) -> tuple[Path, Path]:
        """Write `audit.csv` and `audit.html` to `directory`, and return their paths."""
        directory = Path(directory).expanduser()
        page = render_page("Data audit", self._render_body())
        return (
            save_output(directory / "audit.csv", self._write_csv),
            save_output(directory / "audit.html", lambda path: path.write_text(page, "utf-8")),
        )

    def _write_csv(self, path: Path) -> None:
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(COLUMNS)
            writer.writerows(map(escape_cell, finding.cells) for finding in self.findings)

    def _render_body(self) -> Iterator[str]:
        yield "<h1>Data audit</h1>"
        yield from (f'<p class="headline">{escape(line)}</p>' for line in self.describe())
        yield "<p>No file or label was changed. audit.csv lists every finding.</p>"
        for severity, title in _SECTION_TITLES.items():
            section: dict[frozenset, Finding] = {}  # A pair is shown once.
            for finding in self.findings:
                if finding.severity == severity:
                    section.setdefault(frozenset(finding.samples), finding)
            if section:
                yield f"<h2>{title}</h2>"
                shown = list(section.values())[:MAX_FINDINGS_PER_SECTION]
                yield from map(self._render_finding, shown)
            if len(section) > MAX_FINDINGS_PER_SECTION:
                yield f"<p>{len(section) - MAX_FINDINGS_PER_SECTION:,} more are in audit.csv.</p>"
        yield "<h2>The data</h2><ul>"
        yield from (f"<li>{escape(line)}</li>" for line in self.data.describe())
        yield "</ul>"

    def _render_finding(self, finding: Finding) -> str:
        images, sample = [], finding.samples[0]
        for file, split, _, position, _ in finding.samples:
            (pixels,), _ = self.data.splits[split].take(slice(position, position + 1)).arrays()
            images.append(render_pixels(pixels, file))
        return (
            f'<figure style="width: {144 * len(images)}px">{"".join(images)}<figcaption>'
            f"<b>{escape(sample.label)}</b>: {escape(sample.file)} ({sample.split})<br>"
            f"<small>{escape(finding.detail)}</small></figcaption></figure>"
        )


def audit_data(data: Data, features: Mapping[str, np.ndarray] | None = None) -> Audit:
    """Find duplicates, near-duplicates and suspected wrong labels. The data is not modified.

    Labels are checked in the splits for which `features` has pretrained features, by split name.
    """
    results = list(findings.find_duplicates(data))
    if features:
        results += findings.find_suspect_labels(data, features)
    results.sort(key=lambda finding: finding.severity)
    return Audit(data, results, sum(map(len, (features or {}).values())))
