"""`edge models`."""

from dataclasses import asdict

from edge.models import model_class, model_names


def models() -> None:
    """List the models, and the settings that --set changes."""
    for name in sorted(model_names()):
        cls = model_class(name)
        print(f"{name} ({cls.task}): {cls.__doc__}")
        for key, value in asdict(cls.defaults).items():
            print(f"  {key}={value}")
