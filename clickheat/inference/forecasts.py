"""Select and describe the churn and revenue metrics of a run."""

from typing import Any

SUMMARY_TEMPLATES = {
    "churn": "Churn: ROC-AUC {churn_roc_auc:.3f} and skill {churn_skill:.3f}, against {churn_rfm_roc_auc:.3f} and "
    "{churn_rfm_skill:.3f} for RFM. Predicted over actual is {churn_predicted_over_actual:.3f}.",
    "revenue": "Revenue: skill {revenue_skill:.3f}, against {revenue_mean_spend_skill:.3f} for the probability times "
    "a buyer's mean spend and {revenue_rfm_skill:.3f} for RFM. The top tenth brought {revenue_top_10:.0%} of it, "
    "against {revenue_rfm_top_10:.0%} for RFM. Predicted over actual is {revenue_predicted_over_actual:.2f}.",
}


def select_forecast_metrics(metrics: dict[str, Any]) -> dict[str, float | None]:
    """Return the entries of a model's `metrics` that `Forecaster.compute_metrics` computed."""
    return {name: value for name, value in metrics.items() if name.startswith(("churn_", "revenue_"))}


def describe_forecasts(metrics: dict[str, Any]) -> list[str]:
    """Return a summary of each forecast that has a skill in `metrics`."""
    return [
        template.format(**metrics)
        for forecast_name, template in SUMMARY_TEMPLATES.items()
        if metrics.get(f"{forecast_name}_skill") is not None
    ]
