def test_x(): import numba
