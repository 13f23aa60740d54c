import json

import numpy as np
import pytest

from tests.media.families import golden
from tests.media.families.cases import CASES, ours, tolerance

RECORDS = json.loads(golden.PATH.read_text())


def marked(case):
    is_large = case.checkpoint in ("smolvlm", "gemma3") or case.source[0] * case.source[-1] > 400_000
    return pytest.param(case, id=case.name, marks=[pytest.mark.slow] * is_large)


@pytest.mark.parametrize("case", list(map(marked, CASES)))
def test_ids_grids_and_values_are_the_references(case):
    record, result = RECORDS[case.name], ours(case)
    assert golden.exact_part(result, record["exact"]["sides"]) == record["exact"]
    assert np.abs(golden.samples(result.values) - golden.stored_samples(record)).max() <= tolerance(case)
