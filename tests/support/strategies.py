"""Inputs for the property tests. They are seeded, so every run tries the same examples."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))

_TRICKY = st.sampled_from([*'"\\[]{},:u \n\t\r\0\x1b\x7f\x9b\u202e', "\\u007f", "é", "Ж", "€", "😀"])
texts = st.lists(_TRICKY | st.characters(exclude_categories=["Cs"]), max_size=30).map("".join)
# No low surrogate, which JSON would join to a high one before it.
broken_texts = st.lists(texts | st.just("\ud83d"), max_size=4).map("".join)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(texts, inner, max_size=4),
    max_leaves=20,
)


@st.composite
def damaged(draw, sound):
    """Bytes from `sound`, with a few of them replaced."""
    data = bytearray(draw(sound))
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 2))] = draw(_TRICKY.map(str.encode) | st.binary(max_size=1))
    return bytes(data)
