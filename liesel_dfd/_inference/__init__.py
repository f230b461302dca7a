"""Estimation, calibration, kernels and the sampling engine."""
