import pytest

from workers.errors import InputError
from workers.runtime.machine import parse_size


@pytest.mark.parametrize(
    "text",
    ["20 gb", "20G", "20\u00a0GB", "'20GB'", "20 gigabytes", ".02TB", "2e10", "20 000 MB", 2e10],
)
def test_sizes_as_people_type_them(text):
    assert parse_size(text) == parse_size("20,000,000,000") == 20 * 10**9


def test_binary_units_and_fractions_are_exact():
    assert parse_size("20Gi") == parse_size("20 gibibytes") == 20 << 30
    assert parse_size("4.35GB") == 4_350_000_000


@pytest.mark.parametrize(
    ("text", "cause"),
    [("1,024MiB", "a comma may mark"), ("9" * 400, "write it like"), ("80%", "write it like")],
)
def test_a_doubtful_size_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_size(text)
