import pytest

from tests.fuzz.targets import SEEDS


@pytest.mark.parametrize(
    ("target", "seed"),
    [
        pytest.param(target, seed, id=f"{target.__name__}-{number}")
        for target, seeds in SEEDS.items()
        for number, seed in enumerate(seeds)
    ],
)
def test_a_parser_bears_each_seed_and_every_cut_of_it(target, seed):
    assert {target(seed[:end]) for end in range(len(seed) + 1)} == {None}
