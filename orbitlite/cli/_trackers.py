"""Makes the trackers that a config names."""

from collections.abc import Callable

from orbitlite.cli import _secrets
from orbitlite.cli._config import Config
from orbitlite.cli._errors import UsageError
from orbitlite.reporting import MLflowTracker, Tracker, WandbTracker

_KINDS: dict[str, Callable[..., Tracker]] = {"mlflow": MLflowTracker, "wandb": WandbTracker}


def trackers_of(config: Config) -> list[Tracker]:
    """Builds the trackers of `trainer.trackers`, each with the redacted config to record."""
    settings, trackers = _secrets.recorded(config), []
    settings["trainer"]["trackers"] = None
    for name, arguments in (config.trainer.trackers or {}).items():
        try:
            trackers.append(_KINDS[name](**arguments or {}, config=settings))
        except (ImportError, TypeError, ValueError) as error:
            raise UsageError(f"In `trainer.trackers.{name}`: {error}") from None
    return trackers
