"""Trains and evaluates the detector and the region classifiers."""
