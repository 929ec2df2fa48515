"""Switches off the reports that edge's dependencies send to their makers by default."""

import os

_OFF = {
    "ORT_DISABLE_TELEMETRY": "1",  # Importing onnxruntime writes a device id and starts an uploader.
    "HF_HUB_DISABLE_TELEMETRY": "1",  # It covers transformers, timm and hf_xet too.
    "RAY_USAGE_STATS_ENABLED": "0",
}


def disable_telemetry() -> None:
    """Each library reads its variable as it is imported. A value that the user has set is kept."""
    for name, value in _OFF.items():
        os.environ[name] = os.environ.get(name) or value


def onnxruntime_telemetry_wanted() -> bool:
    return os.environ.get("ORT_DISABLE_TELEMETRY") == "0"
