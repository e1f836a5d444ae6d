"""From features to predictions: the mixture, its scaling and calibration, and joint draws."""
