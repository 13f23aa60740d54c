"""An engine's facts, as the text that `/workers` shows."""


def labels(**facts: str | float | None) -> dict[str, str]:
    return {key: label(value) for key, value in facts.items() if value}


def label(value: str | float) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
