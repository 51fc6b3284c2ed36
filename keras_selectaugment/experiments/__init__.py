"""The paper's comparisons, tables and figures, and the demo."""
