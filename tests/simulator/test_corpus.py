import pytest

from tests.simulator.corpus import CASES


@pytest.mark.parametrize("name", CASES)
def test_a_correct_kernel_gives_the_right_answer_and_no_alarm(device, name):
    CASES[name].run()
