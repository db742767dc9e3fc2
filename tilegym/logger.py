"""Logging goes through the standard library's `tilegym` logger."""

import functools
import logging
import os

__all__ = ["get_logger", "set_env_log_level", "set_log_level", "warn_once"]


def get_logger(name: str | None = None) -> logging.Logger:
    """The `tilegym` logger, or the one called `name`.

    Returns:
        The standard library's logger.

    Example:
        >>> tilegym.get_logger().name
        'tilegym'
    """
    return logging.getLogger(name or "tilegym")


def set_log_level(level: str) -> None:
    """Set the `tilegym` logger's level.

    Args:
        level: a name such as "debug" or "WARNING", in any case.

    Raises:
        ValueError: `logging` knows no such level.

    Example:
        >>> tilegym.set_log_level("error")
        >>> tilegym.get_logger().level
        40
    """
    get_logger().setLevel(level.upper())


def set_env_log_level(level: str) -> str:
    """Set the level here and, through `TILEGYM_LOG_LEVEL`, in child processes.

    Args:
        level: as in `set_log_level`.

    Returns:
        Its name, in upper case.

    Raises:
        ValueError: `logging` knows no such level.

    Example:
        >>> tilegym.set_env_log_level("warning")
        'WARNING'
    """
    set_log_level(level)
    os.environ["TILEGYM_LOG_LEVEL"] = level.upper()
    return level.upper()


@functools.cache
def warn_once(message: str, category: str | None = None) -> None:
    """Log a warning the first time that this `message` and `category` are seen.

    Example:
        >>> for step in range(3):
        ...     tilegym.warn_once("the batch is padded", "data")  # logs "[data] the batch is padded" once
    """
    get_logger().warning("%s", message if category is None else f"[{category}] {message}")


if _level := os.environ.get("TILEGYM_LOG_LEVEL", "").strip().upper():
    set_log_level(_level if _level in logging.getLevelNamesMapping() else "INFO")
