"""The formats of model files and selector policies, their migrations, and the export."""
