"""Cron expressions as KFP reads them. It starts with a field for seconds, and would misread the usual five."""

import re

from trainlane.errors import InputError

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_DAYS = ["sun", "mon", "tue", "wed", "thu", "fri", "sat"]
_FIELDS: list[tuple[str, int, int, list[str]]] = [
    ("second", 0, 59, []),
    ("minute", 0, 59, []),
    ("hour", 0, 23, []),
    ("day of the month", 1, 31, []),
    ("month", 1, 12, _MONTHS),
    ("day of the week", 0, 7, _DAYS),
]
_SHORTHAND = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


def for_kfp(cron: str) -> str:
    """Six checked fields. The server takes some that are wrong, and then never starts a run."""
    fields = _SHORTHAND.get(cron.strip(), cron).split()
    if len(fields) not in (5, 6):
        raise InputError(f"The schedule '{cron}' should have five fields: minute, hour, day, month and weekday.")
    fields = ["0", *fields][-6:]
    try:
        return " ".join(
            ",".join(_checked(item, *kind) for item in field.split(","))
            for field, kind in zip(fields, _FIELDS, strict=True)
        )
    except ValueError as error:
        raise InputError(f"The schedule '{cron}' is wrong: {error}.") from None


def _checked(item: str, what: str, low: int, high: int, names: list[str]) -> str:
    match = re.fullmatch(r"(?:[*?]|(\w+)(?:-(\w+))?)(?:/([1-9]\d*))?", item.lower(), re.ASCII)
    words = [word for word in (match[1], match[2]) if word] if match else []
    ends = [names.index(word) + low if word in names else int(word) if word.isdigit() else -1 for word in words]
    if not match or ends != sorted(ends) or not all(low <= end <= high for end in ends):
        raise ValueError(f"'{item}' is no {what} from {low} to {high}")
    if names is _DAYS and 7 in ends:  # KFP knows Sunday only as 0
        return ",".join(str(day % 7) for day in range(ends[0], 8, int(match[3] or 1)))
    return item
