"""Results as JUnit XML."""

import re
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from herder.smoke.runner import Result

NOT_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def junit_report(name: str, results: Sequence[Result], error: str | None) -> bytes:
    """`error` is what kept the suite from running to its end."""
    counts = {"tests": len(results) + bool(error), "failures": sum(bool(each.problems) for each in results)}
    suite = Element("testsuite", {key: str(count) for key, count in counts.items()}, name=_text(name))
    suite.set("errors", "1" if error else "0")
    for result in results:
        names = {"classname": _text(f"{name}.{result.phase}"), "name": _text(result.case.name)}
        case = SubElement(suite, "testcase", names, time=f"{result.seconds:.3f}")
        if result.problems:
            failure = SubElement(case, "failure", message=_text(result.problems[0].partition("\n")[0]))
            failure.text = _text("\n".join(result.problems))
    if error:
        SubElement(
            SubElement(suite, "testcase", classname=_text(name), name="set-up"), "error", message=_text(error)
        )
    report: bytes = tostring(suite, "utf-8", xml_declaration=True)
    return report


def _text(text: str) -> str:
    return NOT_IN_XML.sub("\ufffd", text)
