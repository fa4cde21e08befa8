"""Run every experiment script to completion, in the trial mode of experiments/common.py."""

import runpy
import shutil
import sys
from pathlib import Path

import pytest
from sklearn.naive_bayes import GaussianNB

from clickheat.applications.studies.trendiness.classifiers import CLASSIFIERS

PROJECT_DIRECTORY = Path(__file__).parents[1]
EXPERIMENTS_DIRECTORY = PROJECT_DIRECTORY / "experiments"
MODULE_PATHS = sorted(EXPERIMENTS_DIRECTORY.glob("*.py"))
SCRIPT_PATHS = [path for path in MODULE_PATHS if '__name__ == "__main__"' in path.read_text(encoding="utf-8")]


def read_published_pages():
    """Return the contents of each Markdown page in experiments/ and docs/, by path."""
    page_paths = [*EXPERIMENTS_DIRECTORY.glob("*.md"), *PROJECT_DIRECTORY.glob("docs/*.md")]
    return {path: path.read_bytes() for path in page_paths}


@pytest.fixture(scope="module")
def trial_directory(tmp_path_factory):
    """Enable trial mode, and yield the directory to which the scripts write."""
    directory = tmp_path_factory.mktemp("trial")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("CLICKHEAT_TRIAL", str(directory))
        monkeypatch.syspath_prepend(EXPERIMENTS_DIRECTORY)
        # The trendiness study fits over a hundred classifiers even on a small shop, so they must be fast.
        for classifier_name in CLASSIFIERS:
            monkeypatch.setitem(CLASSIFIERS, classifier_name, lambda seed: GaussianNB())
        yield directory
    for path in MODULE_PATHS:
        sys.modules.pop(path.stem, None)


@pytest.mark.parametrize("script_path", SCRIPT_PATHS, ids=lambda path: path.stem)
def test_trial_run_prints_table_without_modifying_published_pages(script_path, trial_directory, monkeypatch, capsys):
    if script_path.stem == "serving" and not shutil.which("wrk"):
        pytest.skip("serving.py requires the load generator wrk")
    monkeypatch.setattr(sys, "argv", [str(script_path)])
    original_pages = read_published_pages()

    runpy.run_path(str(script_path), run_name="__main__")

    output = capsys.readouterr().out
    assert "| --- |" in output
    assert "nan" not in output.split()
    assert read_published_pages() == original_pages
    page_path = script_path.with_suffix(".md")
    if page_path.exists():
        trial_page = (trial_directory / page_path.name).read_text(encoding="utf-8")
        assert trial_page in output
        _, heading, notes = page_path.read_text(encoding="utf-8").partition("## Notes\n")
        assert trial_page.endswith(heading + notes)
