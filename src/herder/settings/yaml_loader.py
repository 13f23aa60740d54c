"""PyYAML, with what YAML 1.2 and JSON allow and it does not."""

# mypy: allow-untyped-calls

import re
from typing import Any

import yaml

_SPACE = re.compile(r"[ \t]+")


class Loader(yaml.SafeLoader):
    def scan_to_next_token(self) -> None:
        """A tab is white space, except where it would indent."""
        super().scan_to_next_token()
        while space := _SPACE.match(self.buffer, self.pointer):
            indents = (
                not self.flow_level
                and self.buffer.count(" ", self.pointer - self.column, self.pointer) == self.column
            )
            if indents and self.buffer[space.end()] not in "#\n\0":
                raise self._error("indent with spaces, not tabs")
            self.forward(len(space[0]))
            super().scan_to_next_token()

    def scan_flow_scalar(self, style: str) -> Any:
        """JSON escapes an emoji as a surrogate pair."""
        token = super().scan_flow_scalar(style)
        try:
            token.value = token.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise self._error("a string holds half of a surrogate pair") from None
        return token

    def _error(self, problem: str) -> yaml.MarkedYAMLError:
        return yaml.MarkedYAMLError(problem=problem, problem_mark=self.get_mark())


# YAML 1.1 would read `1e-05` as text.
Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"-?[0-9]+(\.[0-9]+)?[eE][-+]?[0-9]+$"), list("-0123456789")
)
