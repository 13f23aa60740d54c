from dataclasses import fields
from pathlib import Path

import pytest

from herder.settings.bench import BenchSettings
from herder.settings.commands import ChatSettings, ServeSettings, WorkerCommandSettings
from herder.settings.gateway import GatewaySettings
from herder.settings.reference import reference
from herder.settings.schema import settings_of
from herder.settings.sim import SimSettings
from herder.settings.worker import EngineSettings


def test_the_reference_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "settings.md"
    assert page.read_text() == reference(), "run: python -m herder.settings.reference > docs/settings.md"


@pytest.mark.parametrize(
    "cls", [GatewaySettings, WorkerCommandSettings, ServeSettings, ChatSettings, SimSettings, BenchSettings]
)
def test_no_two_settings_share_a_spelling(cls):
    spellings = [flag for entry in settings_of(cls) for flag in (entry.flag, *entry.option.aliases)]
    assert len(spellings) == len(set(spellings))


def test_serve_can_tell_the_gateways_settings_from_the_engines():
    """A name that both have must be one setting, such as a transport switch that both ends read."""
    engine = {each.name: each for each in fields(EngineSettings)}
    assert all(engine.get(each.name, each) is each for each in fields(GatewaySettings))
