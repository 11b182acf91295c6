import pytest

from entrenar.kernels import products


@pytest.fixture
def fresh_plans():
    """For a test that changes what the CPU seems to have."""
    products._plan.cache_clear()
    yield
    products._plan.cache_clear()


@pytest.fixture
def micro_kernel(monkeypatch, fresh_plans):
    """Make a row of the table serve every product, or those of some operands."""
    usual = products.micro_kernel_for

    def use(row, only=None):
        monkeypatch.setattr(
            products, "micro_kernel_for", lambda asked: row if only in (None, asked) else usual(asked)
        )
        products._plan.cache_clear()

    return use
