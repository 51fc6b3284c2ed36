"""One run of the command, from its settings to its report, predictions and exports."""

from keras_selectaugment.runs.directory.run import Run
from keras_selectaugment.runs.execution import load_checkpoint
from keras_selectaugment.runs.exporting.artifact import export
from keras_selectaugment.runs.pipeline import train
from keras_selectaugment.runs.prediction import Predictor

__all__ = ["Predictor", "Run", "export", "load_checkpoint", "train"]
