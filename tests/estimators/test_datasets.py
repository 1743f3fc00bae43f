import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier

from oddhost.estimators.datasets import NAMES, make_artificial


@pytest.mark.parametrize(
    ("name", "column_count", "class_count"), list(zip(NAMES, [12] * 3 + [2] * 5, [4, 2, 2, 3, 4, 2, 2, 2], strict=True))
)
def test_make_artificial_gives_published_shape_and_separable_classes(name, column_count, class_count):
    rows, classes = make_artificial(name, 601, random_state=0)
    assert (rows.shape, len(set(classes))) == ((601, column_count), class_count)
    assert np.array_equal(rows, make_artificial(name, 601, random_state=0)[0])
    assert KNeighborsClassifier(1).fit(rows[:400, :2], classes[:400]).score(rows[400:, :2], classes[400:]) > 0.9


def test_make_artificial_scales_noise_to_first_columns():
    rows, _ = make_artificial("four_gauss", 5000, noise=0.5, random_state=0)
    assert rows[:, 2:].var() / rows[:, :2].var(axis=0).mean() == pytest.approx(0.25, rel=0.05)


def test_make_artificial_error_lists_valid_names():
    with pytest.raises(ValueError, match="two_spirals"):
        make_artificial("moons")
