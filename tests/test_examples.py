import pytest

from .support import python


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_batch_norm_learns_the_digits_faster(device):
    pytest.importorskip("sklearn")
    done = python("-m", "examples.digits", "--epochs", 3, "--device", device)
    assert done.returncode == 0, done.stderr
    epoch, plain_loss, _, loss, accuracy = map(float, done.stdout.replace("%", "").split()[-5:])
    assert epoch == 3
    assert loss < plain_loss
    assert accuracy > 80


@pytest.mark.compiler
@pytest.mark.parametrize("simulated", [1, pytest.param(0, marks=pytest.mark.gpu)])
def test_a_kernel_of_ones_own(simulated):
    done = python("-m", "examples.own_kernel", NUMBA_ENABLE_CUDASIM=simulated)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[-1]) < 2e-5
