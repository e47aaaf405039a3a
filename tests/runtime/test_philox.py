import numpy as np
import pytest
from scipy import stats

from gpustats._runtime import launch, philox
from gpustats._runtime.pieces import Piece

# From the known-answer tests of Random123.
KNOWN = [
    (0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    (0xFFFFFFFF, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
]

PROBES = """
__global__ void raw(unsigned word, Uint64 key, unsigned* out) {
  store_vector(out, philox({word, word, word, word}, key));
}
__global__ void counted(Index member, Uint64 key, unsigned* out) {
  store_vector(out, Draws{key, member}.words(5, 6, Site::kParticle));
}
__global__ void convert(const unsigned* words, float* uniforms, float* exponentials) {
  uniforms[threadIdx.x] = uniform<float>(words[threadIdx.x]);
  exponentials[threadIdx.x] = exponential<float>(words[threadIdx.x]);
}
"""


@pytest.fixture
def probe(cupy):
    code = launch.read_source("common/philox.cuh", set()) + PROBES

    def run(name, *arguments):
        module = cupy.RawModule(code=code, options=("-std=c++17",), name_expressions=[name])
        module.get_function(name)((1,), (32,), arguments)

    return run


@pytest.mark.parametrize(("word", "expected"), KNOWN)
def test_known_answers(word, expected):
    assert philox.philox((word,) * 4, np.uint64(word << 32 | word)).tolist() == expected


@pytest.mark.parametrize(("word", "expected"), KNOWN)
def test_known_answers_in_cuda(cupy, probe, word, expected):
    out = cupy.empty(4, np.uint32)
    probe("raw", np.uint32(word), np.uint64(word << 32 | word), out)
    assert out.get().tolist() == expected


def test_members_past_32_bits_have_draws_of_their_own(cupy, probe):
    out, key, seen = cupy.empty(4, np.uint32), np.uint64(2**40 + 9), set()
    for member in (7, 2**32 + 7):
        probe("counted", member, key, out)
        expected = philox.draw_words(key, Piece(member, 1), 5, 6, philox.Site.PARTICLE)[0]
        assert out.get().tolist() == expected.tolist()
        seen.add(tuple(expected))
    assert len(seen) == 2


def test_float32_draws_at_the_ends_of_the_range(cupy, probe):
    near = np.r_[0, 2 ** np.arange(3, 32, 2)].astype(np.uint32)
    words = np.r_[near, ~near]
    uniforms, exponentials = cupy.empty(32, np.float32), cupy.empty(32, np.float32)
    probe("convert", cupy.asarray(words), uniforms, exponentials)
    assert uniforms.get().min() > 0 and uniforms.get().max() < 1
    np.testing.assert_allclose(uniforms.get(), philox.uniform(words), atol=1e-7)
    np.testing.assert_allclose(exponentials.get(), philox.exponential(words), rtol=2e-5)


def test_the_reference_draws_follow_their_distributions():
    words = philox.draw_words(np.uint64(1), Piece(0, 50), np.arange(1000), 0, 0)
    for convert, name in [
        (philox.uniform, "uniform"),
        (philox.exponential, "expon"),
        (philox.normal, "norm"),
    ]:
        assert stats.kstest(convert(words).ravel(), name).pvalue > 1e-3


@pytest.mark.parametrize(("rng", "error"), [(-1, ValueError), (1.5, TypeError), (True, TypeError)])
def test_a_bad_seed(rng, error):
    with pytest.raises(error, match=f"rng is {rng}"):
        philox.key_from(rng)
