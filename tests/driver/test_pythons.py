import itertools

from hypothesis import given
from hypothesis import strategies as st

from apex_channel.plan.pythons import PYTHONS, spread

CANDIDATES = st.dictionaries(
    st.sampled_from([f"cpu-pytorch2.{minor}" for minor in range(5, 17)]),
    st.sets(st.sampled_from([*PYTHONS, "3.8"]), max_size=3),
    max_size=7,
)


@given(CANDIDATES)
def test_as_many_pythons_are_used_as_any_choice_could_use(candidates):
    usable = {name: listed - {"3.8"} for name, listed in candidates.items() if listed - {"3.8"}}
    chosen = spread(candidates)
    assert chosen.keys() == usable.keys()
    assert all(python in usable[name] for name, python in chosen.items())
    best = max(len(set(choice)) for choice in itertools.product(*usable.values()))
    assert len(set(chosen.values())) == best


@given(CANDIDATES)
def test_the_order_of_the_variants_does_not_matter(candidates):
    assert spread(dict(reversed(candidates.items()))) == spread(candidates)
