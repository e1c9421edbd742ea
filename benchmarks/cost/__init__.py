"""Fitting and scoring the cost model, and replaying the search. docs/cost-model.md describes the data folder."""
