"""One run of the command, from its settings to its report, predictions and exports."""

from keras_selectaugment.runs.directory.run import Run
from keras_selectaugment.runs.exporting.artifact import export
from keras_selectaugment.runs.pipeline import train
from keras_selectaugment.runs.prediction import Predictor
from keras_selectaugment.runs.training import load_checkpoint

__all__ = ["Predictor", "Run", "export", "load_checkpoint", "train"]
