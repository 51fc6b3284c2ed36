"""Package metadata. Settings for the tools are in pyproject.toml."""

from pathlib import Path

from setuptools import find_packages, setup

CORE = ["h5py", "keras>=3.13.2", "packaging", "tensorflow>=2.21"]
CORE += ["numpy<2.6"]  # TensorFlow 2.22.1 accepts NumPy 2.6 and then fails to import.
# Dependencies of the `selectaugment` command. Importing the package loads none of them.
COMMAND = ["matplotlib>=3.9.2", "optuna>=4.0", "pillow>=11.0", "scikit-learn>=1.6", "typer"]
COMMAND += ["filelock", "huggingface_hub", "pandas", "pyarrow", "safetensors"]
COMMAND += ["joblib", "rich", "scipy", "sqlalchemy", "tensorboard"]
# Later releases need a newer Pillow than Colab's, which its kernel imports before the first cell.
COMMAND += ["pillow-heif", "pillow-heif<1.9; python_version == '3.13'"]
# Under huggingface_hub, this release overflows on a long HF_HUB_ETAG_TIMEOUT and downloads nothing.
COMMAND += ["httpcore2!=2.19.0"]
DATASETS = ["importlib_resources", "tensorflow-datasets"]
ALL = ["ai-edge-litert", "jax", "onnx", "onnxruntime", "tf2onnx", *DATASETS]
# KerasCV and KerasHub import a private module that Keras 3.16 moved.
OLD_KERAS = "keras<3.16"
TEST = ["hypothesis", "ipykernel", "keras-tuner", "nbclient", "nbformat", "pytest", "pytest-xdist"]

setup(
    name="keras-selectaugment",
    version="0.2.0",
    description="SelectAugment for Keras 3: image augmentation that tunes itself during fit",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    # Colab has Python 3.13. TensorFlow has no build for 3.15, so 3.14 is the latest that works.
    python_requires=">=3.13,<3.15",
    packages=find_packages(include=["keras_selectaugment*"]),
    py_modules=["selectaugment"],
    package_data={"": ["py.typed", "*.json"]},
    install_requires=[*CORE, *COMMAND],
    extras_require={
        "kerascv": ["keras-cv>=0.9.0", OLD_KERAS],
        "kerashub": ["keras-hub", OLD_KERAS],
        # tensorflow-datasets reads the masks of CUB with OpenCV.
        "cub": ["opencv-python-headless", *DATASETS],
        "all": ALL,
        "test": TEST,
        "dev": [*ALL, *TEST, "import-linter", "mypy", "ruff"],
    },
    entry_points={"console_scripts": ["selectaugment=selectaugment:main"]},
)
