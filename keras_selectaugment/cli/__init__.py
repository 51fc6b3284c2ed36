"""The `selectaugment` command: arguments and printing."""

import logging
import os
import warnings
from collections.abc import Callable, Sequence

import typer

from keras_selectaugment.cli.experiments import compare, demo, figures
from keras_selectaugment.cli.inference import evaluate, export, predict
from keras_selectaugment.cli.output import print_lines
from keras_selectaugment.cli.search import search
from keras_selectaugment.cli.train import audit, preview, recipes, train

_EXPECTED_ERRORS = (ValueError, OSError, ImportError, FloatingPointError)
_COMMANDS: list[Callable[..., None]] = [demo, train, audit, evaluate, predict, export]
_COMMANDS += [preview, compare, figures, search, recipes]

app = typer.Typer(
    help="Train image classifiers that choose their own augmentation.\n\n"
    "\b\nStart with:\n  selectaugment demo\n  selectaugment train --data photos --out run",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in _COMMANDS:
    # Without `short_help`, the list of commands truncates each summary.
    app.command(short_help=(command.__doc__ or "").partition("\n")[0])(command)


def main(args: Sequence[str] | None = None) -> None:
    logging.getLogger("tensorflow").setLevel(logging.ERROR)  # It logs each new run as a retrace.
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print_lines(
            f"Warning: {message}", is_error=True
        )
        # Pillow warns about invalid tags without naming the file.
        warnings.filterwarnings("ignore", module="PIL")
        try:
            app(args, prog_name="selectaugment")
        except Exception as error:
            # TensorBoard reports a full disk with a TensorFlow exception, not `OSError`.
            is_expected = isinstance(error, _EXPECTED_ERRORS) or "No space left" in str(error)
            if not is_expected or os.environ.get("SELECTAUGMENT_TRACEBACK"):
                raise
            print_lines(f"Error: {error}", is_error=True)
            raise SystemExit(1) from error
