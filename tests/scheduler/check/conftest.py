import linecache

import pytest


@pytest.fixture
def lines():
    """The source lines that a finding names."""

    def lines(finding):
        places = (site.rpartition(":") for site in finding.sites)
        return [linecache.getline(file, int(line)).strip() for file, _, line in places]

    return lines


@pytest.fixture
def kinds(simulate):
    """Runs a program, and gives the kind of each finding."""
    return lambda program, **options: [f.kind for f in simulate(program, **options).findings]
