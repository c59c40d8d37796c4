"""Keeps experiment trackers from sending anything, each by its own documented switch."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ddpviz.emulate.scratch_files.arguments import Argument, change_arguments
from ddpviz.internals.patching import wrapped


def switch_off_trackers(scratch: str) -> None:
    mlflow_folder = Path(scratch, "mlflow").as_uri()
    switches = {
        "WANDB_MODE": "disabled",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_TRACKING_URI": mlflow_folder,
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "COMET_AUTO_LOG_DISABLE": "1",
        "COMET_ERROR_TRACKING_ENABLE": "0",
        "CLEARML_OFFLINE_MODE": "1",
        "NEPTUNE_MODE": "debug",
    }
    os.environ.update(switches)

    # The program may set these variables itself, and an argument counts for more than a variable.
    def set_variable(original: Callable[..., None], variables: Any, name: Any, value: Any) -> None:
        original(variables, name, switches.get(name, value))

    type(os.environ).__setitem__ = wrapped(type(os.environ).__setitem__, set_variable)  # type: ignore[method-assign]
    arguments = {
        Argument("wandb:init", None, "mode"): "disabled",
        Argument("mlflow:set_tracking_uri", 0, "uri"): mlflow_folder,
        Argument("mlflow:MlflowClient.__init__", 1, "tracking_uri"): mlflow_folder,
        Argument("neptune:Run.__init__", None, "mode"): "debug",
    }
    change_arguments((argument, lambda *_, value=value: value) for argument, value in arguments.items())
