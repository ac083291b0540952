"""Frozen models that turn a site's images into maps. Only inference imports torch."""

from collections.abc import Iterator
from contextlib import contextmanager

from fedcrc.errors import FedcrcError, require_extra


def require_models_extra() -> None:
    require_extra("models", "Running a model", "torch", "monai")


@contextmanager
def explained(problem: str, remedy: str = "") -> Iterator[None]:
    """Report a failure of the user's model or config, which may raise anything, by its cause."""
    try:
        yield
    except FedcrcError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:  # MONAI wraps the telling error in several others
            cause = cause.__cause__
        reason = " ".join(str(cause).split())[:400].rstrip(".") or type(cause).__name__
        raise FedcrcError(f"{problem}: {reason}. {remedy}".strip()) from None
