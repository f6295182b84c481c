"""Trained models: prediction, multiclass voting, calibration and decision bounds."""
