"""Compare `inspect` on directories of sample exports with their `expected.json`, which data/README.md describes."""

import json
import os
import re
from pathlib import Path

import pytest

import clickheat

# Keys of a case that are not keys of the `inspect` summary.
CASE_METADATA_KEYS = {"args", "why", "or_refuse", "never", "warns"}


def list_cases():
    environment_value = os.environ.get("CLICKHEAT_CASES")
    if not environment_value:
        return [pytest.param(None, None, marks=pytest.mark.skip("CLICKHEAT_CASES is not set; see data/README.md"))]
    case_directories = [Path(environment_value)]
    sibling_directories = [Path(environment_value).with_name(name) for name in ("field-cases", "export-cases")]
    case_directories += [directory for directory in sibling_directories if directory.is_dir()]
    return [
        pytest.param(directory / name, expected, id=f"{directory.name}/{name}")
        for directory in case_directories
        for name, expected in json.loads((directory / "expected.json").read_text()).items()
    ]


def check_error_message(message, expected):
    accepted_phrases = expected.get("refuse", expected.get("or_refuse", ()))
    assert any(phrase in message.lower() for phrase in accepted_phrases), message
    assert not any(re.search(pattern, message) for pattern in expected.get("never", ()))


@pytest.mark.parametrize(("path", "expected"), list_cases())
def test_inspect_summary_matches_expected_json(path, expected):
    flags = expected["args"][::2]
    values = expected["args"][1::2]
    options = {flag.removeprefix("--"): value for flag, value in zip(flags, values, strict=True)}
    try:
        summary = clickheat.inspect(path, **options)
    except clickheat.ClickheatError as error:
        check_error_message(str(error), expected)
        return
    assert "refuse" not in expected
    keys = expected.keys() - CASE_METADATA_KEYS
    assert {key: summary[key] for key in keys} == {key: expected[key] for key in keys}
    if "warns" in expected:
        assert any(phrase in warning.lower() for phrase in expected["warns"] for warning in summary["warnings"])
