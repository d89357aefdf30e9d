"""Words Pydantic's findings about a file of settings for the user."""

from collections.abc import Collection

from pydantic_core import ErrorDetails

from oarlock._base.checks import suggest


def describe_invalid(details: ErrorDetails, name: str, known: Collection[str]) -> str:
    """Returns a sentence about one wrong setting, to follow the name of its file.

    Args:
        details: One of a `ValidationError`'s errors.
        name: What to call the setting.
        known: The settings that may stand in its place.
    """
    if details["type"] == "extra_forbidden":
        return f"there is no setting {name!r}. {suggest(details['loc'][-1], known)}"
    if details["type"] == "missing":
        return f"it must give {name}."
    if details["type"] == "value_error":
        return f"{name}: {details['ctx']['error']}."
    return f"{name} is {details['input']!r:.200}. {details['msg']}."
