"""Files a second: `Predictor` beside a loop over `keras.utils.load_img` and the SavedModel.

    python benchmarks/command/predict.py RUN DIRECTORY [--stream 100000]

RUN is a finished `selectaugment train`. Both methods read the same files, in turn, after a warm-up.
--stream also predicts that many links to the directory's images, and shows the memory meanwhile.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from keras_selectaugment.data import file_listing
from keras_selectaugment.runs import Predictor


def get_resident_megabytes():
    """Resident memory, on Linux."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def measure_streaming(predictor, files, count):
    with tempfile.TemporaryDirectory() as directory:
        for index, file in zip(range(count), itertools.cycle(files)):
            Path(directory, f"{index}{file.suffix}").symlink_to(file.resolve())
        for index, _ in enumerate(predictor(directory), 1):
            if index % (count // 5) == 0 or index == count // 50:
                print(f"after {index:,} files: {get_resident_megabytes():.0f} MB", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--files", type=int, default=2000, help="the most to time")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--stream", type=int, default=0)
    args = parser.parse_args()
    files = list(filter(file_listing.is_image, file_listing.list_files(args.directory)))[
        : args.files
    ]
    predictor, exported = Predictor(args.run), tf.saved_model.load(args.run / "saved_model")
    height, width, channels = predictor.reading.shape
    options = {
        "target_size": (height, width),
        "color_mode": "rgb" if channels == 3 else "grayscale",
    }

    def run_loop(files):
        for file in files:
            pixels = keras.utils.img_to_array(keras.utils.load_img(file, **options))
            np.argmax(exported.serve(pixels[None]))

    def run_predictor(files):
        assert all(prediction.error is None for prediction in predictor(*files))

    rates = {method: [] for method in (run_loop, run_predictor)}
    for index, method in itertools.product(range(args.rounds + 1), rates):
        start = time.perf_counter(), time.process_time()
        method(files if index else files[:300])
        seconds = time.perf_counter() - start[0], time.process_time() - start[1]
        rates[method] += [[len(files) / each for each in seconds]] * bool(index)
    for clock, column in (("wall", 0), ("CPU", 1)):
        loop_rates, predictor_rates = (
            [rate[column] for rate in rates[method]] for method in (run_loop, run_predictor)
        )
        ratios = [a / b for a, b in zip(predictor_rates, loop_rates, strict=True)]
        print(
            f"files a {clock} second: loop {statistics.median(loop_rates):.0f}, Predictor "
            f"{statistics.median(predictor_rates):.0f}; ratio {statistics.median(ratios):.2f} "
            f"({min(ratios):.2f} to {max(ratios):.2f})"
        )
    if args.stream:
        measure_streaming(predictor, files, args.stream)


if __name__ == "__main__":
    main()
