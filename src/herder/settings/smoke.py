"""The settings of `herder smoke`."""

from dataclasses import dataclass

from herder.settings.schema import setting


@dataclass(frozen=True, kw_only=True)
class SmokeSettings:
    """Smoke test"""

    suite: str = setting("", "The suite's YAML or JSON file.")
    url: str | None = setting(None, "Test this running gateway, in place of what the suite names.")
    api_key: str | None = setting(None, "Sent as a bearer token.")
    update: bool = setting(False, "Rewrite the goldens from the answers, unless a case fails.")
    junit: str | None = setting(None, "Write the results to this JUnit XML file.")
    copies: int = setting(2, "How many of each case are sent in the concurrent round.", minimum=1, maximum=64)
    timeout_secs: float = setting(300, "The longest that one request may take.", minimum=0.01)
