"""From features to predictions: integration points, the mixture, calibration and novelty."""
