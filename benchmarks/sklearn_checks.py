"""Run scikit-learn's estimator checks on tabular.Classifier. Takes several minutes."""

from collections import Counter

from sklearn.utils.estimator_checks import check_estimator

import tabular

EXPECTED_FAILURES = {
    "check_class_weight_classifiers": "class_weight is 'none' or 'balanced', not a dict",
    "check_methods_sample_order_invariance": "float32 rounding varies with row index, by 1e-7",
    "check_sample_weight_equivalence_on_dense_data": "repeated rows differ in batching and split",
}

if __name__ == "__main__":
    # The checks use tiny or random datasets, which fail the data checks without `force`.
    classifier = tabular.Classifier(max_steps=60, eval_every=60, hidden_units="16", force=True)
    results = check_estimator(classifier, expected_failed_checks=EXPECTED_FAILURES, on_fail=None)
    for result in results:
        if result["status"] != "passed":
            print(result["status"], result["check_name"], repr(result["exception"])[:300])
    status_counts = Counter(result["status"] for result in results)
    print(dict(status_counts))
    raise SystemExit(bool(status_counts["failed"]))
