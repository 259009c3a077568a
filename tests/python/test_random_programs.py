"""Random programs agree with numpy in values, types and NaN."""

import pytest

from programs import Program

# numpy's, about the NaNs that the programs make on purpose.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("first", range(0, 3000, 500))
def test_in_memory(first):
    for seed in range(first, first + 500):
        program = Program(seed)
        program.run()
        program.check()


@pytest.mark.parametrize("seed", range(200))
def test_from_sparse_files_in_the_least_budget(seed, tmp_path, least):
    program = Program(seed, tmp_path)
    program.run()
    program.check(memory=least(program.lazy))
