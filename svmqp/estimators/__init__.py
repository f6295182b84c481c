"""Estimators with the parameters and fitted attributes of those in `sklearn.svm`."""
