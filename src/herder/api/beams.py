"""Beam search, in vLLM's spelling and with widths of its own."""

from herder.api.fields import Fields, as_integer, check_length, invalid
from herder.api.limits import MAX_FLOAT32, MAX_N
from herder.core.request import Beams

MAX_WIDTHS = 1024


def read_beams(fields: Fields, n: int) -> Beams | None:
    param, given = fields.param("beam_width"), fields.take("beam_width")
    if not fields.flag("use_beam_search", given is not None):
        return None
    listed = given if type(given) is list else [n if given is None else given]
    check_length(param, listed, MAX_WIDTHS)
    widths = tuple(as_integer(param, each, 1, MAX_N) for each in listed)
    if widths[-1] < n:
        raise invalid(param, f"the last width is {widths[-1]}, and 'n' asks for {n} of the beams")
    penalty = fields.number("length_penalty", -MAX_FLOAT32, MAX_FLOAT32)
    never = fields.values.get("early_stopping") == "never" and fields.take("early_stopping")
    return Beams(
        widths=widths,
        results=n,
        length_penalty=1.0 if penalty is None else penalty,
        stopping="never" if never else "early" if fields.flag("early_stopping") else "likely",
    )
