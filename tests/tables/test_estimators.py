import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import estimator_checks_generator, parametrize_with_checks

from squnitary.tables import DensityEstimator, Imputer, OutlierDetector

pytestmark = pytest.mark.filterwarnings("ignore::squnitary.tables.notes.TableWarning")


# Without epochs the model is its start from the data, so only the queries need compiling.
@pytest.mark.slow
@parametrize_with_checks([DensityEstimator(epochs=0), Imputer(epochs=0), OutlierDetector(epochs=0)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


# The checks whose outcome training can change. The others are about arguments and input types.
TRAINED_CHECKS = (
    "check_fit_idempotent",
    "check_methods_subset_invariance",
    "check_methods_sample_order_invariance",
)


@pytest.mark.slow
def test_scikit_learn_checks_on_a_trained_estimator():
    trained = DensityEstimator(width=4, components=1, epochs=1)
    run = set()
    for estimator, check in estimator_checks_generator(trained):
        if check.func.__name__ in TRAINED_CHECKS:
            check(estimator)
            run.add(check.func.__name__)
    assert run == set(TRAINED_CHECKS)


@pytest.fixture
def twins():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    return pd.DataFrame({"x": x, "twin": x + rng.normal(0, 0.2, 300)})


def test_grid_search_prefers_a_width_that_can_hold_the_dependence(twins):
    search = GridSearchCV(DensityEstimator(epochs=0), {"width": [1, 4]}, cv=2, refit=False)
    narrow, wide = search.fit(twins.to_numpy()).cv_results_["mean_test_score"]
    assert wide > narrow + 0.3


def test_a_pipeline_predicts_from_a_column_that_is_missing(twins):
    holed = twins.assign(x=twins.x.mask(twins.index % 2 == 0))
    pipeline = make_pipeline(Imputer(epochs=0), LinearRegression()).fit(holed, twins.x)
    filled = pipeline[0].transform(holed[["twin", "x"]])
    pd.testing.assert_frame_equal(filled.where(holed.notna()), holed)
    assert np.corrcoef(filled.x[::2], twins.x[::2])[0, 1] > 0.85
    assert pipeline.score(holed, twins.x) > 0.9


def test_an_outlier_is_a_row_that_breaks_a_relation_and_a_hole_makes_none(twins):
    detector = OutlierDetector(contamination=0.1).fit(1000 * twins)
    assert (detector.predict(1000 * twins) == -1).mean() == pytest.approx(0.1, abs=0.01)
    rows = 1000 * pd.DataFrame({"x": [1, 1, 1, 6], "twin": [1, -1, None, None]})
    assert detector.predict(rows).tolist() == [1, -1, 1, -1]
    scores = detector.score_samples(rows)
    assert scores[2] == pytest.approx(scores[0], abs=1)
    with pytest.raises(ValueError, match="contamination must be"):
        OutlierDetector(contamination=5).fit(twins)


def test_outliers_that_could_make_a_cluster_of_their_own_are_found():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 1)) + rng.normal(0, 0.5, (400, 4))
    x[:32] = rng.normal([2, -2, 2, -2], 0.3, (32, 4))
    scores = OutlierDetector().fit(x).score_samples(x)
    assert np.mean(scores[:32, None] < scores[32:]) > 0.95


@pytest.mark.parametrize("stuck", [500.0, 5.0])
def test_a_far_value_is_an_outlier_however_often_it_repeats(twins, stuck):
    table = twins.assign(
        x=np.where(twins.index < 12, stuck, 20 + twins.x), twin=twins.twin[::-1].to_numpy()
    )
    assert (OutlierDetector().fit(table).predict(table)[:12] == -1).all()


def test_an_empty_column_does_not_break_a_pipeline(twins):
    table = twins.assign(unused=np.nan, comment=None)
    for X in (table, table.to_numpy(float)):
        pipeline = make_pipeline(Imputer(epochs=0), LinearRegression()).fit(X, twins.x)
        assert pipeline.score(X, twins.x) > 0.99
        assert (np.asarray(pipeline[0].transform(X))[:, 2:] == -9999).all()


def test_numbers_without_a_value_in_the_model_get_one_that_cannot_pass_for_data(twins):
    is_open = twins.index % 3 == 0
    table = twins.assign(late=np.nan, status=np.where(is_open, "open", "paid"))
    table["twin"] = table.twin.mask(is_open) + 50
    imputer = Imputer(epochs=0).fit(table)
    result = imputer.transform(table[:3].assign(late=[70, None, 80]))
    assert result.late.tolist() == [70, -9999, 80] and result.twin[0] == -1
    np.testing.assert_array_equal(
        imputer.model_.log_prob(result), imputer.model_.log_prob(table[:3])
    )


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_any_librarys_frame_comes_back_in_the_order_of_training(twins, library):
    columns = {"id": 2**62 + np.arange(300), "self": twins.x.to_numpy(), "y": twins.twin.to_numpy()}
    imputer = Imputer(epochs=0).fit(library(columns))
    holed = library({"Y": [1.0, 0.5], "self": [None, 0.25], "id": [2**62, 2**62 + 1]})
    result = imputer.transform(holed)
    assert type(result) is type(holed)
    found = pa.table(result).to_pydict()
    assert list(found) == list(columns) and found["id"] == [2**62, 2**62 + 1]
    assert found["self"] == [pytest.approx(1, abs=0.4), 0.25]
    without_key = imputer.transform(library({"y": [1.0, 0.5], "self": [None, 0.25]}))
    assert pa.table(without_key).column_names == list(imputer.get_feature_names_out())
    as_pandas = imputer.set_output(transform="pandas").transform(holed)
    assert [dtype.kind for dtype in as_pandas.dtypes] == ["i", "f", "f"]


def test_rows_that_come_one_to_a_call_get_their_own_randomness(twins):
    imputer = Imputer(method="draw", epochs=0, bounds={"x": (-9, 9)}).fit(twins)
    # These rows lie in one bin of twin, so one stream of random numbers would fill them alike.
    rows = [pd.DataFrame({"X": [np.nan], "twin": [0.3 + 1e-9 * n]}) for n in range(12)]
    drawn = [imputer.transform(row).x[0] for row in rows]
    assert len(set(drawn)) == len(rows)
    assert imputer.transform(rows[0]).x[0] == drawn[0]
    assert imputer.transform(rows[0].set_axis([7])).x[7] != drawn[0]
    assert imputer.model_.columns[0].bounds == (-9, 9)
