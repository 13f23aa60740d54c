"""What is known of one model's media: its family, if it has one here, and how its prompts mark an item."""

import logging

from herder.core.errors import SetupError
from herder.core.media import Modality
from herder.formats.base import ModelFormat
from herder.formats.markup import Mark, Markup
from herder.media.families.base import Expansion, Family
from herder.media.families.registry import load_family
from herder.media.layout import Layout

log = logging.getLogger(__name__)


class MediaModel:
    """Making one blocks."""

    def __init__(self, format: ModelFormat) -> None:
        self._tokenizer = format.tokenizer
        self.identity = format.fingerprint.encode()
        """The fingerprint covers the tokenizer and the preprocessing settings."""
        self.family: Family | None = None
        self._placeholders: dict[Modality, int] = {}
        try:
            if family := load_family(format.media_files):
                self._placeholders = {
                    modality: ids[0]
                    for modality, anchor in family.anchors.items()
                    if len(ids := self._tokenizer.encode(anchor.placeholder)) == 1
                }
                if not self._placeholders:
                    raise SetupError(f"The tokenizer lacks the placeholder tokens of {family.name}")
                self.family = family
        except SetupError as error:
            log.warning("The gateway cannot preprocess this model's media. %s", error)
        self.markup = format.probe_markup()
        if self.family:
            self.markup = self._markup_of(self.family, self.markup)

    def preprocesses(self, modality: Modality) -> bool:
        return modality in self._placeholders

    def layout(self, modality: Modality, expansion: Expansion) -> Layout:
        return Layout.of(expansion, self._placeholders[modality], self._tokenizer.encode)

    def unexpanded(self, modality: Modality) -> Layout:
        """For a worker that expands the anchor itself."""
        anchor = self._tokenizer.encode(self.markup.marks[modality].anchor)
        return Layout("", anchor, "", anchor[0], ())

    def _markup_of(self, family: Family, probed: Markup) -> Markup:
        """A worker may take a modality that the family does not, so the template's mark for it is kept."""
        marks = {
            modality: Mark(anchor.text, anchor.inline, anchor.placeholder)
            for modality, anchor in family.anchors.items()
            if self.preprocesses(modality)
        }
        taken = "".join(mark.inline + mark.token for mark in marks.values())
        others = {modality: mark for modality, mark in probed.marks.items() if mark.anchor not in taken}
        return Markup(others | marks, {*family.reserved, *probed.reserved})
